// RoPE, and the ways in which models scale it to longer contexts. Each kind of RoPE scaling is a
// blend, per frequency, of the original and the original divided by a factor.
//
// An angle multiplies any error in a frequency by the position. So every step here is rounded to
// float32, in the order in which transformers takes them.

#include "models/rope.h"

#include <fmt/format.h>

#include <algorithm>
#include <cmath>
#include <nlohmann/json.hpp>
#include <numbers>

#include "base/remedies.h"

namespace shardpress {
namespace {

constexpr double kTurn = 2 * std::numbers::pi;

float single(double value) { return static_cast<float>(value); }

// Frequencies that make few turns in the original context are scaled, and fast ones are kept.
void scale_llama3(const Fields& settings, double original_context, Rope& rope) {
  const float factor = single(settings.positive("factor"));
  const double slow = settings.positive("low_freq_factor");
  const double fast = settings.positive("high_freq_factor");
  for (float& frequency : rope.frequencies) {
    const float wavelength = 1 / frequency * single(kTurn);
    const float turns = 1 / wavelength * single(original_context);
    if (turns <= slow) {
      frequency /= factor;
    } else if (turns < fast) {
      const float kept = (turns - single(slow)) / single(fast - slow);
      frequency = (1 - kept) * frequency / factor + kept * frequency;
    }
  }
}

// Positions per radian, before any scaling.
float period_of(Index pair, Index pairs, double base) {
  return single(std::pow(base, static_cast<float>(pair) / static_cast<float>(pairs)));
}

double yarn_gain(double factor, double weight) {
  return factor <= 1 ? 1 : 1 + 0.1 * weight * std::log(factor);
}

std::string settings_key(const Fields& config) {
  return config.has_content("rope_scaling") ? "rope_scaling" : "rope_parameters";
}

std::string scaling_of(const Fields& settings) {
  const std::string type = settings.text("rope_type", settings.text("type", "default"));
  // The three axes of multimodal RoPE are equal for text.
  return type == "mrope" ? "default" : type;
}

/// A config's RoPE settings, or those that its family assumes.
class RopeSettings {
 public:
  RopeSettings(const Fields& config, const RopeStyle& style)
      : config_(config), assumed_(Json::parse(style.default_settings)) {}

  [[nodiscard]] Fields fields() const {
    const std::string key = settings_key(config_);
    return config_.has_content(key) ? config_.object(key) : Fields(assumed_, key);
  }

 private:
  const Fields& config_;
  Json assumed_;
};

double yarn_amplitude(const Fields& settings, double factor) {
  const auto gain = [&](double weight) { return yarn_gain(factor, weight); };
  const double own = settings.number("mscale", 0);
  const double all = settings.number("mscale_all_dim", 0);
  return settings.number("attention_factor",
                         own != 0 && all != 0 ? gain(own) / gain(all) : gain(1));
}

void scale_yarn(const Fields& settings, double base, double original_context, double context,
                Rope& rope) {
  const double factor = settings.positive("factor", context / original_context);
  const auto pairs = static_cast<double>(rope.frequencies.size());
  RopeOrigin& origin = rope.origin;
  origin.factor = factor;
  origin.original_context = original_context;
  origin.truncates = settings.flag("truncate", !settings.is_null("truncate"));
  origin.mscale_all_dim = settings.number("mscale_all_dim", 0);
  const auto pair_with_turns = [&](const char* key, double& turns) {
    if (settings.number(key, 0) > 0) turns = settings.number(key);
    return pairs * std::log(original_context / (turns * kTurn)) / std::log(base);
  };
  double first = pair_with_turns("beta_fast", origin.beta_fast);
  double last = pair_with_turns("beta_slow", origin.beta_slow);
  if (origin.truncates) {
    first = std::floor(first);
    last = std::ceil(last);
  }
  first = std::max(first, 0.0);
  last = std::min(last, 2 * pairs - 1);
  const double width = last == first ? 0.001 : last - first;
  for (Index i = 0; i < std::ssize(rope.frequencies); ++i) {
    const float kept =
        1 - std::clamp((static_cast<float>(i) - single(first)) / single(width), 0.0F, 1.0F);
    const float scaled = 1 / (single(factor) * period_of(i, std::ssize(rope.frequencies), base));
    rope.frequencies[i] = scaled * (1 - kept) + rope.frequencies[i] * kept;
  }
  rope.amplitude = single(yarn_amplitude(settings, factor));
}

// Each frequency has a factor of its own, for short samples and for long ones.
void scale_long(const Fields& settings, double base, double original_context, double context,
                Rope& rope) {
  const Index pairs = std::ssize(rope.frequencies);
  for (const auto& [key, frequencies] :
       {std::pair{"short_factor", &rope.frequencies}, {"long_factor", &rope.long_frequencies}}) {
    const std::vector<double> factors = settings.numbers(key);
    if (std::ssize(factors) != pairs)
      throw settings.error(key, fmt::format("does not have {} entries", pairs), kWrongConfig);
    frequencies->resize(pairs);
    for (Index i = 0; i < pairs; ++i)
      (*frequencies)[i] = 1 / (single(factors[i]) * period_of(i, pairs, base));
  }
  rope.short_context = static_cast<Index>(std::min(original_context, 1e18));
  const double factor = std::max(1.0, settings.positive("factor", context / original_context));
  rope.amplitude = single(settings.number(
      "attention_factor", std::sqrt(1 + std::log(factor) / std::log(original_context))));
}

// The whole head has its frequencies, and all but the fastest stand still.
Rope proportional_rope(const Fields& settings, Index size, double base, double share) {
  Rope rope{rope_frequencies(size / 2, base)};
  const double turning = std::floor(share * static_cast<double>(size) / 2);
  for (Index i = 0; i < size / 2; ++i) {
    float& frequency = rope.frequencies[i];
    frequency =
        static_cast<double>(i) < turning ? frequency / single(settings.positive("factor", 1)) : 0;
  }
  return rope;
}

}  // namespace

std::vector<float> rope_frequencies(Index pairs, double base) {
  std::vector<float> frequencies(pairs);
  for (Index i = 0; i < pairs; ++i) frequencies[i] = 1 / period_of(i, pairs, base);
  return frequencies;
}

std::optional<Temperature> read_temperature(const Fields& config, const RopeStyle& style) {
  const RopeSettings found(config, style);
  const double beta = found.fields().number("llama_4_scaling_beta", 0);
  if (beta == 0) return std::nullopt;
  return Temperature{beta, found.fields().count("original_max_position_embeddings")};
}

Rope read_rope_of_kind(const Fields& config, bool is_sliding, Index size, const RopeStyle& style,
                       Architecture& model) {
  const Fields by_kind = config.object("rope_parameters");
  const Fields own = by_kind.object(is_sliding ? "sliding_attention" : "full_attention");
  if (by_kind.has("rope_theta") || by_kind.has("rope_type"))
    mark_unsupported(config, "rope_parameters", "names no kind of attention", model);
  const bool is_scaled = !is_sliding && config.has_content("rope_scaling");
  if (is_scaled && !config.object("rope_scaling").has("rope_type"))
    mark_unsupported(config, "rope_scaling", "has no 'rope_type'", model);
  RopeStyle settled = style;
  settled.default_base = own.positive("rope_theta", style.default_base);
  return read_rope(config, is_scaled ? "rope_scaling" : "rope_parameters",
                   is_scaled ? config.object("rope_scaling") : own, size, settled, model);
}

double rope_score_gain(const Fields& config, const RopeStyle& style, Architecture& model) {
  const RopeSettings found(config, style);
  const Fields settings = found.fields();
  const double weight = settings.number("mscale_all_dim", 0);
  if (scaling_of(settings) == "default" || weight == 0) return 1;
  // vLLM then drops the gain, and transformers keeps it.
  if (settings.number("attention_factor", 0) == 1)
    mark_unsupported(settings, "attention_factor", "is 1 beside 'mscale_all_dim'", model);
  return std::pow(yarn_gain(settings.positive("factor"), weight), 2);
}

Rope read_rope(const Fields& config, Index size, const RopeStyle& style, Architecture& model) {
  const std::string key = settings_key(config);
  const RopeSettings found(config, style);
  const Fields settings = found.fields();
  RopeStyle own = style;
  own.default_base = config.positive("rope_theta", style.default_base);
  Rope rope = read_rope(config, key, settings, size, own, model);
  if (settings.has("full_attention") || settings.has("sliding_attention"))
    mark_unsupported(config, key, "differs by type of layer", model);
  return rope;
}

Rope read_rope(const Fields& config, const std::string& key, const Fields& settings, Index size,
               const RopeStyle& style, Architecture& model) {
  const double base = style.disregards_base ? style.default_base
                                            : settings.positive("rope_theta", style.default_base);
  const std::string type = scaling_of(settings);
  const auto context = static_cast<double>(model.context);
  constexpr const char* kOriginal = "original_max_position_embeddings";
  const double original_context = config.positive(kOriginal, settings.positive(kOriginal, context));

  constexpr const char* kPartial = "partial_rotary_factor";
  const double share =
      settings.number(kPartial, config.number(kPartial, style.default_share.value_or(1)));
  const bool honours_share = style.default_share && share > 0 && share <= 1;
  const Index rotated =
      honours_share ? static_cast<Index>(static_cast<double>(size) * share) : size;
  Rope rope{.frequencies = rope_frequencies(rotated / 2, base),
            .interleaved = style.interleaved,
            .origin = {base, type}};
  if (type == "proportional") return proportional_rope(settings, size, base, share);
  if (type == "longrope" || (style.is_always_long && (type == "su" || type == "yarn"))) {
    scale_long(settings, base, original_context, context, rope);
  } else if (type == "linear") {
    rope.origin.factor = settings.positive("factor");
    for (float& frequency : rope.frequencies) frequency /= single(rope.origin.factor);
  } else if (type == "llama3") {
    scale_llama3(settings, original_context, rope);
  } else if (type == "yarn") {
    scale_yarn(settings, base, original_context, context, rope);
  } else if (type != "default") {
    mark_unsupported(config, key, "asks for '" + type + "' scaling", model);
  }
  if (share != 1 && !honours_share)
    mark_unsupported(config, kPartial, "rotates only part of a head", model);
  if (rotated % 2 != 0 || rotated == 0) mark_unsupported(config, "head_dim", "is odd", model);
  return rope;
}

}  // namespace shardpress
