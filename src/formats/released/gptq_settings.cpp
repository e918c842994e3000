#include "formats/released/gptq_settings.h"

#include "base/remedies.h"
#include "base/strings.h"

namespace shardpress {
namespace {

[[noreturn]] void refuse_variant(const Fields& config, const std::string& key,
                                 const std::string& value) {
  throw config.error(key, "is " + value + ", which cannot be read", kDecompressElsewhere);
}

// The key's text in lower case, which must be one of `known`. The first is the default.
std::string read_variant(const Fields& config, const std::string& key,
                         const std::vector<std::string>& known) {
  std::string value = lower_case(config.text(key, known.front()));
  if (std::ranges::count(known, value) == 0) refuse_variant(config, key, "'" + value + "'");
  return value;
}

Index read_gptq_groups(const Fields& config) {
  const char* key = config.has("q_group_size") ? "q_group_size" : "group_size";
  return config.integer(key) == -1 ? -1 : config.count(key);
}

GptqSettings read_awq_settings(const Fields& config) {
  const char* key = config.has("w_bit") ? "w_bit" : "bits";
  if (config.count(key) != 4) refuse_variant(config, key, std::to_string(config.count(key)));
  for (const char* packing : {"version", "format", "checkpoint_format"})
    read_variant(config, packing, {"gemm"});
  if (config.text("backend", "") == "llm-awq") refuse_variant(config, "backend", "'llm-awq'");
  return {.is_awq = true, .group_size = read_gptq_groups(config)};
}

}  // namespace

GptqSettings GptqSettings::read(const Fields& config, bool is_awq) {
  if (is_awq) return read_awq_settings(config);
  GptqSettings settings{.bits = config.count("bits"), .group_size = read_gptq_groups(config)};
  if (settings.bits < 2 || (settings.bits > 4 && settings.bits != 8))
    refuse_variant(config, "bits", std::to_string(settings.bits));
  if (config.flag("is_marlin_format", false)) refuse_variant(config, "is_marlin_format", "true");
  if (config.has("rotation")) refuse_variant(config, "rotation", "set");
  if (config.has_content("adapter")) refuse_variant(config, "adapter", "set");
  read_variant(config, "pack_dtype", {"int32"});
  const char* format = config.has("checkpoint_format") ? "checkpoint_format" : "format";
  settings.has_lowered_zeros = read_variant(config, format, {"gptq", "gptq_v2"}) == "gptq";
  settings.symmetric = config.flag("sym", true);
  settings.reordered = config.flag("desc_act", true) && !config.flag("static_groups", false);

  const Fields rules = config.object("dynamic");
  for (const std::string& pattern : rules.keys()) {
    if (pattern.starts_with("-:")) continue;
    const Fields rule = rules.object(pattern);
    settings.varies = true;
    settings.symmetric &= rule.flag("sym", true);
    settings.reordered |= rule.flag("desc_act", false);
  }
  return settings;
}

}  // namespace shardpress
