#include "methods/method.h"

#include <fmt/core.h>

#include <array>

#include "base/strings.h"

namespace shardpress {
namespace {

std::string describe_pruning(const Pruning& pruning) {
  constexpr std::array kRules{"magnitude", "Wanda", "SparseGPT"};
  const std::optional<SparsityPattern>& pattern = pruning.pattern;
  return fmt::format("{} pruning to {}", kRules.at(static_cast<std::size_t>(pruning.rule)),
                     pattern ? fmt::format("{}:{}", pattern->kept, pattern->period)
                             : fmt::format("{:g}% zeros", 100 * pruning.sparsity));
}

template <class Stage>
const Stage* stage_of(const std::string& module, const std::optional<Stage>& own,
                      const std::vector<Stage>& overrides,
                      const std::map<std::string, std::size_t>& overridden) {
  const auto entry = overridden.find(module);
  if (entry != overridden.end()) return &overrides[entry->second];
  return own ? &*own : nullptr;
}

template <class Stage>
std::vector<const Stage*> all_of(const std::optional<Stage>& own,
                                 const std::vector<Stage>& overrides) {
  std::vector<const Stage*> all;
  if (own) all.push_back(&*own);
  for (const Stage& each : overrides) all.push_back(&each);
  return all;
}

}  // namespace

std::string Method::describe() const {
  constexpr const char* kForSome = " for some layers";
  std::vector<std::string> stages;
  if (smoothing) {
    stages.emplace_back(smoothing->rule == Smoothing::Rule::kAwq ? "AWQ" : "SmoothQuant");
  }
  if (correction) stages.emplace_back("error correction");
  if (pruning) stages.push_back(describe_pruning(*pruning));
  for (const Pruning& each : pruning_overrides) stages.push_back(describe_pruning(each) + kForSome);
  for (const Quantization* each : quantizations()) {
    stages.push_back(fmt::format("{} by {}{}{}", each->scheme.name,
                                 each->gptq ? "GPTQ" : "rounding to nearest",
                                 each->scales == Scales::kMinMax ? "" : " with searched scales",
                                 each->is_override ? kForSome : ""));
  }
  if (fp8_kv_cache) stages.emplace_back("an FP8 KV cache");
  return join(stages, ", ");
}

const Quantization* Method::quantization_of(const std::string& module) const {
  return ignored.contains(module) ? nullptr : stage_of(module, quantization, overrides, overridden);
}

std::vector<const Quantization*> Method::quantizations() const {
  return all_of(quantization, overrides);
}

const Pruning* Method::pruning_of(const std::string& module) const {
  if (ignored.contains(module)) return nullptr;
  return stage_of(module, pruning, pruning_overrides, pruning_overridden);
}

std::vector<const Pruning*> Method::prunings() const { return all_of(pruning, pruning_overrides); }

std::optional<Pruning> Method::allocated_pruning_of(const std::string& module) const {
  const Pruning* shared = pruning_of(module);
  if (shared == nullptr) return std::nullopt;
  Pruning own = *shared;
  if (const auto entry = allocated.find(module); entry != allocated.end()) {
    own.sparsity = entry->second;
  }
  if (own.scope == Pruning::Scope::kModel) own.scope = Pruning::Scope::kMatrix;
  return own;
}

bool Method::changes(const std::string& module) const {
  return pruning_of(module) != nullptr || quantization_of(module) != nullptr ||
         (smoothing && !ignored.contains(module));
}

bool Method::corrects(const std::string& module) const {
  return correction && (pruning_of(module) != nullptr || quantization_of(module) != nullptr);
}

bool Method::solves(const std::string& module) const {
  const Pruning* prunes = pruning_of(module);
  const Quantization* quantizes = quantization_of(module);
  return corrects(module) || (prunes != nullptr && prunes->needs_hessian()) ||
         (quantizes != nullptr && quantizes->needs_hessian());
}

bool Method::needs_input_statistics(const std::string& module) const {
  const Pruning* prunes = pruning_of(module);
  const Quantization* quantizes = quantization_of(module);
  return keeps.statistics || needs_hessian(module) || (smoothing && changes(module)) ||
         (prunes != nullptr && prunes->needs_input_statistics()) ||
         (quantizes != nullptr && quantizes->needs_input_statistics());
}

bool Method::needs_static_scales() const {
  return fp8_kv_cache || std::ranges::any_of(quantizations(), [](const Quantization* each) {
           return each->scheme.has_static_inputs();
         });
}

bool Method::has_checks() const {
  return correction || (smoothing && smoothing->rule == Smoothing::Rule::kAwq) ||
         std::ranges::any_of(prunings(), [](const Pruning* each) { return each->passes > 0; }) ||
         std::ranges::any_of(quantizations(), &Quantization::is_refined);
}

bool Method::needs_calibration() const {
  return smoothing || correction || fp8_kv_cache || keeps.statistics ||
         std::ranges::any_of(prunings(), &Pruning::needs_input_statistics) ||
         std::ranges::any_of(quantizations(), &Quantization::needs_input_statistics);
}

}  // namespace shardpress
