#include "recipe/llm_compressor/recipe_schemes.h"

#include <algorithm>
#include <map>

#include "base/strings.h"
#include "formats/compressed_tensors/quantization_config.h"

namespace shardpress {
namespace {

std::string choose_a_scheme() {
  std::vector<std::string> names;
  for (const Scheme& scheme : schemes()) names.emplace_back(scheme.name);
  return "choose one of " + join(names, ", ") + "; only integer weights take other group sizes";
}

// The job's `quantize.scales` for the observer under this key; empty if there is none.
std::string read_weight_observer(RecipeSection& holder, const std::string& key) {
  static const std::map<std::string, std::string> kScales{{"", ""},
                                                          {"minmax", "minmax"},
                                                          {"memoryless_minmax", "minmax"},
                                                          {"static_minmax", "minmax"},
                                                          {"mse", "mse"},
                                                          {"memoryless_mse", "mse"},
                                                          {"nvfp4_expanded_mse", "mse"},
                                                          {"imatrix_mse", "importance"},
                                                          {"nvfp4_expanded_imatrix", "importance"}};
  std::string name = holder.word(key);
  std::ranges::replace(name, '-', '_');
  if (!kScales.contains(name)) holder.lack(key, "choose minmax, mse or imatrix_mse");
  return kScales.at(name);
}

void check_input_observer(RecipeSection& holder, const std::string& key) {
  const std::string name = holder.word(key);
  if (!name.empty() && !name.ends_with("minmax")) holder.lack(key, "choose static_minmax");
}

// The modifier's own observers replace those of its groups.
std::string read_observers(RecipeSection& modifier) {
  // Older recipes name one observer, for the weights.
  if (modifier.take("observer").is_string()) return read_weight_observer(modifier, "observer");
  RecipeSection by_part = modifier.section("observer");
  const std::string first = read_weight_observer(by_part, "weights");
  const std::string second = read_weight_observer(modifier, "weight_observer");
  check_input_observer(by_part, "input");
  check_input_observer(modifier, "input_observer");
  by_part.finish();
  return first.empty() ? second : first;
}

// Reads the keys that make a format with `read`, which a checkpoint's config goes through too.
template <class Format>
Format read_format_of(RecipeSection& group, const std::string& key, RecipeSection& arguments,
                      Format (*read)(const Fields&)) {
  Json plain = Json::object();
  for (const char* name : {"num_bits", "type", "symmetric", "group_size", "strategy",
                           "block_structure", "dynamic", "scale_dtype", "zp_dtype"}) {
    const Json& value = arguments.take(name);
    plain[name] = value.is_string() ? Json(arguments.word(name)) : value;
  }
  RecipeSection options = arguments.section("observer_kwargs");
  options.pass_over({"strict"});
  const Json defaults{{"averaging_constant", 0.01},
                      {"maxshrink", 0.2},
                      {"patience", 5},
                      {"grid", 100},
                      {"norm", 2.4}};
  for (const auto& [name, usual] : defaults.items()) options.require_default(name, usual);
  options.finish();
  try {
    return read(Fields(plain, ""));
  } catch (const InputError& error) {
    const std::string cause = split_message(error.what()).cause;
    group.refuse(key, "is no format that shardpress has" + cause.substr(0, cause.find(", which")),
                 choose_a_scheme());
  }
}

InputFormat read_activations(RecipeSection& group, const std::string& key) {
  RecipeSection arguments = group.section(key);
  const InputFormat format = read_format_of(group, key, arguments, read_input_format);
  if (format.has_stored_scale()) {
    check_input_observer(arguments, "observer");
  } else {
    arguments.pass_over({"observer"});
  }
  arguments.finish();
  return format;
}

// The group size is always written out, since the job's own default would depend on the model.
void write_scheme(const Scheme& scheme, const WeightFormat& weights, Json& section) {
  section["scheme"] = scheme.name;
  if (scheme.weights.has_free_groups())
    section["group_size"] = weights.granularity == Granularity::kGroup ? weights.group_size : -1;
}

bool is_variant_of(const Scheme& scheme, WeightFormat weights) {
  const bool is_by_rows =
      weights.granularity == Granularity::kGroup || weights.granularity == Granularity::kChannel;
  if (scheme.weights.has_free_groups() && is_by_rows) {
    weights.granularity = Granularity::kGroup;
    weights.group_size = scheme.weights.group_size;
  }
  return weights == scheme.weights;
}

Json read_preset(const RecipeSection& holder, const std::string& key, const std::string& name,
                 Json section) {
  const std::string wanted = lower_case(name) == "int8" ? "w8a8" : lower_case(name);
  for (const Scheme& scheme : schemes()) {
    if (lower_case(scheme.name) != wanted) continue;
    write_scheme(scheme, scheme.weights, section);
    return section;
  }
  holder.refuse(key, "names the scheme " + name + ", which shardpress lacks", choose_a_scheme());
}

LayerGroup read_config_group(RecipeSection& groups, const std::string& name, Json section) {
  RecipeSection group = groups.section(name);
  if (!group.has("weights"))
    groups.refuse(name, "quantizes no weights, which shardpress always does", "remove the group");
  RecipeSection arguments = group.section("weights");
  const WeightFormat weights = read_format_of(group, "weights", arguments, read_weight_format);
  if (arguments.take("dynamic") == true) arguments.lack("dynamic", "remove it");
  if (const std::string scales = read_weight_observer(arguments, "observer"); !scales.empty())
    section.emplace("scales", scales);
  const std::optional<std::string> order = read_order(arguments);
  if (order && section.at("method") == "gptq") section["order"] = *order;
  arguments.finish();

  std::optional<InputFormat> inputs;
  if (group.has("input_activations")) inputs = read_activations(group, "input_activations");
  const auto scheme = std::ranges::find_if(schemes(), [&](const Scheme& each) {
    return each.inputs == inputs && is_variant_of(each, weights);
  });
  if (scheme == schemes().end())
    groups.refuse(name,
                  "is a scheme that shardpress lacks: " + weights.describe() +
                      (inputs ? ", with such inputs" : ""),
                  choose_a_scheme());
  write_scheme(*scheme, weights, section);

  const Codec* codec = QuantizedLayout::of(*scheme).codec();
  group.require_default("format", codec != nullptr ? Json(codec->name) : Json());
  LayerGroup result{std::move(section), group.names("targets")};
  if (result.targets.empty()) group.refuse("targets", "is missing", "add it, as in [Linear]");
  group.finish();
  return result;
}

}  // namespace

std::optional<std::string> read_order(RecipeSection& holder) {
  const std::string name = holder.word("actorder");
  if (name.empty()) return std::nullopt;
  if (name == "false" || name == "none") return "natural";
  if (name != "static" && name != "weight")
    holder.lack("actorder", "choose static, which needs no reordering when it is served");
  return "activation";
}

std::vector<std::string> read_targets(RecipeSection& modifier) {
  std::vector<std::string> targets = modifier.names("targets");
  if (targets.empty()) targets.emplace_back("Linear");
  return targets;
}

std::vector<LayerGroup> read_scheme_groups(RecipeSection& modifier, const Json& method) {
  Json section = method;
  if (const std::string scales = read_observers(modifier); !scales.empty())
    section["scales"] = scales;
  const std::vector<std::string> targets = read_targets(modifier);
  const Json& scheme = modifier.take("scheme");
  if (!modifier.take("config_groups").empty() && !scheme.is_null())
    modifier.refuse("scheme", "stands beside config_groups", "keep one of the two");
  if (scheme.is_string()) {
    section.emplace("scales", "minmax");
    return {{read_preset(modifier, "scheme", scheme, section), targets}};
  }

  std::vector<LayerGroup> result;
  RecipeSection groups = modifier.section(scheme.is_null() ? "config_groups" : "scheme");
  for (const auto& [name, group] : groups.values().items()) {
    result.push_back(group.is_object() ? read_config_group(groups, name, section)
                                       : LayerGroup{read_preset(groups, name, name, section),
                                                    groups.names(name)});
    if (result.back().targets.empty()) result.pop_back();
  }
  for (LayerGroup& group : result) group.section.emplace("scales", "minmax");
  return result;
}

bool read_cache_scheme(RecipeSection& modifier) {
  const std::string key = "kv_cache_scheme";
  if (modifier.take(key).is_null()) return false;
  if (read_activations(modifier, key) == InputFormat{fp8_grid(), false}) return true;
  modifier.lack(key, "give {num_bits: 8, type: float, strategy: tensor, dynamic: false}");
}

}  // namespace shardpress
