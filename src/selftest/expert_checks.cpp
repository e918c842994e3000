#include <algorithm>
#include <cmath>

#include "device/kernels/kernel.h"
#include "selftest/checks.h"
#include "selftest/definitions.h"
#include "selftest/plain_numbers.h"

namespace shardpress::selftest {
namespace {

constexpr Index kExperts = 12;
constexpr Index kRoutedFeatures = 37;
// An expert gets more of these than a GPU's team takes in one turn.
constexpr Index kRoutedTokens = 2203;

/// What a router has beside its logits. A table without columns stands for none.
struct RouterTables {
  Table bias{1, 0};
  Table expert_scales{1, 0};
  /// [tokens, top_k]
  Table given{1, 0};
};

std::vector<Choice> plain_choice(const Table& logits, const RouterTables& tables, Index token,
                                 const RouterRule& rule) {
  double mass = 0;
  for (Index i = 0; i < kExperts; ++i) mass += std::exp(logits(i, token));
  std::vector<double> scores;
  std::vector<double> biased_scores;
  for (Index i = 0; i < kExperts; ++i) {
    const double logit = logits(i, token);
    scores.push_back(std::exp(logit) / mass);
    if (rule.scoring == Scoring::kSigmoid) scores.back() = plain_sigmoid(logit);
    if (rule.scoring == Scoring::kRootOfSoftplus) scores.back() = std::sqrt(plain_softplus(logit));
    biased_scores.push_back((rule.chooses_by_logit ? logit : scores.back()) +
                            (tables.bias.columns > 0 ? tables.bias(0, i) : 0));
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
  std::vector<Index> top_k = top_k_of(biased_scores, rule.top_k);
  for (Index i = 0; i < tables.given.columns; ++i)
    top_k[i] = tables.given.index(token * rule.top_k + i);
  double sum = 0;
  for (const Index expert : top_k) sum += scores[expert];
  const double factor = rule.scale / (rule.normalizes ? std::max<double>(sum, rule.least_sum) : 1);
  std::vector<Choice> choices;
  choices.reserve(top_k.size());
  for (const Index expert : top_k) {
    const double own = tables.expert_scales.columns > 0 ? tables.expert_scales(0, expert) : 1;
    choices.push_back(
        {static_cast<std::int32_t>(expert), static_cast<float>(scores[expert] * factor * own)});
  }
  return choices;
}

void check_rule(Trial& trial, const std::string& name, const RouterRule& rule,
                const RouterTables& tables = {}, Index least_logit = -3) {
  // Whole logits tie often, and differ clearly where they do not.
  const DeviceTable logits =
      trial.matrix(trial.integers(kExperts, kRoutedTokens, least_logit, least_logit + 6));
  const DeviceTable bias = trial.array(tables.bias);
  const DeviceTable scales = trial.array(tables.expert_scales);
  const DeviceTable given = trial.array(tables.given, Element::kUint32);
  const DeviceTable biased_scores =
      trial.matrix({kExperts + rule.groups, kRoutedTokens, kUnwritten});
  const Buffer<Choice> choices(trial.device, kRoutedTokens * rule.top_k);
  trial.device.launch(ChooseExperts{
      logits.matrix(), biased_scores.matrix(), bias.columns > 0 ? bias.as<float>() : nullptr, rule,
      choices.data(), scales.columns > 0 ? scales.as<float>() : nullptr,
      given.columns > 0 ? given.as<std::int32_t>() : nullptr});
  std::vector<Choice> expected;
  for (Index token = 0; token < kRoutedTokens; ++token) {
    std::ranges::copy(plain_choice(logits, tables, token, rule), std::back_inserter(expected));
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
      {.top_k = 4, .scoring = Scoring::kSigmoid, .groups = 4, .kept_groups = 2, .scale = 2.5F},
      {.bias = trial.random(1, kExperts, -0.2, 0.2)});
  check_rule(trial, "root of softplus", {.top_k = 3, .scoring = Scoring::kRootOfSoftplus},
             {.bias = trial.random(1, kExperts, -0.2, 0.2)});
  check_rule(
      trial, "logits whose sigmoids are all 1",
      {.top_k = 2, .scoring = Scoring::kSigmoid, .normalizes = false, .chooses_by_logit = true}, {},
      30);
  check_rule(trial, "scores below the least sum",
             {.top_k = 2, .scoring = Scoring::kSigmoid, .least_sum = 6e-5F}, {}, -16);
  check_rule(trial, "scaled experts", {.top_k = 3}, {.expert_scales = trial.random(1, kExperts)});
  check_rule(trial, "a hash table", {.top_k = 2, .scoring = Scoring::kRootOfSoftplus},
             {.given = trial.integers(kRoutedTokens, 2, 0, kExperts - 1)});
}

/// Each expert's tokens, as [experts, tokens]: the weight of each that it takes, and else NaN.
Table plain_routes(const std::vector<Choice>& choices, Index top_k, const Table& borrows,
                   Index lent) {
  Table routes(kExperts, kRoutedTokens, [&](Index expert, Index token) {
    const bool is_lent = (token + 1) * lent / kRoutedTokens > token * lent / kRoutedTokens;
    return is_lent && borrows(0, expert) != 0 ? 0.0 : NAN;
  });
  for (Index i = 0; i < std::ssize(choices); ++i) {
    double& weight = routes(choices[i].expert, i / top_k);
    weight = single((std::isnan(weight) ? 0 : weight) + choices[i].weight);
  }
  return routes;
}

/// Random choices, with an expert twice for some tokens, and the lists that follow from them.
struct PlainRouting {
  static constexpr Index kTopK = 3;
  static constexpr Index kLent = 17;

  explicit PlainRouting(Trial& trial) : borrows(trial.integers(1, kExperts, 0, 1)) {
    // The last expert is never chosen.
    const Table experts = trial.integers(1, kRoutedTokens * kTopK, 0, kExperts - 2);
    const Table weights = trial.random(1, experts.columns, 0.1, 1);
    for (Index i = 0; i < experts.columns; ++i)
      choices.push_back(
          {static_cast<std::int32_t>(experts.index(i)), static_cast<float>(weights(0, i))});
    const Table routes = plain_routes(choices, kTopK, borrows, kLent);
    for (Index expert = 0; expert < kExperts; ++expert) {
      const Index first = std::ssize(tokens);
      for (std::int32_t token = 0; token < kRoutedTokens; ++token) {
        if (!std::isnan(routes(expert, token)))
          tokens.push_back({token, static_cast<float>(routes(expert, token))});
      }
      parcels.push_back({first, std::ssize(tokens) - first, first, 0});
    }
    // All parcels lie side by side in one matrix.
    for (Parcels::Parcel& parcel : parcels) parcel.stride = padded_stride(std::ssize(tokens));
  }

  Table borrows;
  std::vector<Choice> choices;
  std::vector<RoutedToken> tokens;
  std::vector<Parcels::Parcel> parcels;
};

void check_list_tokens(Trial& trial) {
  const PlainRouting plain(trial);
  const Buffer choices(trial.device, plain.choices);
  const DeviceTable borrows = trial.array(plain.borrows, Element::kUint32);
  const DeviceTable counts = trial.array({1, kExperts, kUnwritten}, Element::kInt64);
  ListTokens kernel{choices.data(),
                    kRoutedTokens,
                    PlainRouting::kTopK,
                    kExperts,
                    borrows.as<std::int32_t>(),
                    PlainRouting::kLent,
                    kRoutedTokens,
                    0,
                    counts.as<Index>(),
                    nullptr};
  trial.device.launch(kernel);
  const auto of_parcels = [&](Index Parcels::Parcel::* field) {
    return Table(1, kExperts, [&](Index /*row*/, Index i) { return plain.parcels[i].*field; });
  };
  trial.compare("counts", of_parcels(&Parcels::Parcel::count), counts);

  const DeviceTable starts = trial.array(of_parcels(&Parcels::Parcel::first), Element::kInt64);
  const Buffer list(trial.device, std::vector<RoutedToken>(plain.tokens.size()));
  kernel.places = starts.as<Index>();
  kernel.list = list.data();
  trial.device.launch(kernel);
  trial.compare("tokens and weights",
                table_of(plain.tokens, &RoutedToken::column, &RoutedToken::weight),
                table_of(list.download(), &RoutedToken::column, &RoutedToken::weight));
}

void check_gather_columns(Trial& trial) {
  const PlainRouting plain(trial);
  const Buffer parcels(trial.device, plain.parcels);
  const Buffer list(trial.device, plain.tokens);
  for (const Precision precision : kPrecisions) {
    const DeviceTable x =
        trial.matrix(trial.random(kRoutedFeatures, kRoutedTokens).rounded(precision), precision);
    for (const bool is_weighted : {false, true}) {
      const DeviceTable output =
          trial.matrix({kRoutedFeatures, list.size(), kUnwritten}, precision);
      trial.device.launch(GatherColumns{
          x.operand(), {parcels.data(), kExperts, list.data(), output.operand(), is_weighted}});
      const Table expected(kRoutedFeatures, list.size(), [&](Index row, Index i) {
        const auto [column, weight] = plain.tokens[i];
        return single(x(row, column) * (is_weighted ? (weight == 0 ? 0.5 : weight) : 1));
      });
      trial.compare(name_of(precision) + (is_weighted ? ", weighted" : ""),
                    expected.rounded(precision), output);
    }
  }
}

void check_add_columns(Trial& trial, Precision precision, bool was_weighted) {
  const PlainRouting plain(trial);
  const Buffer parcels(trial.device, plain.parcels);
  const Buffer list(trial.device, plain.tokens);
  const DeviceTable x =
      trial.matrix(trial.random(kRoutedFeatures, list.size()).rounded(precision), precision);
  Table expected = trial.random(kRoutedFeatures, kRoutedTokens);
  const DeviceTable sums = trial.matrix(expected);
  trial.device.launch(AddColumns{{parcels.data(), kExperts, list.data(), x.operand(), was_weighted},
                                 sums.matrix()});
  for (Index row = 0; row < kRoutedFeatures; ++row) {
    for (Index i = 0; i < list.size(); ++i) {
      const auto [column, weight] = plain.tokens[i];
      double& sum = expected(row, column);
      sum = single(sum + single((was_weighted && weight != 0 ? 1 : weight) * x(row, i)));
    }
  }
  trial.compare(name_of(precision), expected, sums);
}

void check_adding(Trial& trial) {
  for (const Precision precision : kPrecisions) {
    for (const bool was_weighted : {false, true}) check_add_columns(trial, precision, was_weighted);
  }
}

}  // namespace

Checks expert_checks() {
  return {{"kernel/ChooseExperts", check_choose_experts},
          {"kernel/ListTokens", check_list_tokens},
          {"kernel/GatherColumns", check_gather_columns},
          {"kernel/AddColumns", check_adding}};
}

}  // namespace shardpress::selftest
