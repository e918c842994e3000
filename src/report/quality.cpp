#include "report/quality.h"

#include <fmt/format.h>

#include <cmath>
#include <nlohmann/json.hpp>

#include "base/strings.h"

namespace shardpress {

Json scores_as_json(const Scores& scores) {
  Json result{{"perplexity", scores.perplexity},
              {"perplexity_error", scores.perplexity_error},
              {"tokens", scores.tokens},
              {"samples", scores.samples}};
  if (const auto& comparison = scores.comparison) {
    result.update({{"reference_perplexity", comparison->reference_perplexity},
                   {"kl", comparison->kl},
                   {"kl_error", comparison->kl_error},
                   {"kl_p99", comparison->kl_p99},
                   {"top1_agreement", comparison->top1_agreement}});
  }
  return result;
}

std::string format_perplexity(double perplexity) {
  if (!std::isfinite(perplexity)) return "above 1e308";
  return perplexity < 1e9 ? fmt::format("{:.4f}", perplexity) : fmt::format("{:.4e}", perplexity);
}

std::vector<Figure> quality_figures(const Json& quality) {
  const auto number = [&](const char* key) { return quality.at(key).get<double>(); };
  const auto perplexity = [&](const char* key) {
    return format_perplexity(quality.at(key).is_null() ? HUGE_VAL : number(key));
  };
  return {
      {"KL from the source", fmt::format("{:.5f} +/- {:.5f}", number("kl"), number("kl_error"))},
      {"top-1 agreement", fmt::format("{:.2f}%", 100 * number("top1_agreement"))},
      {"perplexity", perplexity("perplexity")},
      {"the source's perplexity", perplexity("reference_perplexity")}};
}

std::string describe_scored(const Json& quality) {
  return fmt::format(
      "on {} of {}", counted(quality.at("tokens"), "token"),
      quality.at("held_out") == true ? "held-out calibration samples" : "evaluation data");
}

std::string summarize_quality(const Json& quality) {
  std::string text = "quality, " + describe_scored(quality) + ":";
  for (const auto& [name, value] : quality_figures(quality))
    text += fmt::format("\n  {:<25}{}", name, value);
  return text;
}

}  // namespace shardpress
