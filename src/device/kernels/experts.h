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

/// Copies the given columns side by side, in one precision.
struct GatherColumns {
  Operand input;
  const std::int32_t* columns;
  Operand output;
  /// Multiplies each column, unless it is null.
  const float* weights = nullptr;

  [[nodiscard]] Extent extent() const { return {output.rows, output.columns}; }

  SHARDPRESS_HOST_DEVICE void operator()(Index row, Index first, int lanes) const {
    if (input.precision == Precision::kFloat32) {
      copy<float>(row, first, lanes);
    } else {
      copy<std::uint16_t>(row, first, lanes);
    }
    if (weights == nullptr) return;
    Strip x = load(output, row, first, lanes);
    SHARDPRESS_EACH_LANE(l, lanes) { x[l] *= weights[first + l]; }
    store(x, output, row, first, lanes);
  }

  template <class T>
  SHARDPRESS_HOST_DEVICE void copy(Index row, Index first, int lanes) const {
    const auto* x = reinterpret_cast<const T*>(input.at(row));
    auto* y = reinterpret_cast<T*>(output.at(row, first));
    for (int l = 0; l < lanes; ++l) y[l] = x[columns[first + l]];
  }
};

/// Scatter-add: adds each column, times its weight, to its entry of `columns`, which are distinct.
struct AddColumns {
  Operand input;
  const std::int32_t* columns;
  const float* weights;
  Matrix sums;

  [[nodiscard]] Extent extent() const { return {input.rows, input.columns}; }

  SHARDPRESS_HOST_DEVICE void operator()(Index row, Index first, int lanes) const {
    const Strip x = load(input, row, first, lanes);
    float* y = sums.at(row);
    for (int l = 0; l < lanes && l < kMaxLanes; ++l)
      y[columns[first + l]] += weights[first + l] * x[l];
  }
};

}  // namespace shardpress
