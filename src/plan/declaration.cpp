#include "plan/declaration.h"

#include <fmt/format.h>

#include <nlohmann/json.hpp>

#include "base/remedies.h"
#include "formats/compressed_tensors/quantization_config.h"
#include "formats/modelopt/exclusions.h"
#include "models/tensor_names.h"

namespace shardpress {
namespace {

using Modules = LoaderNames::Modules;

bool quantizes_head(const StoredModel& model, const Plan& plan) {
  const FusedSet& last = model.inventory().sets.back();
  return last.role == Role::kHead && plan.layout_of(last.layers.front().module);
}

// No class stands for the head or the embedding, and loaders move them about. So they go by the
// last part of their names, on disk and in each loader.
Modules targets_of_end(const LoaderNames& names, const std::string& module) {
  std::set<std::string> last_parts{std::string(last_part(module))};
  for (const LoaderNames::View& view : names.views()) {
    for (const std::string& name : view.rename(module).modules) last_parts.emplace(last_part(name));
  }
  Modules targets{module};
  for (const std::string& part : last_parts)
    targets.push_back(R"(re:(.*\.)?)" + escape_regex(part) + "$");
  return targets;
}

// A loader takes any linear module that is not listed to be quantized. So list the head, and every
// matrix that stays dense and is not known to be something else.
std::set<std::string> list_dense_modules(const StoredModel& model, const Plan& plan,
                                         const PlannedTensors& tensors) {
  const Inventory& inventory = model.inventory();
  std::set<std::string> modules{"lm_head"};
  for (const auto& [name, tensor] : tensors) {
    if (tensor.shape.size() != 2 || !name.ends_with(kWeightSuffix)) continue;
    if (inventory.by_names || name != model.architecture().embedding)
      modules.insert(name.substr(0, name.size() - kWeightSuffix.size()));
  }
  // Experts count even where they stay in 3-D tensors.
  for (const LinearSpec* linear : inventory.linears()) {
    if (plan.layout_of(linear->module)) {
      modules.erase(linear->module);
    } else {
      modules.insert(linear->module);
    }
  }
  if (quantizes_head(model, plan)) modules.erase("lm_head");
  return modules;
}

// A group for each layout, in the order of the layers. Their targets are still modules.
std::vector<QuantizationSummary::Group> list_groups(const Plan& plan, const Inventory& model) {
  std::vector<QuantizationSummary::Group> groups;
  for (const LinearSpec* linear : model.linears()) {
    const std::optional<QuantizedLayout> layout = plan.layout_of(linear->module);
    if (!layout) continue;
    auto group = std::ranges::find(groups, *layout, &QuantizationSummary::Group::layout);
    if (group == groups.end()) group = groups.insert(group, {*layout});
    const Quantization& own = *plan.method.quantization_of(linear->module);
    if (own.gptq && own.hessian_options.activation_order) group->activation_order = true;
    group->targets.push_back(linear->module);
  }
  return groups;
}

// Entries for dense layers that no module of the checkpoint stands for.
Modules list_unnamed_layers(const StoredModel& model, const Modules& dense) {
  Modules entries;
  for (const std::string& name : model.inventory().unsplit_experts) {
    const std::string parent = name.substr(0, name.rfind('.'));
    const std::string entry = "re:" + escape_regex(parent) + R"((\.|$))";
    if (std::ranges::count(entries, entry) == 0) entries.push_back(entry);
  }
  // vLLM builds ERNIE's prediction layer as one more block.
  const auto predicts = [](const std::string& module) {
    return module.starts_with("model.mtp_block.");
  };
  if (std::ranges::any_of(dense, predicts)) {
    const Index blocks = model.checkpoint().config().count("num_hidden_layers");
    entries.push_back(fmt::format(R"(re:model\.layers\.{}\.)", blocks));
  }
  return entries;
}

bool is_expert(const std::string& module) { return !experts_of(module).empty(); }

// SGLang looks a fused layer up under its own name, in the models that declare no parts for it.
void add_fused_names(Modules& modules) {
  const std::map<std::string_view, std::string_view> fused{
      {"q_proj", "qkv_proj"},
      {"gate_proj", "gate_up_proj"},
      {"q_a_proj", "fused_qkv_a_proj_with_mqa"}};
  for (const std::string& module : Modules(modules)) {
    const auto found = fused.find(last_part(module));
    if (found == fused.end() || is_expert(module)) continue;
    modules.push_back(module.substr(0, module.size() - found->first.size()).append(found->second));
  }
}

// SGLang's Mixtral names layers without the base model's prefix.
void add_bare_names(Modules& modules) {
  constexpr std::string_view kBase = "model.";
  for (const std::string& module : Modules(modules)) {
    if (module.starts_with(kBase)) modules.push_back(module.substr(kBase.size()));
  }
}

// SGLang reads MLA's layers in block FP8 only from a group that targets the class.
bool has_latent_blocks(const QuantizationSummary::Group& group) {
  return group.layout.weights.granularity == Granularity::kBlock &&
         std::ranges::any_of(group.targets,
                             [](const std::string& each) { return each.ends_with(".kv_b_proj"); });
}

// The entries of `ignore` that SGLang needs for DeepSeek and its relatives.
Modules list_sglang_entries(const StoredModel& model, const Plan& plan) {
  const Fields config = model.checkpoint().config();
  std::set<std::string> entries;
  for (const FusedSet& set : model.inventory().sets) {
    const std::string& module = set.layers.front().module;
    const std::optional<NumberedBlock> block = block_of(module);
    if (!block || !block->prefix.starts_with("model.layers.")) continue;
    // SGLang renames a prediction layer, also within the config's entries.
    if (is_auxiliary(config, module) && !plan.layout_of(module) && is_expert(module))
      entries.insert(fmt::format(R"(re:model\.(layers\.{}|decoder)\.)", block->number));
    // SGLang fuses shared experts with routed ones in any scheme, unless this name is ignored.
    const std::string mlp = block->prefix + "mlp.";
    if (module == mlp + "shared_experts.gate_proj" &&
        plan.layout_of(module) != plan.layout_of(mlp + "experts.0.gate_proj")) {
      entries.insert(mlp + "shared_expert.gate_proj");
    }
  }
  return {entries.begin(), entries.end()};
}

void adapt_to_sglang(const Inventory& model, QuantizationSummary& summary, Modules& dense) {
  const bool is_mixtral = model.family == "mixtral";
  if (is_mixtral) add_bare_names(dense);
  for (QuantizationSummary::Group& group : summary.groups) {
    // Declaring the order changes no stored byte, and bars the Triton kernel for experts.
    group.activation_order = false;
    if (std::ranges::any_of(group.targets, is_expert)) summary.top_format = group.layout;
    add_fused_names(group.targets);
    if (is_mixtral) add_bare_names(group.targets);
  }
}

bool declares(const QuantizationConfig& config, const std::string& name,
              const std::optional<QuantizedLayout>& layout) {
  const QuantizedLayout* found = config.layout_of(name);
  // Native FP8 is read by what is stored.
  if (found != nullptr && found->is_native_fp8()) return true;
  if (found == nullptr || !layout) return found == nullptr && !layout;
  return found->describe() == layout->describe() && found->packed == layout->packed;
}

// What the loader would get wrong; empty if it takes the module as it is stored.
std::string why_misread(const QuantizationConfig& config, const LoaderNames::View& view,
                        const std::string& module, const std::optional<QuantizedLayout>& layout) {
  if (layout && needs_dense(view.loader, module, view.is_backbone))
    return module + ", which it cannot take quantized";
  const LoaderClass::Renamed renamed = view.rename(module);
  // vLLM renames the config's entries itself, and merged experts are no linear layers.
  if (view.loader.engine() != Engine::kTransformers || (renamed.converted && is_expert(module)))
    return "";
  const bool is_right = std::ranges::all_of(renamed.modules, [&](const std::string& name) {
    return !view.loader.is_linear(name) || declares(config, name, layout);
  });
  return is_right ? "" : module + ", which it calls " + renamed.modules.front();
}

}  // namespace

Declaration::Declaration(const Job& job, const StoredModel& model, const ModelFacts& facts,
                         const Plan& plan, const PlannedTensors& tensors)
    : facts_(facts), ends_(plan.method.ends) {
  if (plan.storage == Storage::kDense || plan.storage == Storage::kBlocks) return;
  Modules stored;
  for (const std::string& module : list_dense_modules(model, plan, tensors)) {
    if (is_representative(module)) layers_.emplace_back(module, std::nullopt);
  }
  for (const LinearSpec* linear : model.inventory().linears()) {
    if (!is_representative(linear->module)) continue;
    stored.push_back(linear->module);
    if (const auto layout = plan.layout_of(linear->module))
      layers_.emplace_back(linear->module, layout);
  }
  names_ = LoaderNames(facts_.classes, stored);
  summary_ = summarize(job, model, plan, tensors);
}

bool Declaration::merges_experts() const {
  return std::ranges::any_of(names_.views(), [&](const LoaderNames::View& view) {
    return std::ranges::any_of(layers_, [&](const auto& layer) {
      return is_expert(layer.first) && view.rename(layer.first).converted;
    });
  });
}

// transformers decodes all that it converts by one group. So that group can be for dense weights
// only if it converts no quantized one.
bool Declaration::converts_dense_weight(const PlannedTensors& tensors) const {
  const auto is_converted = [&](const std::string& module) {
    return std::ranges::any_of(names_.views(), [&](const LoaderNames::View& view) {
      return view.rename(module).converted;
    });
  };
  const auto is_decoded = [&](const auto& layer) {
    return layer.second && is_converted(layer.first);
  };
  return std::ranges::none_of(layers_, is_decoded) &&
         std::ranges::any_of(tensors, [&](const auto& entry) {
           const std::string& name = entry.first;
           return name.ends_with(kWeightSuffix) && is_representative(name) &&
                  is_converted(name.substr(0, name.size() - kWeightSuffix.size()));
         });
}

Modules Declaration::quantized_names() const {
  Modules modules;
  for (const auto& [module, layout] : layers_) {
    if (layout) modules.push_back(module);
  }
  return names_.plain(modules, Engine::kVllm);
}

// Model Optimizer names a block's experts as one module, as `LoaderNames::plain` does.
void Declaration::name_for_modelopt(const StoredModel& model, Modules dense,
                                    QuantizationSummary& summary) const {
  for (QuantizationSummary::Group& group : summary.groups)
    group.targets = names_.plain(group.targets, Engine::kVllm);

  if (!model.inventory().by_names) dense.push_back(module_of(model.architecture().embedding));
  for (const std::string& name : model.inventory().unsplit_experts)
    dense.push_back(name.substr(0, name.rfind('.')));
  const Modules stored = LoaderNames().plain(dense, Engine::kVllm);
  summary.ignore = list_exclusions(stored, quantized_names());
  // Not all of vLLM's names for the quantized layers are known, so a star could catch one.
  const std::set<std::string> listed(stored.begin(), stored.end());
  for (const std::string& name : names_.plain(dense, Engine::kVllm)) {
    if (!listed.contains(name)) summary.ignore.push_back(name);
  }
}

QuantizationSummary Declaration::summarize(const Job& job, const StoredModel& model,
                                           const Plan& plan, const PlannedTensors& tensors) const {
  Modules dense;
  Modules quantized;
  for (const auto& [module, layout] : layers_) (layout ? quantized : dense).push_back(module);
  QuantizationSummary summary{.groups = list_groups(plan, model.inventory()),
                              .fp8_kv_cache = plan.method.fp8_kv_cache};
  if (plan.storage == Storage::kNativeFp8) {
    summary.ignore = names_.plain(dense, Engine::kTransformers);
    summary.ignored_layers = names_.plain(dense, Engine::kVllm);
    return summary;
  }

  if (plan.storage == Storage::kModelOpt) {
    name_for_modelopt(model, std::move(dense), summary);
    summary.is_for_trtllm = engine_named(job.engine) == Engine::kTrtllm;
    return summary;
  }

  const std::optional<Engine> engine = engine_named(job.engine);
  if (engine == Engine::kSglang) adapt_to_sglang(model.inventory(), summary, dense);
  // TensorRT-LLM refuses a target that matches nothing.
  const bool is_exact = engine == Engine::kTrtllm;
  // In vLLM the class would capture fused layers whose parts another group names, so with several
  // groups each lists its modules.
  for (QuantizationSummary::Group& group : summary.groups) {
    const bool takes_class =
        summary.groups.size() == 1 || (engine == Engine::kSglang && has_latent_blocks(group));
    Modules ends;
    for (const std::string& module : plan.method.ends) {
      if (std::erase(group.targets, module) > 0)
        std::ranges::move(targets_of_end(names_, module), std::back_inserter(ends));
    }
    group.targets = takes_class ? Modules{"Linear"}
                    : is_exact  ? LoaderNames().targets(group.targets)
                                : names_.targets(group.targets);
    std::ranges::move(ends, std::back_inserter(group.targets));
  }
  summary.ignore = names_.ignore(dense);
  std::ranges::move(list_unnamed_layers(model, dense), std::back_inserter(summary.ignore));
  if (engine == Engine::kSglang)
    std::ranges::move(list_sglang_entries(model, plan), std::back_inserter(summary.ignore));
  if (quantizes_head(model, plan)) quantized.emplace_back("lm_head");
  if (model.inventory().by_names)
    std::ranges::move(names_.guards(dense, quantized), std::back_inserter(summary.ignore));

  const bool is_fp8 =
      summary.groups.size() == 1 && summary.groups[0].layout.weights.grid == fp8_grid();
  const bool is_for_transformers = !engine || engine == Engine::kTransformers;
  summary.passes_dense_experts = is_for_transformers && !is_fp8 && converts_dense_weight(tensors);
  return summary;
}

EngineVerdicts Declaration::read_back(const Job& job, const std::string& config) const {
  EngineVerdicts verdicts;
  if (!summary_) return verdicts;
  const Json json = parse_json(config, kConfigName, kWrongConfig);
  const QuantizationConfig declared(Fields(json.at("quantization_config"), kConfigName),
                                    kConfigName);
  for (const auto& [module, layout] : layers_) {
    if (!declares(declared, module, layout)) {
      throw InputError(job.name, "no config can declare how " + module + " would be stored",
                       "treat it as the job treats the layers beside it");
    }
    if (ends_.contains(module)) continue;
    for (const LoaderNames::View& view : names_.views()) {
      if (declared.modelopt() && view.loader.engine() != Engine::kVllm) continue;
      const std::string reason = why_misread(declared, view, module, layout);
      if (!reason.empty()) verdicts.try_emplace(view.loader.engine(), Loading::kMisreads, reason);
    }
  }
  if (declared.modelopt())
    verdicts.merge(
        misread_exclusions(summary_->ignore, quantized_names(), summary_->groups.size() > 1));
  return verdicts;
}

}  // namespace shardpress
