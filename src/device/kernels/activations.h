#pragma once

// Kernels of the forward pass. Matrices are [features, tokens].

#include "base/op_settings.h"
#include "device/kernels/teams.h"
#include "quant/grid.h"

namespace shardpress {

/// Copies values into another precision or stride.
struct Convert {
  static constexpr bool kIsElementwise = true;

  Matrix input;
  Operand output;

  [[nodiscard]] Extent extent() const { return {input.rows, input.columns}; }

  SHARDPRESS_HOST_DEVICE void operator()(Index row, Index column, int lanes) const {
    store(load(input.at(row, column), lanes), output, row, column, lanes);
  }
};

/// Copies a run of rows from each head of one matrix to each head of another.
struct CopyRuns {
  static constexpr bool kIsElementwise = true;

  /// `input` and `output` both start at the first head's run.
  Matrix input;
  Matrix output;
  Index heads;
  Index run;
  /// The rows from one head to the next. An `input_step` of 0 broadcasts one run to all heads.
  Index input_step;
  Index output_step;

  [[nodiscard]] Extent extent() const { return {heads * run, output.columns}; }

  SHARDPRESS_HOST_DEVICE void operator()(Index row, Index token, int lanes) const {
    store(load(input.at(row / run * input_step + row % run, token), lanes),
          output.at(row / run * output_step + row % run, token), lanes);
  }
};

/// Gives each token a row of an embedding table, or adds that row to it.
struct LookUp {
  /// [entries, features]
  Matrix table;
  const std::int32_t* entries;
  Matrix output;
  bool add;

  [[nodiscard]] Extent extent() const { return {output.rows, output.columns}; }

  SHARDPRESS_HOST_DEVICE void operator()(Index feature, Index token, int lanes) const {
    float* y = output.at(feature, token);
    for (int l = 0; l < lanes; ++l) {
      y[l] = (add ? y[l] : 0) + *table.at(entries[token + l], feature);
    }
  }
};

/// RMSNorm, or LayerNorm if there is a bias, over each run of `size` features. May run in place.
struct Normalize {
  static constexpr Teamwork kTeamwork = Teamwork::kDownColumns;

  Matrix input;
  Operand output;
  Index size;
  /// If this is null, every feature has `plain_gain`.
  const float* weight;
  const float* bias;
  float epsilon;
  /// The weights from one run to the next; 0 if all runs have the same.
  Index weight_step = 0;
  float plain_gain = 1;

  [[nodiscard]] Extent extent() const { return {input.rows / size, input.columns}; }

  template <class Team>
  SHARDPRESS_HOST_DEVICE void operator()(Index run, Index token, int lanes, Team team) const {
    Strip mean{};
    Strip factor{};
    const auto count = static_cast<float>(size);
    if (bias != nullptr) {
      for (Index i = team.member(); i < size; i += Team::kSize) {
        const float* x = input.at(run * size + i, token);
        SHARDPRESS_EACH_LANE(l, lanes) { mean[l] += x[l]; }
      }
      team.sum_lanes(mean);
      SHARDPRESS_EACH_LANE(l, lanes) { mean[l] /= count; }
    }
    for (Index i = team.member(); i < size; i += Team::kSize) {
      const float* x = input.at(run * size + i, token);
      SHARDPRESS_EACH_LANE(l, lanes) { factor[l] += (x[l] - mean[l]) * (x[l] - mean[l]); }
    }
    team.sum_lanes(factor);
    SHARDPRESS_EACH_LANE(l, lanes) {
      // An overflow must show, and not pass for a token of zeros.
      factor[l] = is_finite(factor[l]) ? 1 / std::sqrt(factor[l] / count + epsilon) : NAN;
    }
    for (Index i = team.member(); i < size; i += Team::kSize) {
      const float* x = input.at(run * size + i, token);
      const float gain = weight != nullptr ? weight[run * weight_step + i] : plain_gain;
      const float offset = bias != nullptr ? bias[i] : 0;
      Strip y;
      SHARDPRESS_EACH_LANE(l, lanes) { y[l] = (x[l] - mean[l]) * factor[l] * gain + offset; }
      store(y, output, run * size + i, token, lanes);
    }
  }
};

struct AddBias {
  static constexpr bool kIsElementwise = true;

  Matrix values;
  const float* bias;

  [[nodiscard]] Extent extent() const { return {values.rows, values.columns}; }

  SHARDPRESS_HOST_DEVICE void operator()(Index row, Index token, int lanes) const {
    Strip x = load(values.at(row, token), lanes);
    const float offset = bias[row];
    SHARDPRESS_EACH_LANE(l, lanes) { x[l] += offset; }
    store(x, values.at(row, token), lanes);
  }
};

/// Applies rotary position embedding (RoPE) to one sample's heads, in place.
struct ApplyRope {
  static constexpr bool kIsElementwise = true;

  Matrix heads;
  /// [pairs, positions]
  Matrix cosines;
  Matrix sines;
  Index head_size = 2 * cosines.rows;
  /// The first RoPE dimension within a head. Those before it are NoPE dimensions, as in MLA.
  Index offset = 0;
  /// Whether adjacent dimensions are paired (GPT-J style), and not i with i + pairs (NeoX style).
  bool interleaved = false;

  [[nodiscard]] Extent extent() const {
    return {heads.rows / head_size * cosines.rows, heads.columns};
  }

  SHARDPRESS_HOST_DEVICE void operator()(Index pair, Index token, int lanes) const {
    const Index pairs = cosines.rows;
    const Index frequency = pair % pairs;
    const Index row = pair / pairs * head_size + offset + (interleaved ? 2 * frequency : frequency);
    float* first = heads.at(row, token);
    float* second = heads.at(row + (interleaved ? 1 : pairs), token);
    const auto cosine = peek(cosines.at(frequency, token), lanes);
    const auto sine = peek(sines.at(frequency, token), lanes);
    Strip x = load(first, lanes);
    Strip y = load(second, lanes);
    SHARDPRESS_EACH_LANE(l, lanes) {
      const float before = x[l];
      x[l] = before * cosine[l] - y[l] * sine[l];
      y[l] = y[l] * cosine[l] + before * sine[l];
    }
    store(x, first, lanes);
    store(y, second, lanes);
  }
};

/// output = factor * input, under a soft cap unless that is 0. May run in place.
struct ScaleValues {
  static constexpr bool kIsElementwise = true;

  Matrix input;
  Operand output;
  float factor;
  float soft_cap = 0;

  [[nodiscard]] Extent extent() const { return {input.rows, input.columns}; }
  SHARDPRESS_HOST_DEVICE void operator()(Index row, Index token, int lanes) const {
    Strip x = load(input.at(row, token), lanes);
    SHARDPRESS_EACH_LANE(l, lanes) { x[l] *= factor; }
    if (soft_cap > 0) {
      SHARDPRESS_EACH_LANE(l, lanes) { x[l] = soft_capped(x[l], soft_cap); }
    }
    store(x, output, row, token, lanes);
  }
};

/// Multiplies each run of `size` rows by the sigmoid of one row of `gates`, in place.
struct GateRows {
  static constexpr bool kIsElementwise = true;

  Operand gates;
  Operand values;
  Index size;

  [[nodiscard]] Extent extent() const { return {values.rows, values.columns}; }
  SHARDPRESS_HOST_DEVICE void operator()(Index row, Index token, int lanes) const {
    const Strip gate = load(gates, row / size, token, lanes);
    Strip x = load(values, row, token, lanes);
    SHARDPRESS_EACH_LANE(l, lanes) { x[l] *= sigmoid(gate[l]); }
    store(x, values, row, token, lanes);
  }
};

/// output = f(input), times `multiplier` if that has data, as in SwiGLU. May run in place.
struct Activate {
  static constexpr bool kIsElementwise = true;

  Matrix input;
  Matrix multiplier;
  Operand output;
  Activation function;
  Clamping clamping = {};

  [[nodiscard]] Extent extent() const { return {input.rows, input.columns}; }
  SHARDPRESS_HOST_DEVICE void operator()(Index row, Index token, int lanes) const {
    const float limit = clamping.limit > 0 ? clamping.limit : INFINITY;
    const float before = clamping.caps_activation ? INFINITY : limit;
    const float after = clamping.caps_activation ? limit : INFINITY;
    const auto x = peek(input.at(row, token), lanes);
    // Read here, so that a GPU thread waits for both loads at once.
    const auto up = multiplier.data != nullptr ? peek(multiplier.at(row, token), lanes) : x;
    Strip y;
    // In this order `smaller` and `larger` pass a NaN on.
    SHARDPRESS_EACH_LANE(l, lanes) { y[l] = smaller(before, x[l]); }
    apply(y, lanes);
    SHARDPRESS_EACH_LANE(l, lanes) { y[l] = smaller(after, y[l]); }
    if (multiplier.data != nullptr) {
      SHARDPRESS_EACH_LANE(l, lanes) {
        y[l] *= larger(-limit, smaller(limit, up[l])) + clamping.up_offset;
      }
    }
    store(y, output, row, token, lanes);
  }

  SHARDPRESS_HOST_DEVICE void apply(Strip& y, int lanes) const {
    switch (function) {
      case Activation::kSilu:
        SHARDPRESS_EACH_LANE(l, lanes) { y[l] = y[l] / (1 + exponential(-clamping.alpha * y[l])); }
        break;
      case Activation::kGeluTanh:
        SHARDPRESS_EACH_LANE(l, lanes) { y[l] = gelu_tanh(y[l]); }
        break;
      case Activation::kGelu:
        SHARDPRESS_EACH_LANE(l, lanes) { y[l] = gelu(y[l]); }
        break;
      case Activation::kRelu:
        SHARDPRESS_EACH_LANE(l, lanes) { y[l] = larger(0, y[l]); }
        break;
      case Activation::kSquaredRelu:
        SHARDPRESS_EACH_LANE(l, lanes) { y[l] *= larger(0, y[l]); }
        break;
      case Activation::kSigmoid:
        SHARDPRESS_EACH_LANE(l, lanes) { y[l] = sigmoid(y[l]); }
        break;
    }
  }

  /// GELU's tanh approximation, using the fact that (1 + tanh u) / 2 is the sigmoid of 2u.
  SHARDPRESS_HOST_DEVICE static float gelu_tanh(float x) {
    return x / (1 + exponential(-1.59576912F * (x + 0.044715F * x * x * x)));
  }

  /// Exact GELU, with erfc by Abramowitz and Stegun 7.1.26, which is within 1.5e-7.
  SHARDPRESS_HOST_DEVICE static float gelu(float x) {
    const float t = 1 / (1 + 0.3275911F * 0.70710678F * magnitude(x));
    const float upper = 1.421413741F + t * (-1.453152027F + t * 1.061405429F);
    const float tail =
        0.5F * t * (0.254829592F + t * (-0.284496736F + t * upper)) * exponential(-0.5F * x * x);
    return x * (x < 0 ? tail : 1 - tail);
  }
};

/// Quantizes and dequantizes activations, as a serving engine would. May run in place.
struct QuantizeActivations {
  static constexpr Teamwork kTeamwork = Teamwork::kDownColumns;

  Operand input;
  Operand output;
  ActivationQuantizer quantizer;

  [[nodiscard]] constexpr Index group_size() const {
    return quantizer.group_size > 0 ? quantizer.group_size : input.rows;
  }
  [[nodiscard]] Extent extent() const {
    return {input.rows == 0 ? 0 : ceil_div(input.rows, group_size()), input.columns};
  }

  template <class Team>
  SHARDPRESS_HOST_DEVICE void operator()(Index group, Index token, int lanes, Team team) const {
    const Grid grid = quantizer.grid;
    const Index begin = group * group_size();
    const Index end = begin + group_size() < input.rows ? begin + group_size() : input.rows;
    Strip scale{};
    if (quantizer.static_scale == 0) {
      for (Index row = begin + team.member(); row < end; row += Team::kSize) {
        const Strip x = load(input, row, token, lanes);
        SHARDPRESS_EACH_LANE(l, lanes) { scale[l] = larger(scale[l], magnitude(x[l])); }
      }
      team.max_lanes(scale);
    }
    SHARDPRESS_EACH_LANE(l, lanes) {
      scale[l] =
          quantizer.static_scale != 0
              ? quantizer.static_scale
              : grid.fit_scale(scale[l], FloatType::kF32, quantizer.scales, quantizer.global_scale);
    }
    for (Index row = begin + team.member(); row < end; row += Team::kSize) {
      Strip x = load(input, row, token, lanes);
      SHARDPRESS_EACH_LANE(l, lanes) { x[l] = grid.nearest(x[l] / scale[l]) * scale[l]; }
      store(x, output, row, token, lanes);
    }
  }
};

}  // namespace shardpress
