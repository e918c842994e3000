#include "methods/method.h"

#include <fmt/format.h>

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

// A negative scale gains nothing on an even grid, and engines with integer GEMMs assume a sign.
// llama.cpp's own files have both signs.
void Quantization::set_scheme(const Scheme& other, bool wants_negative_scales) {
  scheme = other;
  const WeightFormat& format = scheme.weights;
  negative_scales = (wants_negative_scales || format.blocks != nullptr) &&
                    scales != Scales::kMinMax && !scheme.inputs && format.symmetric &&
                    format.grid.max < -format.grid.min;
}

std::string Method::describe() const {
  constexpr const char* kForSome = " for some layers";
  std::vector<std::string> stages;
  if (smoothing) {
    stages.emplace_back(smoothing->rule == Smoothing::Rule::kAwq ? "AWQ" : "SmoothQuant");
  }
  if (correction) stages.emplace_back("error correction");
  if (pruning) stages.push_back(describe_pruning(*pruning));
  for (const Pruning& each : pruning_overrides) stages.push_back(describe_pruning(each) + kForSome);
  // Schemes that are fitted alike are named together.
  std::map<std::pair<bool, std::string>, std::set<std::string_view>> schemes;
  for (const Quantization* each : quantizations()) {
    schemes[{each->is_override,
             fmt::format("{}{}", each->gptq ? "GPTQ" : "rounding to nearest",
                         each->scales == Scales::kMinMax ? "" : " with searched scales")}]
        .insert(each->scheme.name);
  }
  for (const auto& [way, names] : schemes) {
    stages.push_back(fmt::format("{} by {}{}", join({names.begin(), names.end()}, " or "),
                                 way.second, way.first ? kForSome : ""));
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
  if (ignored.contains(module) || ends.contains(module)) return nullptr;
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

Needs& Needs::operator|=(const Needs& other) {
  for (const auto field : {&Needs::statistics, &Needs::hessian, &Needs::survey, &Needs::held_out,
                           &Needs::moves_weights})
    this->*field = this->*field || other.*field;
  return *this;
}

LayerMethod Method::of(const std::string& module) const {
  if (ignored.contains(module)) return {};
  if (ends.contains(module)) return {.quantization = quantization_of(module)};
  LayerMethod own{
      smoothing ? &*smoothing : nullptr, {}, pruning_of(module), quantization_of(module)};
  if (own.pruning != nullptr || own.quantization != nullptr) own.correction = correction;
  return own;
}

Needs Method::needs(const std::string& module) const {
  return of(module).needs() |=
         {.statistics = keeps.statistics || keeps.hessians, .hessian = keeps.hessians};
}

Needs Method::needs() const {
  Needs all = LayerMethod{smoothing ? &*smoothing : nullptr, correction}.needs();
  for (const Pruning* each : prunings()) all |= LayerMethod{.pruning = each}.needs();
  for (const Quantization* each : quantizations()) all |= LayerMethod{.quantization = each}.needs();
  return all;
}

bool Method::needs_static_scales() const {
  return fp8_kv_cache || std::ranges::any_of(quantizations(), [](const Quantization* each) {
           return each->scheme.has_static_inputs();
         });
}

bool Method::needs_calibration() const {
  return fp8_kv_cache || keeps.statistics || needs().statistics;
}

}  // namespace shardpress
