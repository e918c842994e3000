#include "plan/size_choice.h"

#include <fmt/format.h>

#include <algorithm>
#include <cmath>
#include <limits>
#include <nlohmann/json.hpp>

#include "base/strings.h"
#include "methods/size/mix_search.h"
#include "plan/source.h"

namespace shardpress {

namespace {

constexpr const char* kSurveyAgain =
    R"(leave out 'calibration.statistics', and keep a new survey with --set 'keep=["statistics"]')";

/// The sets as groups of a knapsack. Sets that cannot be chosen apart are one group.
class SizeGroups {
 public:
  SizeGroups(const SizeOptions& options, const SetCosts& costs, double dense_head_cost)
      : options_(options), costs_(costs), dense_head_cost_(dense_head_cost) {
    const std::vector<SurveyedSet>& sets = options.survey().sets;
    std::vector<std::size_t> mixtures;
    std::vector<std::size_t> ends;
    for (std::size_t set = 0; set < sets.size(); ++set) {
      if (sets[set].role != Role::kBody) {
        ends.push_back(set);
      } else if (sets[set].is_mixture() && options.joins_mixtures()) {
        mixtures.push_back(set);
      } else {
        add_alike({set});
      }
    }
    if (!mixtures.empty()) add_alike(mixtures);
    if (!ends.empty()) add_ends(ends);
  }

  [[nodiscard]] const MixGroups& items() const { return items_; }

  [[nodiscard]] MixItem total(const std::vector<std::size_t>& chosen) const {
    MixItem sum{options_.fixed_bytes()};
    for (std::size_t group = 0; group < chosen.size(); ++group) {
      sum.bytes += items_[group][chosen[group]].bytes;
      sum.cost += items_[group][chosen[group]].cost;
    }
    return sum;
  }

  [[nodiscard]] std::vector<SizeOption> mix(const std::vector<std::size_t>& chosen) const {
    std::vector<SizeOption> options(costs_.size());
    for (std::size_t group = 0; group < chosen.size(); ++group) {
      for (const auto& [set, option] : meanings_[group][chosen[group]]) options[set] = option;
    }
    return options;
  }

 private:
  using Meaning = std::map<std::size_t, SizeOption>;

  void add(std::vector<Meaning> meanings) {
    std::vector<MixItem>& items = items_.emplace_back();
    for (const Meaning& meaning : meanings) {
      MixItem& item = items.emplace_back();
      for (const auto& [set, option] : meaning) {
        const SurveyedSet& own = options_.survey().sets[set];
        item.bytes += options_.bytes_of(own, option);
        if (option) item.cost += costs_[set][*option];
        if (!option && own.role == Role::kHead) item.cost += dense_head_cost_;
      }
    }
    meanings_.push_back(std::move(meanings));
  }

  void add_alike(const std::vector<std::size_t>& sets) {
    std::vector<Meaning> meanings;
    for (const SizeOption option : options_.allowed(sets.front())) {
      Meaning& meaning = meanings.emplace_back();
      for (const std::size_t set : sets) meaning[set] = option;
    }
    add(std::move(meanings));
  }

  // Every pair of options. The last leaves all dense, and a tied model then keeps its one table.
  void add_ends(const std::vector<std::size_t>& sets) {
    std::vector<Meaning> meanings(1);
    for (const std::size_t set : sets) {
      for (const Meaning& meaning : std::exchange(meanings, {})) {
        for (const SizeOption option : options_.allowed(set))
          meanings.emplace_back(meaning)[set] = option;
      }
    }
    add(std::move(meanings));
    items_.back().back().bytes -= options_.tying_bytes();
  }

  const SizeOptions& options_;
  const SetCosts& costs_;
  double dense_head_cost_;
  MixGroups items_;
  std::vector<std::vector<Meaning>> meanings_;
};

std::string as_target(const Job& job, const SizeOptions& options, Index bytes) {
  if (job.target_size.value().counts_files()) return std::to_string(bytes);
  return fmt::format("{:.3f}",
                     std::ceil(8000 * real(bytes + 1) / real(options.counted_weights())) / 1000);
}

std::string in_words(const Job& job, const SizeOptions& options, Index bytes) {
  return job.target_size.value().counts_files()
             ? format_bytes(bytes)
             : as_target(job, options, bytes) + " bits per weight";
}

// A few dozen points of the frontier, at even ratios of KL.
Json describe_curve(const SizeOptions& options, const MixGroups& items) {
  constexpr double kRatio = 1.15;
  const std::vector<MixItem> frontier = mix_frontier(items);
  Json points = Json::array();
  double last = std::numeric_limits<double>::infinity();
  for (const MixItem point : frontier) {
    if (point.cost * kRatio > last || point.cost < 1e-4 * frontier.front().cost) continue;
    last = point.cost;
    points.push_back({{"bytes", options.fixed_bytes() + point.bytes}, {"kl", point.cost}});
  }
  return points;
}

Json describe_sets(const SizeOptions& options, const SetCosts& costs,
                   const std::vector<SizeOption>& mix) {
  Json sets = Json::array();
  for (std::size_t i = 0; i < mix.size(); ++i) {
    const SurveyedSet& set = options.survey().sets[i];
    const SizeOption option = mix[i];
    sets.push_back({{"name", set.name},
                    {"choice", options.name_of(option)},
                    {"bits", 8 * real(options.bytes_of(set, option)) / real(set.weights())},
                    {"kl", option ? costs[i][*option] : 0}});
  }
  return sets;
}

std::optional<std::string> explain_gap(const SizeOptions& options, Index bytes) {
  constexpr double kNearEnough = 0.98;
  const double share = real(bytes) / real(options.target_bytes());
  if (share >= kNearEnough) return std::nullopt;
  return fmt::format("the best mix that fits takes {:.1f}% of the target{}", 100 * share,
                     options.joins_mixtures()
                         ? ", with all experts in one scheme; --engine vllm lets blocks differ"
                         : "");
}

SetCosts guess_costs(const SizeOptions& options) {
  SetCosts costs;
  for (const SurveyedSet& set : options.survey().sets) {
    std::vector<double>& own = costs.emplace_back();
    for (const Quantization& option : options.survey().options) {
      const WeightFormat& format = option.scheme.weights;
      own.push_back(real(set.weights()) * std::exp2(-2.0 * format.grid.bits) *
                    std::log2(real(format.group_size)));
    }
  }
  return costs;
}

// The search cannot know the headers' bytes, so its mix is laid out, and any excess taken off.
SizeChoice search_size(const Job& asked, const SizeOptions& options, const SetCosts& costs,
                       double dense_head_cost) {
  const SizeGroups groups(options, costs, dense_head_cost);
  const Index target = options.target_bytes();
  const Index least = groups.total(best_mix(groups.items(), 0)).bytes;
  for (Index allowed = target;;) {
    const std::vector<std::size_t> chosen =
        best_mix(groups.items(), allowed - options.fixed_bytes());
    const MixItem total = groups.total(chosen);
    const std::vector<SizeOption> mix = groups.mix(chosen);
    if (std::ranges::none_of(mix, &SizeOption::has_value)) {
      throw InputError(
          asked.name,
          total.bytes <= target ? "'target_size' is met with no layer quantized, at about " +
                                      in_words(asked, options, total.bytes)
                                : "'target_size' finds no scheme that the job's engine loads",
          total.bytes <= target ? "choose a smaller size" : "choose another with --engine");
    }
    Job job = options.job_with(mix);
    const Index bytes = asked.target_size.value().counts_files() ? measure_files(job) : total.bytes;
    if (bytes <= target) {
      const Json report{{"target_bytes", target},
                        {"bytes", bytes},
                        {"estimated_kl", total.cost},
                        {"curve", describe_curve(options, groups.items())},
                        {"sets", describe_sets(options, costs, mix)}};
      return {std::move(job), report.dump(), explain_gap(options, bytes)};
    }
    if (total.bytes == least) {
      const bool has_overrides = !asked.override_matches.empty();
      throw InputError(
          asked.name,
          fmt::format("'target_size' of {} cannot be met: the smallest mix that the engines "
                      "load{} has {}",
                      asked.target_size.value().counts_files()
                          ? format_bytes(target)
                          : fmt::format("{:g} bits", asked.target_size.value().bits),
                      has_overrides ? ", beside what 'overrides' holds fixed," : "",
                      in_words(asked, options, bytes)),
          fmt::format("use --set target_size={} or more", as_target(asked, options, bytes)));
    }
    allowed = total.bytes - (bytes - target);
  }
}

}  // namespace

SizeChoice choose_size(const Job& asked, const SizeOptions& options, const SetCosts& costs) {
  return search_size(asked, options, costs, 0);
}

// The head takes more memory than any block, so the guess quantizes it if the survey might.
Job guess_size(const Job& asked, const SizeOptions& options) {
  const SetCosts costs = guess_costs(options);
  static_cast<void>(choose_size(asked, options, costs));
  return search_size(asked, options, costs, 100 * real(options.counted_weights())).job;
}

Json write_costs(const SizeOptions& options, const SetCosts& costs) {
  Json saved = Json::object();
  for (std::size_t set = 0; set < costs.size(); ++set) {
    for (const SizeOption option : options.allowed(set)) {
      if (option)
        saved[options.survey().sets[set].name][options.name_of(option)] = costs[set][*option];
    }
  }
  return saved;
}

SetCosts read_costs(const SizeOptions& options, const Json& saved, const Path& where) {
  const SizeSurvey& survey = options.survey();
  const Fields fields(saved, where, "the survey's ");
  SetCosts costs(survey.sets.size(), std::vector<double>(survey.options.size()));
  for (std::size_t set = 0; set < costs.size(); ++set) {
    const Fields own = fields.object(survey.sets[set].name);
    for (const SizeOption option : options.allowed(set)) {
      if (!option) continue;
      const double cost = costs[set][*option] = own.number(options.name_of(option), -1);
      if (cost >= 0 && std::isfinite(cost)) continue;
      throw InputError(where,
                       fmt::format("its survey lacks {} as {}, which this job may choose",
                                   survey.sets[set].name, options.name_of(option)),
                       kSurveyAgain);
    }
  }
  return costs;
}

Json read_kept_survey(const Path& file) {
  const std::optional<std::string> text = Hdf5Reader(file).text_attribute(kSurveyAttribute);
  Json survey = parse_json(text.value_or("null"), file, kSurveyAgain);
  if (survey.contains("model") && survey.contains("costs") && survey["costs"].is_object())
    return survey;
  throw InputError(file, "holds no survey for 'target_size'", kSurveyAgain);
}

}  // namespace shardpress
