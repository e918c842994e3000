#include "recipe/format_options.h"

#include <nlohmann/json.hpp>

#include "base/strings.h"
#include "recipe/document.h"

namespace shardpress {

FormatOptions read_format_options(const Fields& options, const OutputFormat& format) {
  const std::vector<std::string>& keys = format.options;
  const bool later_names =
      options.text("names", format.prefers_later_names ? "later" : "early") == "later";
  for (const std::string& key : options.keys()) {
    if (std::ranges::count(keys, key) == 0) {
      throw options.error(key, "is no option of the format " + std::string(format.name),
                          keys.empty() ? "leave it out" : "that takes " + join(keys, ", "));
    }
    if (!later_names && (key.ends_with("_concat") || key == "use_rearrange_rope"))
      throw options.error(key, "applies to the later names only", "set the option names=later");
  }
  return {.tp = options.count("tp", 1),
          .pp = options.count("pp", 1),
          .later_names = later_names,
          .qkv_concat = options.flag("qkv_concat", true),
          .mlp_concat = options.flag("mlp_concat", true),
          .rearrange_rope = options.flag("use_rearrange_rope", false),
          .crc = options.flag("crc", false),
          .use_ep = options.flag("use_ep", true),
          .is_mtp = options.text("draft_type", "") == "mtp",
          .interleaved_gate = options.flag("interleaved_gate", false),
          .repack_w4a8 = options.flag("repack_w4a8", false)};
}

FormatOptions parse_format_options(const std::vector<std::string>& settings,
                                   const OutputFormat& format) {
  Json document = Json::object();
  for (const std::string& setting : settings)
    apply_setting(document, "format_options." + setting, "--option " + setting);
  const Json options = document.value("format_options", Json::object());
  return read_format_options(Fields(options, "the command line"), format);
}

}  // namespace shardpress
