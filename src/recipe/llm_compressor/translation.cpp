#include "recipe/llm_compressor/translation.h"

#include <fmt/format.h>

#include <algorithm>
#include <map>

#include "base/regex.h"
#include "base/strings.h"
#include "recipe/llm_compressor/recipe_schemes.h"
#include "tensors/module_pattern.h"

namespace shardpress {
namespace {

bool is_stage(const std::string& key) {
  const std::size_t at = key.rfind("_stage");
  return at != key.npos && key.find_first_not_of("_0123456789", at + 6) == key.npos;
}

// Mappings are lists of two, or have names for their parts.
std::vector<std::string> read_balanced_layers(RecipeSection& modifier) {
  std::vector<std::string> layers;
  const Json& mappings = modifier.take("mappings");
  for (const Json& mapping : mappings) {
    Json own;
    if (mapping.is_object()) own = mapping.value("balance_layers", Json());
    if (mapping.is_array() && mapping.size() == 2) own = mapping.front();
    if (own.empty() || !std::ranges::all_of(own, &Json::is_string))
      modifier.refuse("mappings", "holds " + brief(mapping), "give each its balance_layers");
    for (const Json& layer : own) layers.push_back(layer);
  }
  return layers;
}

// In llm-compressor's earlier releases these name whole blocks, by their class or their numbers.
std::vector<std::string> read_pruned_targets(RecipeSection& modifier) {
  std::vector<std::string> targets = read_targets(modifier);
  for (std::string& target : targets) {
    if (target.ends_with("DecoderLayer") || target == "__ALL__") target = "Linear";
    if (target.ends_with(R"(\d*$)") || target.ends_with(R"(\d+$)"))
      target.replace(target.size() - 1, 1, R"(\.)");
    if (Regex(R"(^[\w.]+\.\d+$)", "").find(target))
      target = fmt::format(R"(re:{}\.)", escape_regex(target));
  }
  return targets;
}

class Translator {
 public:
  void add(RecipeSection& holder, const std::string& name) {
    static const std::map<std::string, void (Translator::*)(RecipeSection&)> kModifiers{
        {"QuantizationModifier", &Translator::add_rounding},
        {"GPTQModifier", &Translator::add_gptq},
        {"AWQModifier", &Translator::add_awq},
        {"SmoothQuantModifier", &Translator::add_smoothquant},
        {"SparseGPTModifier", &Translator::add_sparsegpt},
        {"WandaPruningModifier", &Translator::add_wanda},
        {"REAPPruningModifier", &Translator::add_reap},
        {"ConstantPruningModifier", &Translator::add_nothing},
        {"IMatrixGatherer", &Translator::add_nothing}};
    if (!kModifiers.contains(name)) {
      std::vector<std::string> names;
      names.reserve(kModifiers.size());
      for (const auto& known : kModifiers) names.push_back(known.first);
      holder.refuse(name, "is a modifier that shardpress lacks",
                    suggest(name, names) + "use those that it has: " + join(names, ", ") +
                        "; the manual's switching.md gives the nearest job for others");
    }
    RecipeSection modifier = holder.section(name);
    (this->*kModifiers.at(name))(modifier);
    modifier.pass_over({"index", "group", "requires_calibration_data", "sequential_update",
                        "sequential_targets", "offload_hessians", "offload_device",
                        "max_chunk_memory", "leave_enabled", "report_path"});
    // These count the steps of training.
    for (const char* key : {"start", "end", "update"}) {
      if (modifier.number(key, 0) > 0) modifier.lack(key, "remove it");
    }
    modifier.finish();
  }

  [[nodiscard]] Json finish(const std::string& where) && {
    write_layer_groups(std::move(grouped_), where, job_);
    return std::move(job_);
  }

 private:
  void quantize(RecipeSection& modifier, const Json& method) {
    GroupedModifier own{"quantize", read_scheme_groups(modifier, method), modifier.names("ignore")};
    modifier.pass_over({"bypass_divisibility_checks"});
    const bool has_cache = read_cache_scheme(modifier);
    if (has_cache) job_["kv_cache"] = Json::object();
    if (own.groups.empty() && !has_cache)
      modifier.refuse("scheme", "is missing, and so is config_groups", "add one, such as W4A16");
    if (!own.groups.empty()) grouped_.push_back(std::move(own));
  }

  // An override inherits what it leaves out, so each section spells out what may differ.
  [[nodiscard]] static Json quantizing_method(const char* name) {
    return {{"method", name}, {"order", "activation"}};
  }

  void add_rounding(RecipeSection& modifier) { quantize(modifier, quantizing_method("rtn")); }

  void add_gptq(RecipeSection& modifier) {
    Json method = quantizing_method("gptq");
    method["damping"] = modifier.number("dampening_frac", 0.01);
    const bool is_off = modifier.fields().is_null("actorder");
    method["order"] = read_order(modifier).value_or(is_off ? "natural" : "activation");
    modifier.pass_over({"block_size", "batched_quantization"});
    modifier.require_default("quantize", true);
    quantize(modifier, method);
  }

  void smooth(RecipeSection& modifier, Json section) {
    if (job_.contains("smooth"))
      modifier.refuse("mappings", "would smooth a second time", "keep one modifier that smooths");
    const std::vector<std::string> layers = read_balanced_layers(modifier);
    if (!layers.empty()) section["layers"] = layers;
    job_["smooth"] = std::move(section);
    modifier.file().remarks.emplace_back("an input that a block's experts share is not smoothed");
    if (!grouped_.empty())
      modifier.file().remarks.emplace_back("a block is smoothed before any of it is compressed");
  }

  void add_awq(RecipeSection& modifier) {
    Json section{{"method", "awq"}};
    const Json& duo = modifier.take("duo_scaling");
    if (duo == "both") {
      section["base"] = "both";
    } else if (duo == false) {
      section["base"] = "input";
    } else if (!duo.is_null() && duo != true) {
      modifier.lack("duo_scaling", "give true, false or both");
    }
    modifier.require_default("n_grid", 20);
    smooth(modifier, std::move(section));
    // In llm-compressor's earlier releases, this modifier quantizes too.
    if (modifier.has("scheme") || modifier.has("config_groups")) add_rounding(modifier);
  }

  void add_smoothquant(RecipeSection& modifier) {
    modifier.require_default("algorithm", "smoothquant");
    for (const std::string& entry : modifier.names("ignore")) {
      // The head is never smoothed.
      if (entry != "lm_head" && entry != "re:.*lm_head")
        modifier.lack("ignore", "remove it, and leave those layers out of 'mappings'");
    }
    // llm-compressor's own mappings have only the layers that read a block's norms.
    const Json usual = Json::array({R"(re:.*\.(q|k|v|qkv|q_a|kv_a|in|gate|up|gate_up)_proj)",
                                    R"(re:.*\.(query_key_value|dense_h_to_4h))"});
    smooth(modifier, {{"method", "smoothquant"},
                      {"strength", modifier.number("smoothing_strength", 0.5)},
                      {"layers", usual}});
  }

  // llm-compressor's N:M counts the zeros, and a job's the weights that stay.
  static void read_mask_structure(RecipeSection& modifier, Json& section) {
    const std::string mask = modifier.word("mask_structure");
    if (mask.empty() || mask == "0:0" || mask == "unstructured") return;
    if (!Regex(R"(^\d{1,4}:\d{1,4}$)", "").find(mask))
      modifier.lack("mask_structure", "give a pattern such as '2:4', or '0:0' for none");
    const int period = std::stoi(mask.substr(mask.find(':') + 1));
    section["pattern"] = fmt::format("{}:{}", period - std::stoi(mask), period);
  }

  void prune(RecipeSection& modifier, Json section) {
    if (std::ranges::count(grouped_, "quantize", &GroupedModifier::stage) > 0)
      modifier.refuse("sparsity", "comes after quantization", "put the modifier that prunes first");
    read_mask_structure(modifier, section);
    const double sparsity = modifier.number("sparsity");
    if (!section.contains("pattern")) section["sparsity"] = sparsity;
    const std::string profile = modifier.word("sparsity_profile");
    if (profile == "owl") {
      section["owl"] = {{"outlier", modifier.number("owl_m")},
                        {"spread", modifier.number("owl_lmbda")}};
    } else if (!profile.empty()) {
      modifier.lack("sparsity_profile", "choose owl, or remove it");
    }
    grouped_.push_back(
        {"prune", {{std::move(section), read_pruned_targets(modifier)}}, modifier.names("ignore")});
    modifier.file().remarks.emplace_back("the head is not pruned, whatever the recipe's targets");
  }

  void add_sparsegpt(RecipeSection& modifier) {
    modifier.require_default("block_size", 128);
    modifier.require_default("preserve_sparsity_mask", false);
    prune(modifier,
          {{"method", "sparsegpt"}, {"damping", modifier.number("dampening_frac", 0.01)}});
  }

  // Quantization keeps zeros, and a search for scales gathers its statistics, without being asked.
  // NOLINTNEXTLINE(readability-convert-member-functions-to-static): the table holds members.
  void add_nothing(RecipeSection& modifier) {
    modifier.pass_over({"targets", "ignore", "weight_observer", "attach_by_initialize"});
  }

  void add_wanda(RecipeSection& modifier) { prune(modifier, {{"method", "wanda"}}); }

  void add_reap(RecipeSection& modifier) {
    if (!grouped_.empty() || job_.contains("smooth") || job_.contains("prune_experts"))
      modifier.refuse("sparsity", "comes after another modifier", "put this modifier first");
    modifier.require_default("ignore", Json::array());
    job_["prune_experts"] = {{"fraction", modifier.number("sparsity")}, {"score", "mean"}};
  }

  Json job_ = {{"matching", "transformers"}};
  std::vector<GroupedModifier> grouped_;
};

}  // namespace

bool is_llm_compressor_recipe(const Json& document) {
  const auto members = document.items();
  return std::any_of(members.begin(), members.end(),
                     [](const auto& member) { return is_stage(member.key()); });
}

Json translate_recipe(const Json& recipe, RecipeFile& file) {
  file.remarks.push_back("reading " + file.name + " as a recipe of llm-compressor");
  // The tree has its keys sorted, and the modifiers' order is that of the text.
  std::vector<JsonPath> places;
  file.text.for_each_value([&](const JsonPath& path, Index /*line*/) {
    if (path.size() <= 3 && is_stage(path[0])) places.push_back(path);
  });
  RecipeSection top(recipe, file, {}, "");
  Translator translator;
  for (const JsonPath& path : places) {
    RecipeSection stage = top.section(path[0]);
    if (path.size() == 1) continue;
    if (!path[1].ends_with("_modifiers")) {
      if (path[1] == "run_type" && stage.word(path[1]) == "oneshot") continue;
      stage.lack(path[1], "list modifiers under a key that ends in _modifiers");
    }
    RecipeSection modifiers = stage.section(path[1]);
    if (path.size() == 3) translator.add(modifiers, path[2]);
  }
  top.take("version");
  top.require_default("args", Json::object());
  top.finish();
  return std::move(translator).finish(file.name);
}

}  // namespace shardpress
