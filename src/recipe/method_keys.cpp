#include <fmt/format.h>

#include <nlohmann/json.hpp>

#include "base/fields.h"
#include "base/strings.h"
#include "device/kernels/sparsegpt.h"
#include "formats/modelopt/algorithms.h"
#include "recipe/document.h"

namespace shardpress {
namespace {

// The schema has checked the name.
template <class Enum>
Enum named(const std::string& name, std::span<const char* const> names) {
  return static_cast<Enum>(std::ranges::find(names, name) - names.begin());
}

// Lets 0.667 stand for 1:3.
constexpr double kSparsityTolerance = 0.005;
constexpr const char* kRemoveOne = "remove one of the two";

HessianOptions read_hessian_options(const Fields& section) {
  return {section.number("damping"), section.text("order") == "activation",
          section.text("damping_base") == "median"};
}

void read_pattern(const Fields& prune, Pruning& pruning) {
  const std::string text = prune.text("pattern");
  const SparsityPattern pattern{std::stoll(text), std::stoll(text.substr(text.find(':') + 1))};
  if (pattern.kept >= pattern.period) {
    throw prune.error("pattern", "is " + text + ", which prunes nothing",
                      "N:M keeps N of every M, so N must be less than M");
  }
  const double implied =
      1 - static_cast<double>(pattern.kept) / static_cast<double>(pattern.period);
  if (std::abs(prune.number("sparsity", implied) - implied) > kSparsityTolerance) {
    throw prune.error(
        "sparsity",
        fmt::format("is {}, but pattern {} means {:g}", pruning.sparsity, text, implied),
        kRemoveOne);
  }
  if (pruning.scope == Pruning::Scope::kModel || pruning.outliers) {
    throw prune.error(pruning.outliers ? "owl" : "scope",
                      "contradicts the pattern, which gives every layer the same sparsity",
                      kRemoveOne);
  }
  if (pruning.rule == Pruning::Rule::kSparseGpt && pattern.period > PruneBlock::kLongestPeriod) {
    throw prune.error("pattern",
                      fmt::format("is {}, but SparseGPT takes periods of at most {}", text,
                                  PruneBlock::kLongestPeriod),
                      "choose a shorter one, or the method wanda");
  }
  pruning.pattern = pattern;
  pruning.sparsity = implied;
  pruning.scope = Pruning::Scope::kRow;
}

Pruning read_pruning(const Fields& prune) {
  Pruning pruning{.squared_norms = prune.text("score") == "squared",
                  .hessian_options = read_hessian_options(prune),
                  .passes = prune.integer("passes")};
  const bool is_sparsegpt = prune.text("method") == "sparsegpt";
  if (is_sparsegpt) pruning.rule = Pruning::Rule::kSparseGpt;
  if (prune.text("method") == "magnitude") pruning.rule = Pruning::Rule::kMagnitude;
  const std::string scope = prune.text("scope", is_sparsegpt ? "matrix" : "row");
  pruning.scope = named<Pruning::Scope>(scope, kScopeNames);
  if (prune.has("owl")) {
    if (scope == "model") {
      throw prune.error("owl", "and the scope 'model' would both set each layer's sparsity",
                        kRemoveOne);
    }
    pruning.outliers = {prune.object("owl").number("outlier"),
                        prune.object("owl").number("spread")};
  }
  pruning.sparsity = prune.number("sparsity", pruning.sparsity);
  if (prune.has("pattern")) read_pattern(prune, pruning);
  return pruning;
}

// MXFP4 is in both lists. In GGUF it says nothing of activations.
Scheme read_scheme(const Fields& quantize, const std::string& format) {
  const std::string name = quantize.text("scheme");
  if (format == "gguf") {
    if (const std::optional<Scheme> scheme = gguf_scheme_named(name)) return *scheme;
    throw quantize.error("scheme", "is " + name + ", which GGUF cannot hold",
                         "use a recipe such as gguf-q4_k_m, or a scheme such as Q4_K_M");
  }
  if (format == "modelopt") {
    if (std::ranges::count(modelopt_schemes(), name) > 0)
      return scheme_named(name).under(ScaleRules::kModelOpt);
    throw quantize.error(
        "scheme",
        "is " + name + ", which is not written in the format modelopt, TensorRT-LLM's own",
        "use one of " + join(modelopt_schemes(), ", ") + ", or --set format=compressed-tensors");
  }
  if (std::ranges::count(schemes(), name, &Scheme::name) > 0) return scheme_named(name);
  throw quantize.error("scheme", "is " + name + ", which only GGUF holds",
                       "use --set format=gguf, or a scheme such as W4A16");
}

Quantization read_quantization(const Fields& quantize, const std::string& format) {
  constexpr std::array kScalesNames{"minmax", "mse", "importance", "hessian"};
  Quantization quantization{.gptq = quantize.text("method") == "gptq",
                            .hessian_options = read_hessian_options(quantize),
                            .scales = named<Scales>(quantize.text("scales"), kScalesNames),
                            .passes = quantize.integer("passes")};
  quantization.set_scheme(read_scheme(quantize, format), quantize.flag("negative_scales", false));
  if (!quantize.has("group_size")) return quantization;
  const Index size = quantization.group_size.emplace(quantize.integer("group_size"));
  const WeightFormat& weights = quantization.scheme.weights;
  if (weights.has_free_groups() || size == weights.group_size ||
      (weights.granularity == Granularity::kChannel && size == -1)) {
    return quantization;
  }
  if (weights.blocks != nullptr)
    throw quantize.error("group_size", "is set, but GGUF's types fix their groups", "remove it");
  throw quantize.error(
      "group_size",
      fmt::format("is set, but {} has {}", quantize.text("scheme"),
                  weights.group_size > 0 ? "only " + weights.describe() : "no groups"),
      "remove it, or choose a scheme with groups of any size, such as W4A16");
}

Smoothing read_smoothing(const Fields& smooth) {
  Smoothing smoothing;
  if (smooth.text("method") == "smoothquant") {
    smoothing = {Smoothing::Rule::kSmoothQuant, smooth.number("strength", smoothing.strength)};
  } else if (smooth.has("strength")) {
    throw smooth.error("strength", "is set, but AWQ searches for its own",
                       "remove it, or choose the method smoothquant");
  }
  if (!smooth.has("base")) return smoothing;
  if (smoothing.rule != Smoothing::Rule::kAwq)
    throw smooth.error("base", "is set, but only AWQ has one",
                       "remove it, or choose the method awq");
  if (smooth.text("base") == "input") smoothing.base = Smoothing::Base::kInput;
  if (smooth.text("base") == "both") smoothing.base = Smoothing::Base::kBoth;
  return smoothing;
}

void read_overrides(const Json& overrides, const std::string& format, Job& job) {
  for (std::size_t i = 0; i < overrides.size(); ++i) {
    const Fields fields(overrides[i], job.name, fmt::format("overrides[{}].", i));
    const ModulePattern match(fields.text("match"), job.name);
    if (!fields.has("quantize") && !fields.has("prune")) {
      throw fields.error("quantize", "is missing, and so is 'prune'",
                         "add one, or list the modules under 'ignore'");
    }
    if (fields.has("prune")) {
      job.pruning_matches.push_back(match);
      job.method.pruning_overrides.push_back(read_pruning(fields.object("prune")));
    }
    if (fields.has("quantize")) {
      job.override_matches.push_back(match);
      job.method.overrides.push_back(read_quantization(fields.object("quantize"), format));
      job.method.overrides.back().is_override = true;
    }
  }
}

Keeping read_keeping(const std::vector<std::string>& names) {
  const auto has = [&](const char* name) { return std::ranges::count(names, name) > 0; };
  return {has("masks"), has("statistics") || has("hessians") || has("imatrix"), has("hessians"),
          has("imatrix")};
}

void check_stages(const Fields& fields, const Job& job) {
  const Method& method = job.method;
  const bool compresses = method.prunes() || method.quantizes();
  if (!compresses && !method.fp8_kv_cache && !method.smoothing && !job.rotation &&
      !job.expert_pruning) {
    throw InputError(job.name, "neither quantizes nor prunes",
                     "add --job with a job file, or with one of the recipes " + recipe_names());
  }
  if (method.keeps.masks && !method.prunes()) {
    throw fields.error("keep", "asks for masks, but the job does not prune", "remove 'masks'");
  }
  if (method.keeps.imatrix && (method.smoothing || job.rotation || job.expert_pruning)) {
    throw fields.error("keep", "asks for an imatrix, which would not fit the source model",
                       "remove 'imatrix', or 'smooth', 'rotate' and 'prune_experts'");
  }
  if (!method.correction) return;
  if (!compresses) {
    throw fields.error("correct", "has no pruning or quantization to correct", "remove it");
  }
  if (method.inputs != Inputs::kCompressed) {
    throw fields.error("correct", "needs the compressed model's inputs",
                       "remove it, or set calibration.inputs to 'compressed'");
  }
}

}  // namespace

void read_method(const Json& document, Job& job) {
  const Fields fields(document, job.name);
  const std::string format = fields.text("format");
  Method& method = job.method;
  method.inputs = named<Inputs>(fields.object("calibration").text("inputs"), kInputsNames);
  if (fields.has("smooth")) method.smoothing = read_smoothing(fields.object("smooth"));
  if (fields.has("correct")) method.correction = fields.object("correct").number("strength");
  if (fields.has("prune")) method.pruning = read_pruning(fields.object("prune"));
  if (fields.has("quantize"))
    method.quantization = read_quantization(fields.object("quantize"), format);
  if (fields.has("overrides")) read_overrides(document.at("overrides"), format, job);
  method.fp8_kv_cache = fields.has("kv_cache");
  if (format == "modelopt") method.cache_rules = ScaleRules::kModelOpt;
  method.quantizes_activations = fields.object("calibration").flag("quantize_activations", false);
  method.keeps = read_keeping(fields.texts("keep"));
  method.strict = fields.flag("strict", false);
  check_stages(fields, job);
}

}  // namespace shardpress
