#pragma once

// Kernels of a mixture of experts. Matrices are [features, tokens].

#include "device/kernels/activations.h"

namespace shardpress {

struct Choice {
  std::int32_t expert;
  float weight;
};

/// The router's top-k: each token's experts, best first. Ties go to the lower index, and even
/// logits that are not finite give distinct experts.
struct ChooseExperts {
  static constexpr float kTaken = -INFINITY;

  /// [experts, tokens]: the router's logits, which are overwritten with its scores.
  Matrix scores;
  /// Scratch space of [experts + groups, tokens].
  Matrix biased_scores;
  /// Added to the scores for the top-k, but not to the routing weights. May be null.
  const float* bias;
  RouterRule rule;
  /// [tokens, top_k]
  Choice* choices;
  /// Multiplies each expert's final weight. May be null.
  const float* expert_scales = nullptr;
  /// [tokens, top_k]: the experts that a hash router has looked up, in place of the best.
  const std::int32_t* given = nullptr;

  [[nodiscard]] Extent extent() const { return {1, scores.columns}; }

  SHARDPRESS_HOST_DEVICE void operator()(Index /*row*/, Index first, int lanes) const {
    score(first, lanes);
    for (Index token = first; token < first + lanes; ++token) {
      if (rule.kept_groups < rule.groups) rule_out_groups(token);
      Choice* own = choices + token * rule.top_k;
      float sum = 0;
      for (int i = 0; i < rule.top_k; ++i) {
        const Index expert =
            given != nullptr ? given[token * rule.top_k + i] : take_best(token, 0, scores.rows);
        own[i] = {static_cast<std::int32_t>(expert), *scores.at(expert, token)};
        sum += own[i].weight;
      }
      const float divisor = rule.normalizes ? larger(rule.least_sum, sum) : 1;
      for (int i = 0; i < rule.top_k; ++i) {
        own[i].weight = own[i].weight / divisor * rule.scale;
        if (expert_scales != nullptr) own[i].weight *= expert_scales[own[i].expert];
      }
    }
  }

  SHARDPRESS_HOST_DEVICE void score(Index token, int lanes) const {
    if (rule.scoring == Scoring::kSoftmax) take_softmax(token, lanes);
    for (Index expert = 0; expert < scores.rows; ++expert) {
      float* x = scores.at(expert, token);
      const Strip logits = load(x, lanes);
      if (rule.scoring == Scoring::kSigmoid) {
        SHARDPRESS_EACH_LANE(l, lanes) { x[l] = sigmoid(x[l]); }
      } else if (rule.scoring == Scoring::kRootOfSoftplus) {
        SHARDPRESS_EACH_LANE(l, lanes) { x[l] = std::sqrt(softplus(x[l])); }
      }
      float* biased = biased_scores.at(expert, token);
      const float offset = bias != nullptr ? bias[expert] : 0;
      SHARDPRESS_EACH_LANE(l, lanes) {
        biased[l] = (rule.chooses_by_logit ? logits[l] : x[l]) + offset;
      }
    }
  }

  SHARDPRESS_HOST_DEVICE void take_softmax(Index token, int lanes) const {
    Strip largest = load(scores.at(0, token), lanes);
    Strip mass{};
    for (Index expert = 1; expert < scores.rows; ++expert) {
      const float* x = scores.at(expert, token);
      SHARDPRESS_EACH_LANE(l, lanes) { largest[l] = larger(x[l], largest[l]); }
    }
    for (Index expert = 0; expert < scores.rows; ++expert) {
      float* x = scores.at(expert, token);
      SHARDPRESS_EACH_LANE(l, lanes) {
        x[l] = exponential(x[l] - largest[l]);
        mass[l] += x[l];
      }
    }
    for (Index expert = 0; expert < scores.rows; ++expert) {
      float* x = scores.at(expert, token);
      SHARDPRESS_EACH_LANE(l, lanes) { x[l] /= mass[l]; }
    }
  }

  /// Returns the best row in [begin, end) that is not yet taken, and marks it. One must be left.
  [[nodiscard]] SHARDPRESS_HOST_DEVICE Index take_best(Index token, Index begin, Index end) const {
    Index best = begin;
    float most = *biased_scores.at(begin, token);
    for (Index row = begin + 1; row < end; ++row) {
      const float biased = *biased_scores.at(row, token);
      if (most == kTaken || biased > most) {
        best = row;
        most = biased;
      }
    }
    *biased_scores.at(best, token) = kTaken;
    return best;
  }

  SHARDPRESS_HOST_DEVICE void rule_out_groups(Index token) const {
    const Index experts = scores.rows;
    const Index size = experts / rule.groups;
    for (Index group = 0; group < rule.groups; ++group) {
      float top = -3e37F;
      float second = top;
      for (Index expert = group * size; expert < (group + 1) * size; ++expert) {
        const float biased = *biased_scores.at(expert, token);
        if (biased > second) second = biased > top ? top : biased;
        if (biased > top) top = biased;
      }
      *biased_scores.at(experts + group, token) = top + second;
    }
    for (int i = 0; i < rule.kept_groups; ++i) {
      static_cast<void>(take_best(token, experts, experts + rule.groups));
    }
    for (Index expert = 0; expert < experts; ++expert) {
      if (*biased_scores.at(experts + expert / size, token) != kTaken)
        *biased_scores.at(expert, token) = kTaken;
    }
  }
};

/// A token on its way to an expert.
struct RoutedToken {
  /// Its place in its batch.
  std::int32_t column;
  /// The router's weight; 0 for a borrowed token.
  float weight;
};

/// Lists, in order, each expert's tokens of one batch, or only counts them.
struct ListTokens {
  static constexpr Teamwork kTeamwork = Teamwork::kAlongRow;

  /// [tokens, top_k]
  const Choice* choices;
  std::int32_t tokens;
  std::int32_t top_k;
  Index experts;
  /// Unless null, the experts with a 1 here also take the tokens that are lent: `lent` of `total`,
  /// spread evenly, of which this batch has those from `first` on.
  const std::int32_t* borrows;
  Index lent;
  Index total;
  Index first;
  /// If `list` is null, each expert gets its count here. Else this is where its entries start.
  Index* places;
  RoutedToken* list;

  [[nodiscard]] Extent extent() const { return {experts, 1}; }

  template <class Team>
  SHARDPRESS_HOST_DEVICE void operator()(Index expert, Team team) const {
    const bool is_borrower = borrows != nullptr && borrows[expert] != 0;
    Index place = list != nullptr ? places[expert] : 0;
    for (std::int32_t start = 0; start < tokens; start += Team::kSize) {
      RoutedToken own{start + team.member(), 0};
      std::int32_t is_taken = 0;
      // A hash table may give a token the same expert twice.
      for (int i = 0; i < top_k && own.column < tokens; ++i) {
        const Choice choice = choices[Index{own.column} * top_k + i];
        if (choice.expert != expert) continue;
        own.weight += choice.weight;
        is_taken = 1;
      }
      const Index token = first + own.column;
      if (is_borrower && own.column < tokens && (token + 1) * lent / total > token * lent / total)
        is_taken = 1;
      const std::int32_t before = team.sum_before(is_taken);
      if (is_taken != 0 && list != nullptr) list[place + before] = own;
      place += team.sum(is_taken);
    }
    if (list == nullptr && team.member() == 0) places[expert] = place;
  }
};

/// One batch's tokens for some experts, and where they lie while they travel.
struct Parcels {
  struct Parcel {
    /// Its entries of `list`.
    Index first;
    Index count;
    /// Its matrix in `staging`, in values.
    Index offset;
    Index stride;
  };

  const Parcel* parcels;
  Index experts;
  const RoutedToken* list;
  /// One row, of all the matrices.
  Operand staging;
  /// Whether the router's weights apply to the experts' input, and not to their output.
  bool weighs_input;
};

/// Calls `write(i, read(i))` for a member's share of a parcel. A GPU thread reads several ahead,
/// since the compiler cannot move a load before a store.
template <class Team, class Read, class Write>
SHARDPRESS_HOST_DEVICE void for_each_token(Index count, Team team, const Read& read,
                                           const Write& write) {
  constexpr Index kAtOnce = Team::kSize > 1 ? 4 : 1;
  for (Index first = team.member(); first < count; first += kAtOnce * Team::kSize) {
    decltype(read(first)) values[kAtOnce];
    SHARDPRESS_UNROLL for (Index i = 0; i < kAtOnce; ++i) {
      const Index token = first + i * Team::kSize;
      values[i] = read(token < count ? token : first);
    }
    SHARDPRESS_UNROLL for (Index i = 0; i < kAtOnce; ++i) {
      if (first + i * Team::kSize < count) write(first + i * Team::kSize, values[i]);
    }
  }
}

/// Copies the tokens of each parcel from a batch, which has the same precision.
struct GatherColumns {
  static constexpr Teamwork kTeamwork = Teamwork::kAlongLongRow;
  /// A borrowed token goes out as the router would send one that it had no view of.
  static constexpr float kNeutralWeight = 0.5F;

  Operand input;
  Parcels to;

  [[nodiscard]] Extent extent() const { return {input.rows, 1}; }

  template <class Team>
  SHARDPRESS_HOST_DEVICE void operator()(Index row, Team team) const {
    for (Index expert = 0; expert < to.experts; ++expert) {
      const Parcels::Parcel parcel = to.parcels[expert];
      if (to.weighs_input) {
        weigh(parcel, row, team);
      } else if (input.precision == Precision::kFloat32) {
        copy<float>(parcel, row, team);
      } else {
        copy<std::uint16_t>(parcel, row, team);
      }
    }
  }

  template <class T, class Team>
  SHARDPRESS_HOST_DEVICE void copy(const Parcels::Parcel& parcel, Index row, Team team) const {
    const auto* x = reinterpret_cast<const T*>(input.at(row));
    auto* y = reinterpret_cast<T*>(to.staging.at(0, parcel.offset + row * parcel.stride));
    const RoutedToken* tokens = to.list + parcel.first;
    for_each_token(
        parcel.count, team, [&](Index i) { return x[tokens[i].column]; },
        [&](Index i, T value) { y[i] = value; });
  }

  template <class Team>
  SHARDPRESS_HOST_DEVICE void weigh(const Parcels::Parcel& parcel, Index row, Team team) const {
    for (Index i = team.member(); i < parcel.count; i += Team::kSize) {
      const RoutedToken token = to.list[parcel.first + i];
      Strip x = load(input, row, token.column, 1);
      x[0] *= token.weight == 0 ? kNeutralWeight : token.weight;
      store(x, to.staging, 0, parcel.offset + row * parcel.stride + i, 1);
    }
  }
};

/// Adds each parcel's tokens, times their weights, to their columns, in the order of the experts.
struct AddColumns {
  static constexpr Teamwork kTeamwork = Teamwork::kAlongLongRow;

  Parcels from;
  Matrix sums;

  [[nodiscard]] Extent extent() const { return {sums.rows, 1}; }

  template <class Team>
  SHARDPRESS_HOST_DEVICE void operator()(Index row, Team team) const {
    if (from.staging.precision == Precision::kFloat32) {
      add<float>(row, team, [](float value) { return value; });
    } else {
      add<std::uint16_t>(row, team, [](std::uint16_t bits) { return bf16_to_float(bits); });
    }
  }

  struct Sum {
    std::int32_t column;
    float value;
  };

  template <class T, class Team, class Widen>
  SHARDPRESS_HOST_DEVICE void add(Index row, Team team, const Widen& widen) const {
    float* y = sums.at(row);
    for (Index expert = 0; expert < from.experts; ++expert) {
      const Parcels::Parcel parcel = from.parcels[expert];
      const auto* x =
          reinterpret_cast<const T*>(from.staging.at(0, parcel.offset + row * parcel.stride));
      const auto sum_of = [&](Index i) {
        const RoutedToken token = from.list[parcel.first + i];
        const float weight = from.weighs_input && token.weight != 0 ? 1 : token.weight;
        return Sum{token.column, y[token.column] + weight * widen(x[i])};
      };
      for_each_token(parcel.count, team, sum_of,
                     [&](Index, Sum sum) { y[sum.column] = sum.value; });
      if (parcel.count > 0) team.meet();
    }
  }
};

}  // namespace shardpress
