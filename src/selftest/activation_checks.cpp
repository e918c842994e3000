#include <fmt/format.h>

#include <cmath>
#include <numbers>

#include "device/kernels/kernel.h"
#include "selftest/checks.h"
#include "selftest/definitions.h"

namespace shardpress::selftest {
namespace {

constexpr Index kFeatures = 37;
constexpr Index kTokens = 131;

void check_convert(Trial& trial) {
  Table x = trial.random(kFeatures, kTokens);
  x(0, 0) = 1 + 0x1p-8;  // Ties in bfloat16, which go down and up.
  x(0, 1) = 1 + 0x3p-8;
  x(0, 2) = NAN;
  x(0, 3) = 0x1p-130;  // Subnormal.
  const DeviceTable input = trial.array(x);
  for (const Precision precision : kPrecisions) {
    const DeviceTable output = trial.matrix({kFeatures, kTokens, kUnwritten}, precision);
    trial.device.launch(Convert{input.matrix(), output.operand()});
    trial.compare(name_of(precision), x.rounded(precision), output);
  }
}

void check_look_up(Trial& trial) {
  const DeviceTable rows = trial.matrix(trial.random(53, kFeatures));
  const DeviceTable ids =
      trial.array(trial.integers(1, kTokens, 0, rows.rows - 1), Element::kUint32);
  const Table before = trial.random(kFeatures, kTokens);
  for (const bool add : {false, true}) {
    const DeviceTable output = trial.matrix(before);
    trial.device.launch(LookUp{rows.matrix(), ids.as<std::int32_t>(), output.matrix(), add});
    const Table expected(kFeatures, kTokens, [&](Index feature, Index token) {
      return single(rows(ids.index(token), feature) + (add ? before(feature, token) : 0));
    });
    trial.compare(add ? "adding" : "replacing", expected, output);
  }
}

Table plain_norm(const Table& x, const Table& gains, const Table* offsets, double epsilon) {
  const Index size = gains.columns;
  const auto count = static_cast<double>(size);
  Table y(x.rows, x.columns);
  for (Index top = 0; top < x.rows; top += size) {
    for (Index token = 0; token < x.columns; ++token) {
      double mean = 0;
      for (Index i = 0; offsets != nullptr && i < size; ++i) mean += x(top + i, token) / count;
      double squares = 0;
      for (Index i = 0; i < size; ++i) squares += std::pow(x(top + i, token) - mean, 2);
      const double root = squares > 0x1p128 ? NAN : std::sqrt(squares / count + epsilon);
      for (Index i = 0; i < size; ++i) {
        y(top + i, token) = (x(top + i, token) - mean) / root * gains(0, i) +
                            (offsets != nullptr ? (*offsets)(0, i) : 0);
      }
    }
  }
  return y;
}

void check_normalize(Trial& trial, Index runs, Index size, Index tokens) {
  constexpr float kEpsilon = 0.01F;
  Table x = trial.random(runs * size, tokens, -1, 2);
  x(1, 2) = 0x1p100;  // Its square overflows.
  const DeviceTable gains = trial.array(trial.random(1, size));
  const DeviceTable offsets = trial.array(trial.random(1, size));
  for (const bool centred : {false, true}) {
    const Table expected = plain_norm(x, gains, centred ? &offsets : nullptr, kEpsilon);
    for (const Precision precision : kPrecisions) {
      const DeviceTable input = trial.matrix(x);
      const DeviceTable narrow = trial.matrix({x.rows, tokens, kUnwritten}, Precision::kBfloat16);
      const DeviceTable& output = precision == Precision::kFloat32 ? input : narrow;
      trial.device.launch(Normalize{input.matrix(), output.operand(), size, gains.as<float>(),
                                    centred ? offsets.as<float>() : nullptr, kEpsilon});
      trial.compare((centred ? "layer norm to " : "RMS norm to ") + name_of(precision), expected,
                    output, Tolerance{1e-5}.stored_in(precision));
    }
  }
}

constexpr Index kNormTile = 16;

Table plain_moments(const Table& x, bool centered) {
  const Index each = centered ? 2 : 1;
  return {each * ceil_div(x.rows, kNormTile), x.columns, [&](Index row, Index token) {
            const Range tile =
                Range{0, kNormTile}.shifted(row / each * kNormTile).overlap({0, x.rows});
            double mean = 0;
            for (Index i = tile.begin; centered && i < tile.end; ++i)
              mean += x(i, token) / static_cast<double>(tile.size());
            double squares = 0;
            for (Index i = tile.begin; i < tile.end; ++i)
              squares += std::pow(x(i, token) - mean, 2);
            return single(row % each == 0 ? squares : mean);
          }};
}

void check_measure_tiles(Trial& trial) {
  const DeviceTable x = trial.matrix(trial.random(kFeatures, kTokens, -1, 2));
  for (const bool centered : {false, true}) {
    const Table expected = plain_moments(x, centered);
    const DeviceTable moments = trial.matrix({expected.rows, kTokens, kUnwritten});
    trial.device.launch(MeasureTiles{x.matrix(), kNormTile, centered, moments.matrix()});
    trial.compare(centered ? "about the mean" : "about zero", expected, moments, {1e-6, 1e-5});
  }
}

void check_normalize_rows(Trial& trial) {
  constexpr float kEpsilon = 0.01F;
  constexpr Index kSize = 101;
  Table x = trial.random(kSize, kTokens, -1, 2);
  x(1, 2) = 0x1p100;  // Its square overflows.
  const DeviceTable input = trial.matrix(x);
  const DeviceTable gains = trial.array(trial.random(1, kSize));
  const DeviceTable offsets = trial.array(trial.random(1, kSize));
  for (const bool centered : {false, true}) {
    const DeviceTable moments = trial.matrix(plain_moments(x, centered));
    for (const Precision precision : kPrecisions) {
      const DeviceTable output = trial.matrix({kSize, kTokens, kUnwritten}, precision);
      for (const Range rows : {Range{0, kNormTile}, Range{kNormTile, kSize}}) {
        trial.device.launch(
            NormalizeRows{input.matrix().row_range(rows), output.operand().row_range(rows),
                          moments.matrix(), kNormTile, kSize, gains.as<float>() + rows.begin,
                          centered ? offsets.as<float>() + rows.begin : nullptr, kEpsilon});
      }
      trial.compare((centered ? "layer norm to " : "RMS norm to ") + name_of(precision),
                    plain_norm(x, gains, centered ? &offsets : nullptr, kEpsilon), output,
                    Tolerance{1e-5}.stored_in(precision));
    }
  }
}

void check_other_gains(Trial& trial) {
  constexpr Index kRuns = 3;
  constexpr Index kSize = 21;
  constexpr float kEpsilon = 0.01F;
  const DeviceTable x = trial.matrix(trial.random(kRuns * kSize, 75, -1, 2));
  const DeviceTable gains = trial.array(trial.random(1, x.rows));
  const Table bare = plain_norm(x, Table(1, kSize, 1), nullptr, kEpsilon);
  for (const bool by_run : {false, true}) {
    const DeviceTable output = trial.matrix({x.rows, x.columns, kUnwritten});
    trial.device.launch(Normalize{x.matrix(), output.operand(), kSize,
                                  by_run ? gains.as<float>() : nullptr, nullptr, kEpsilon,
                                  by_run ? kSize : 0, 0.25F});
    const Table expected(x.rows, x.columns, [&](Index row, Index token) {
      return bare(row, token) * (by_run ? gains(0, row) : 0.25);
    });
    trial.compare(by_run ? "gains for each run" : "one gain for all", expected, output, {1e-5});
  }
}

void check_scale_values(Trial& trial) {
  Table x = trial.random(kFeatures, kTokens, -8, 8);
  x(0, 0) = -1e4;  // Beyond the range of exp in float32.
  x(0, 1) = 1e4;
  x(0, 2) = 1e-6;
  const DeviceTable input = trial.matrix(x);
  for (const float cap : {0.0F, 1.5F, 50.0F}) {
    const Table expected =
        x.map([&](double value) { return cap > 0 ? cap * std::tanh(3 * value / cap) : 3 * value; });
    for (const Precision precision : kPrecisions) {
      const DeviceTable output = trial.matrix({kFeatures, kTokens, kUnwritten}, precision);
      trial.device.launch(ScaleValues{input.matrix(), output.operand(), 3, cap});
      trial.compare(fmt::format("a cap of {} in {}", cap, name_of(precision)), expected, output,
                    Tolerance{0, 4e-6}.stored_in(precision));
    }
  }
}

void check_gate_rows(Trial& trial) {
  constexpr Index kRows = 15;
  for (const Index size : {1, 5}) {
    const DeviceTable gates = trial.matrix(trial.random(kRows / size, kTokens, -8, 8));
    for (const Precision precision : kPrecisions) {
      const DeviceTable values =
          trial.matrix(trial.random(kRows, kTokens).rounded(precision), precision);
      trial.device.launch(GateRows{gates.operand(), values.operand(), size});
      const Table expected(kRows, kTokens, [&](Index row, Index token) {
        return values(row, token) * plain_sigmoid(gates(row / size, token));
      });
      trial.compare(fmt::format("runs of {} in {}", size, name_of(precision)), expected, values,
                    Tolerance{0, 2e-6}.stored_in(precision));
    }
  }
}

void check_add_bias(Trial& trial, Index rows, Index tokens) {
  const Table x = trial.random(rows, tokens);
  const DeviceTable offsets = trial.array(trial.random(1, rows));
  const DeviceTable values = trial.matrix(x);
  trial.device.launch(AddBias{values.matrix(), offsets.as<float>()});
  const auto sum = [&](Index row, Index token) { return single(x(row, token) + offsets(0, row)); };
  trial.compare("values", {rows, tokens, sum}, values);
}

// The comparison is exact, so a build that contracts to fused multiply-adds fails.
void check_rope(Trial& trial) {
  constexpr Index kHalf = 11;
  const Table x = trial.random(kHalf * 2 * 3, kTokens);
  const DeviceTable cosine = trial.array(trial.random(kHalf, kTokens + 9));
  const DeviceTable sine = trial.array(trial.random(kHalf, kTokens + 9));
  const DeviceTable heads = trial.matrix(x);
  trial.device.launch(ApplyRope{heads.matrix(), cosine.matrix(), sine.matrix()});
  const Table expected(x.rows, kTokens, [&](Index row, Index token) {
    const double rotated =
        row % (2 * kHalf) < kHalf ? -x(row + kHalf, token) : x(row - kHalf, token);
    return single(single(x(row, token) * cosine(row % kHalf, token)) +
                  single(rotated * sine(row % kHalf, token)));
  });
  trial.compare("heads", expected, heads);
}

// Interleaved RoPE on the middle dimensions of each head; the others are NoPE dimensions.
void check_partial_rope(Trial& trial) {
  constexpr Index kPairs = 5;
  constexpr Index kHead = 17;
  constexpr Range kRopeDims{4, 4 + 2 * kPairs};
  const Table x = trial.random(3 * kHead, kTokens);
  const DeviceTable cosine = trial.array(trial.random(kPairs, kTokens));
  const DeviceTable sine = trial.array(trial.random(kPairs, kTokens));
  const DeviceTable heads = trial.matrix(x);
  trial.device.launch(
      ApplyRope{heads.matrix(), cosine.matrix(), sine.matrix(), kHead, kRopeDims.begin, true});
  const Table expected(x.rows, kTokens, [&](Index row, Index token) {
    if (!kRopeDims.contains(row % kHead)) return x(row, token);
    const Index place = row % kHead - kRopeDims.begin;
    const double rotated = place % 2 == 0 ? -x(row + 1, token) : x(row - 1, token);
    return single(single(x(row, token) * cosine(place / 2, token)) +
                  single(rotated * sine(place / 2, token)));
  });
  trial.compare("heads", expected, heads);
}

void check_copy_runs(Trial& trial) {
  constexpr Index kHeads = 3;
  constexpr Index kRun = 5;
  constexpr Index kHead = 8;
  const DeviceTable x = trial.matrix(trial.random(kFeatures, kTokens));
  for (const Index step : {0, 11}) {
    const DeviceTable output = trial.matrix({kHeads * kHead, kTokens, kUnwritten});
    trial.device.launch(CopyRuns{x.matrix(), output.matrix(), kHeads, kRun, step, kHead});
    const Table expected(kHeads * kHead, kTokens, [&](Index row, Index token) {
      return row % kHead < kRun ? x(row / kHead * step + row % kHead, token) : kUnwritten;
    });
    trial.compare(step == 0 ? "one run for all" : "a run for each", expected, output);
  }
}

void check_activate(Trial& trial) {
  struct Case {
    const char* name;
    Activation function;
    double (*plain)(double);
  };
  const std::array cases{
      Case{"SiLU", Activation::kSilu, [](double x) { return x / (1 + std::exp(-x)); }},
      Case{"GELU by tanh", Activation::kGeluTanh,
           [](double x) {
             const double inner = std::sqrt(2 / std::numbers::pi) * (x + 0.044715 * x * x * x);
             return x / 2 * (1 + std::tanh(inner));
           }},
      Case{"GELU", Activation::kGelu,
           [](double x) { return x / 2 * std::erfc(-x / std::numbers::sqrt2); }},
      Case{"ReLU", Activation::kRelu, [](double x) { return std::max(x, 0.0); }},
      Case{"squared ReLU", Activation::kSquaredRelu, [](double x) { return x > 0 ? x * x : 0; }},
      Case{"sigmoid", Activation::kSigmoid, plain_sigmoid}};
  Table x = trial.random(kFeatures, kTokens, -8, 8);
  x(0, 0) = -200;  // Beyond the range of exp in float32.
  x(0, 1) = 200;
  const DeviceTable factors = trial.array(trial.random(kFeatures, kTokens));
  const DeviceTable input = trial.matrix(x);
  for (const Case& chosen : cases) {
    for (const bool gated : {false, true}) {
      const Table expected(kFeatures, kTokens, [&](Index row, Index token) {
        return chosen.plain(x(row, token)) * (gated ? factors(row, token) : 1);
      });
      for (const Precision precision : kPrecisions) {
        const DeviceTable output = trial.matrix({kFeatures, kTokens, kUnwritten}, precision);
        trial.device.launch(Activate{input.matrix(), gated ? factors.matrix() : Matrix{},
                                     output.operand(), chosen.function});
        trial.compare(
            chosen.name + std::string(gated ? ", gated, to " : " to ") + name_of(precision),
            expected, output, Tolerance{2e-6, 2e-6}.stored_in(precision));
      }
    }
  }
}

void check_clamping(Trial& trial, const std::string& name, Clamping clamping) {
  Table x = trial.random(kFeatures, kTokens, -4, 4);
  Table up = trial.random(kFeatures, kTokens, -4, 4);
  x(0, 0) = NAN;  // A limit must not hide an overflow.
  up(0, 1) = NAN;
  const DeviceTable values = trial.matrix(x);
  const DeviceTable factors = trial.matrix(up);
  trial.device.launch(
      Activate{values.matrix(), factors.matrix(), values.operand(), Activation::kSilu, clamping});
  const double limit = clamping.limit;
  const auto silu = [&](double gate) { return gate * plain_sigmoid(clamping.alpha * gate); };
  const Table expected(kFeatures, kTokens, [&](Index row, Index token) {
    const double gate = x(row, token);
    return (clamping.caps_activation ? std::min(silu(gate), limit) : silu(std::min(gate, limit))) *
           (std::clamp(up(row, token), -limit, limit) + clamping.up_offset);
  });
  trial.compare(name, expected, values, {2e-6, 2e-6});
}

Table plain_quantized(const Table& x, const ActivationQuantizer& quantizer) {
  Table y(x.rows, x.columns);
  const Index group_size = quantizer.group_size > 0 ? quantizer.group_size : x.rows;
  for (Index token = 0; token < x.columns; ++token) {
    for_each_piece({0, x.rows}, group_size, [&](Range rows) {
      double largest = 0;
      for (Index i = rows.begin; i < rows.end; ++i)
        largest = std::max(largest, std::abs(x(i, token)));
      const double scale = quantizer.static_scale != 0
                               ? quantizer.static_scale
                               : scale_of(quantizer.grid, largest, FloatType::kF32,
                                          quantizer.scales, quantizer.global_scale);
      for (Index i = rows.begin; i < rows.end; ++i) {
        y(i, token) = nearest_code(quantizer.grid, single(x(i, token) / scale)) * scale;
      }
    });
  }
  return y;
}

constexpr std::array<std::pair<const char*, ActivationQuantizer>, 7> kQuantizers{
    {{"dynamic int8", {integer_grid(8)}},
     {"static int8", {integer_grid(8), 0.9F / 127}},
     {"dynamic fp8", {fp8_grid()}},
     {"static fp8", {fp8_grid(), 0.9F / 448}},
     {"groups of fp8", {fp8_grid(), 0, 20}},
     {"mxfp4", {fp4_grid(), 0, 32, ScaleKind::kPowerOfTwo}},
     {"nvfp4", {fp4_grid(), 0, 16, ScaleKind::kE4M3, 1900}}}};

void check_quantize(Trial& trial, Index rows, Index tokens) {
  for (const Precision precision : kPrecisions) {
    Table x = trial.random(rows, tokens).rounded(precision);
    for (Index row = 0; row < rows; ++row) x(row, 1) = 0;
    for (const auto& [name, quantizer] : kQuantizers) {
      const DeviceTable values = trial.matrix(x, precision);
      trial.device.launch(QuantizeActivations{values.operand(), values.operand(), quantizer});
      trial.compare(name + (" in " + name_of(precision)),
                    plain_quantized(x, quantizer).rounded(precision), values);
    }
  }
}

}  // namespace

Checks activation_checks() {
  return {
      {"kernel/Convert", check_convert},
      {"kernel/MeasureTiles", check_measure_tiles},
      {"kernel/NormalizeRows", check_normalize_rows},
      {"kernel/LookUp", check_look_up},
      {"kernel/Normalize",
       [](Trial& trial) {
         check_normalize(trial, 3, 53, 75);
         check_other_gains(trial);
       }},
      {"kernel/ScaleValues", check_scale_values},
      {"kernel/GateRows", check_gate_rows},
      {"kernel/AddBias", [](Trial& trial) { check_add_bias(trial, kFeatures, kTokens); }},
      {"kernel/ApplyRope",
       [](Trial& trial) {
         check_rope(trial);
         check_partial_rope(trial);
       }},
      {"kernel/CopyRuns", check_copy_runs},
      {"kernel/Activate",
       [](Trial& trial) {
         check_activate(trial);
         check_clamping(trial, "limits before SiLU",
                        {.limit = 1.5F, .alpha = 1.702F, .up_offset = 1});
         check_clamping(trial, "a limit after SiLU", {.limit = 1.5F, .caps_activation = true});
       }},
      {"kernel/QuantizeActivations", [](Trial& trial) { check_quantize(trial, kFeatures, 75); }},
      {"kernel/Normalize, large", [](Trial& trial) { check_normalize(trial, 8300, 3, 35); }},
      {"kernel/AddBias, large",
       [](Trial& trial) { check_add_bias(trial, kLanesBeyondGrid / 1001, 1001); }},
      {"kernel/QuantizeActivations, large",
       [](Trial& trial) { check_quantize(trial, 2, kColumnsBeyondGrid); }}};
}

}  // namespace shardpress::selftest
