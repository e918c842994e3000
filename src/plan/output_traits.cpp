#include <fmt/format.h>

#include "plan/engine_check.h"
#include "plan/resolve.h"

namespace shardpress {
namespace {

using Probe = OutputTraits::Probe;

// The layer that an engine fuses last. A set may be alphabetical, with q_a_proj after kv_a_proj.
const LinearSpec* last_of(const FusedSet& set) {
  const LinearSpec& back = set.layers.back();
  const bool leads = set.layers.size() > 1 && fused_name(set.layers.front().module) == back.module;
  return leads ? &back - 1 : &back;
}

class TraitFinder {
 public:
  TraitFinder(const Job& job, const StoredModel& model, const Plan& plan)
      : job_(job), model_(model), plan_(plan) {}

  OutputTraits find() && {
    traits_.is_split = job_.serve_tp > 1;
    if (job_.format->bitmask) add({std::string(name_of(*job_.format->bitmask))});
    if (plan_.method.fp8_kv_cache)
      add({is_modelopt() ? "modelopt FP8 KV cache" : "an FP8 KV cache"});
    survey_experts();
    for (const FusedSet& set : model_.inventory().sets) add_set(set);
    if (layouts_.empty()) {
      traits_.runs.push_back({{"dense"}, "dense weights"});
    } else if (is_modelopt()) {
      add_modelopt_combinations();
    } else {
      add_combinations();
    }
    return std::move(traits_);
  }

 private:
  static bool add_new(std::vector<QuantizedLayout>& layouts, const QuantizedLayout& layout) {
    if (std::ranges::count(layouts, layout) > 0) return false;
    layouts.push_back(layout);
    return true;
  }

  [[nodiscard]] bool is_modelopt() const { return plan_.storage == Storage::kModelOpt; }
  // Model Optimizer's layout has probes and jobs of its own.
  [[nodiscard]] std::string prefix() const { return is_modelopt() ? "modelopt " : ""; }

  // The sweep's job whose tensors are laid out in the same way.
  static std::string sweep_job_of(const QuantizedLayout& layout) {
    if (layout.is_native_fp8()) return "native";
    if (layout.dialect == Dialect::kModelOpt) return "modelopt";
    if (layout.weights.scales == ScaleKind::kE4M3) return "nvfp4a16";
    return layout.packed ? "w4a16" : "fp8";
  }

  [[nodiscard]] bool is_gated(const std::string& expert_layer) const {
    const std::string experts = experts_of(expert_layer);
    return std::ranges::any_of(model_.inventory().sets, [&](const FusedSet& set) {
      return set.layers.size() > 1 && experts_of(set.layers.front().module) == experts;
    });
  }

  void add(Probe probe) {
    if (std::ranges::count(traits_.probes, probe.name, &Probe::name) == 0)
      traits_.probes.push_back(std::move(probe));
  }

  void survey_experts() {
    for (const FusedSet& set : model_.inventory().sets) {
      const std::string& module = set.layers.front().module;
      if (set.on_request || experts_of(module).empty()) continue;
      if (const std::optional<QuantizedLayout> layout = plan_.layout_of(module)) {
        if (add_new(expert_layouts_, *layout)) last_expert_ = module;
      } else if (dense_experts_.empty()) {
        dense_experts_ = experts_of(module);
      }
    }
  }

  void add_set(const FusedSet& set) {
    const std::string& module = set.layers.front().module;
    const std::optional<QuantizedLayout> layout = plan_.layout_of(module);
    const bool is_expert = !experts_of(module).empty();
    if (!layout) {
      ignores_ |= !set.on_request && !is_expert;
      return;
    }
    const Quantization& quantization = *plan_.method.quantization_of(module);
    if (set.role != Role::kBody) return add_end(set.role, quantization.scheme, *layout);
    if (set.on_request && traits_.novelty.empty()) traits_.novelty = "a quantized " + module;
    std::string scheme =
        prefix().append(layout->is_native_fp8() ? "format fp8" : quantization.scheme.name);
    if (layout->packed != QuantizedLayout::of(quantization.scheme).packed) scheme += " packed";
    if (quantization.negative_scales) add({prefix() + "negative scales"});
    if (layout->weights.granularity == Granularity::kBlock) add_partial_blocks(set, scheme);
    add_new(layouts_, *layout);
    if (!add_new(is_expert ? seen_in_experts_ : seen_elsewhere_, *layout)) return;

    add_scheme(scheme, quantization.scheme, is_expert, module);
    // transformers merges two projections of a gated expert, and that is what fails.
    if (is_expert && !layout->packed && !layout->weights.grid.floating && !is_gated(module))
      add({.name = "ungated experts in unpacked integers", .unmerged = ""});
    const std::string job = sweep_job_of(*layout);
    const std::string beside_dense = job + " beside dense experts";
    if (is_expert) {
      traits_.runs.push_back({{job}, scheme + " experts"});
    } else if (!dense_experts_.empty()) {
      traits_.runs.push_back({{beside_dense}, scheme + " beside dense experts"});
    } else {
      traits_.runs.push_back({{job, beside_dense}, scheme});
    }
  }

  void add_end(Role role, const Scheme& scheme, const QuantizedLayout& layout) {
    const std::string end = role == Role::kHead ? "head" : "embedding";
    add({fmt::format("{}{} {}", prefix(), scheme.name, end)});
    add_scheme(prefix().append(scheme.name), scheme, false, "the " + end);
    add_new(layouts_, layout);
    traits_.runs.push_back({{prefix() + end}, "a quantized " + end});
  }

  void add_scheme(const std::string& name, const Scheme& scheme, bool is_expert,
                  const std::string& module) {
    const WeightFormat& format = scheme.weights;
    const std::string part = is_expert ? " experts" : "";
    Probe probe{.name = name + part};
    if (is_expert) probe.unmerged = name;
    if (format != scheme_named(scheme.name).weights) {
      const std::string groups = format.granularity == Granularity::kChannel
                                     ? " with a scale per row"
                                     : fmt::format(" in groups of {}", format.group_size);
      probe.likes = {probe.name,
                     is_modelopt() ? "modelopt W4A16" + groups : "W4A16" + part + groups};
      probe.name += groups;
    }
    schemes_.insert(probe.name);
    add(std::move(probe));
    if (!is_modelopt() && format.decoded_type(plan_.method.type) != plan_.method.type)
      add({.name = "microscaled weights outside bfloat16", .example = module});
  }

  // Loaders that infer a block's size from the number of scales go wrong in three ways.
  void add_partial_blocks(const FusedSet& set, const std::string& scheme) {
    const Index side = scheme_named("FP8_BLOCK").weights.block_rows;
    for (const LinearSpec& linear : set.layers) {
      const auto check = [&](Index size, Index slices, const char* axis) {
        if (size % side != 0) {
          const char* kind = size < side                        ? "less than a block of"
                             : size % ceil_div(size, side) == 0 ? "an even partial block of"
                                                                : "an odd partial block of";
          add({.name = fmt::format("{} with {} {}", scheme, kind, axis), .example = linear.module});
        } else if (size / slices % side != 0) {
          add({.name = scheme + " with blocks that serving splits", .example = linear.module});
        }
      };
      const Target target = served_as(linear, job_.serve_tp, model_.inventory().kv_heads);
      check(linear.rows, target.row_slices, &linear == last_of(set) ? "rows" : "fused rows");
      check(linear.columns, target.column_slices, "columns");
    }
  }

  void add_combinations() {
    const auto of_experts = [&](std::string name, const std::string& example) {
      add({.name = std::move(name), .example = example, .unmerged = ""});
    };
    if (ignores_) add_names_run("ignore", "ignored layers");
    if (layouts_.size() > 1) {
      const std::string form = engine_named(job_.engine) == Engine::kSglang ? " for SGLang" : "";
      add({"mixed precision" + form});
      if (!expert_layouts_.empty()) of_experts("mixed precision in a mixture" + form, "");
      if (expert_layouts_.size() <= 1) add_names_run("mixed", "mixed precision");
    }
    if (expert_layouts_.size() > 1) of_experts("experts in several schemes", last_expert_);
    if (expert_layouts_.empty() || dense_experts_.empty()) return;
    const bool is_fused = !split_mixtures(model_, plan_).contains(dense_experts_);
    of_experts(fmt::format("{} experts beside {} ones", is_fused ? "3-D" : "dense",
                           expert_layouts_.front().packed ? "packed" : "8-bit"),
               dense_experts_);
  }

  // Engines read a mix with other code than a single algorithm, which knows other algorithms.
  void add_modelopt_combinations() {
    if (!expert_layouts_.empty() && !dense_experts_.empty())
      add({.name = "modelopt dense experts beside others", .example = dense_experts_});
    if (layouts_.size() == 1) return;
    for (Probe& probe : traits_.probes) {
      if (!schemes_.contains(probe.name)) continue;
      probe.name += " in a mix";
      if (!probe.likes.empty()) probe.likes.front() += " in a mix";
      if (probe.unmerged) *probe.unmerged += " in a mix";
    }
    traits_.runs.push_back({{"modelopt mixed"}, "mixed precision"});
  }

  // The sweep's jobs "ignore" and "mixed" test the config's names, with quantized experts.
  void add_names_run(const std::string& job, const std::string& subject) {
    const bool has_dense_experts = expert_layouts_.empty() && !dense_experts_.empty();
    if (plan_.storage == Storage::kNativeFp8 || has_dense_experts) return;
    const auto is_packed = [](const QuantizedLayout& layout) { return layout.packed; };
    if (job == "mixed" && std::ranges::none_of(layouts_, is_packed)) return;
    traits_.runs.push_back({{job}, subject});
  }

  const Job& job_;
  const StoredModel& model_;
  const Plan& plan_;
  OutputTraits traits_;
  std::vector<QuantizedLayout> layouts_;
  std::vector<QuantizedLayout> expert_layouts_;
  std::vector<QuantizedLayout> seen_in_experts_;
  std::vector<QuantizedLayout> seen_elsewhere_;
  /// The names of the probes that are about one scheme.
  std::set<std::string> schemes_;
  std::string last_expert_;
  /// The first mixture that stays dense, if any.
  std::string dense_experts_;
  bool ignores_ = false;
};

}  // namespace

OutputTraits traits_of(const Job& job, const StoredModel& model, const Plan& plan) {
  return TraitFinder(job, model, plan).find();
}

}  // namespace shardpress
