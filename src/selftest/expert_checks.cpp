#include <algorithm>
#include <cmath>
#include <numeric>
#include "device/kernels/kernel.h"
#include "selftest/checks.h"
#include "selftest/plain_numbers.h"

namespace shardpress::selftest {
namespace {

constexpr Index kExperts = 12;
constexpr Index kRoutedFeatures = 37;
constexpr Index kRoutedTokens = 131;

// The top-k indices of `values`, with ties going to the lower index.
std::vector<Index> top_k_of(const std::vector<double>& values, Index count) {
  std::vector<Index> order(values.size());
  std::iota(order.begin(), order.end(), 0);
  std::ranges::stable_sort(order, std::greater{}, [&](Index i) { return values[i]; });
  order.resize(count);
  return order;
}

std::vector<Choice> plain_choice(const Table& logits, const Table& bias, Index token,
                                 const RouterRule& rule) {
  double mass = 0;
  for (Index i = 0; i < kExperts; ++i) mass += std::exp(logits(i, token));
  std::vector<double> scores;
  std::vector<double> biased_scores;
  for (Index i = 0; i < kExperts; ++i) {
    scores.push_back(rule.scoring == Scoring::kSigmoid ? 1 / (1 + std::exp(-logits(i, token)))
                                                       : std::exp(logits(i, token)) / mass);
    biased_scores.push_back(scores.back() + bias(0, i));
  }
  const Index size = kExperts / rule.groups;
  std::vector<double> group_scores;
  for (Index first = 0; first < kExperts; first += size) {
    const std::vector group(biased_scores.begin() + first, biased_scores.begin() + first + size);
    const std::vector<Index> two = top_k_of(group, 2);
    group_scores.push_back(group[two[0]] + group[two[1]]);
  }
  const std::vector<Index> kept = top_k_of(group_scores, rule.kept_groups);
  for (Index i = 0; i < kExperts; ++i) {
    if (std::ranges::count(kept, i / size) == 0) biased_scores[i] = -HUGE_VAL;
  }
  const std::vector<Index> top_k = top_k_of(biased_scores, rule.top_k);
  double sum = 0;
  for (const Index expert : top_k) sum += scores[expert];
  std::vector<Choice> choices;
  choices.reserve(top_k.size());
  for (const Index expert : top_k) {
    choices.push_back(
        {static_cast<std::int32_t>(expert),
         static_cast<float>(scores[expert] * rule.scale / (rule.normalizes ? sum : 1))});
  }
  return choices;
}

void check_rule(Trial& trial, const std::string& name, const RouterRule& rule) {
  // Whole logits tie often, and differ clearly where they do not.
  const DeviceTable logits = trial.matrix(trial.integers(kExperts, kRoutedTokens, -3, 3));
  const DeviceTable offsets =
      trial.array(rule.scoring == Scoring::kSigmoid ? trial.random(1, kExperts, -0.2, 0.2)
                                                    : Table(1, kExperts));
  const DeviceTable biased_scores =
      trial.matrix({kExperts + rule.groups, kRoutedTokens, kUnwritten});
  const Buffer<Choice> choices(trial.device, kRoutedTokens * rule.top_k);
  trial.device.launch(ChooseExperts{
      logits.matrix(), biased_scores.matrix(),
      rule.scoring == Scoring::kSigmoid ? offsets.as<float>() : nullptr, rule, choices.data()});
  std::vector<Choice> expected;
  for (Index token = 0; token < kRoutedTokens; ++token) {
    std::ranges::copy(plain_choice(logits, offsets, token, rule), std::back_inserter(expected));
  }
  trial.compare("experts and weights by " + name,
                table_of(expected, &Choice::expert, &Choice::weight),
                table_of(choices.download(), &Choice::expert, &Choice::weight), {0, 1e-5});
  static_cast<void>(trial.download("biased scores", biased_scores));
}

void check_choose_experts(Trial& trial) {
  check_rule(trial, "softmax", {.top_k = 3});
  check_rule(trial, "softmax, as they are", {.top_k = 2, .normalizes = false});
  check_rule(
      trial, "groups",
      {.top_k = 4, .scoring = Scoring::kSigmoid, .groups = 4, .kept_groups = 2, .scale = 2.5F});
}

void check_gather_columns(Trial& trial) {
  const DeviceTable picks =
      trial.array(trial.integers(1, 75, 0, kRoutedTokens - 1), Element::kUint32);
  for (const Precision precision : kPrecisions) {
    const DeviceTable x =
        trial.matrix(trial.random(kRoutedFeatures, kRoutedTokens).rounded(precision), precision);
    const DeviceTable output =
        trial.matrix({kRoutedFeatures, picks.columns, kUnwritten}, precision);
    trial.device.launch(GatherColumns{x.operand(), picks.as<std::int32_t>(), output.operand()});
    trial.compare(name_of(precision),
                  {kRoutedFeatures, picks.columns,
                   [&](Index row, Index i) { return x(row, picks.index(i)); }},
                  output);
  }
}

void check_add_columns(Trial& trial) {
  constexpr Index kAdded = 75;
  const DeviceTable places = trial.array(trial.permutation(kRoutedTokens), Element::kUint32);
  const DeviceTable factors = trial.array(trial.random(1, kAdded));
  for (const Precision precision : kPrecisions) {
    const DeviceTable x =
        trial.matrix(trial.random(kRoutedFeatures, kAdded).rounded(precision), precision);
    Table expected = trial.random(kRoutedFeatures, kRoutedTokens);
    const DeviceTable sums = trial.matrix(expected);
    trial.device.launch(
        AddColumns{x.operand(), places.as<std::int32_t>(), factors.as<float>(), sums.matrix()});
    for (Index row = 0; row < kRoutedFeatures; ++row) {
      for (Index i = 0; i < kAdded; ++i) {
        double& sum = expected(row, places.index(i));
        sum = single(sum + single(factors(0, i) * x(row, i)));
      }
    }
    trial.compare(name_of(precision), expected, sums);
  }
}

}  // namespace

Checks expert_checks() {
  return {{"kernel/ChooseExperts", check_choose_experts},
          {"kernel/GatherColumns", check_gather_columns},
          {"kernel/AddColumns", check_add_columns}};
}

}  // namespace shardpress::selftest
