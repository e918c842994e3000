// Checks of whole scans against their recurrence, and of the kernels that prepare their inputs.

#include <fmt/format.h>

#include "device/kernels/kernel.h"
#include "runtime/chunked_scan.h"
#include "selftest/checks.h"
#include "selftest/definitions.h"

namespace shardpress::selftest {
namespace {

void check_convolution(Trial& trial, Index tokens, Index taps, Index dilation, bool has_bias) {
  constexpr Index kChannels = 7;
  const DeviceTable x = trial.matrix(trial.random(kChannels, tokens));
  const DeviceTable weights = trial.array(trial.random(kChannels, taps));
  const DeviceTable bias = trial.array(trial.random(1, kChannels));
  const DeviceTable output = trial.matrix({kChannels, tokens, kUnwritten});
  trial.device.launch(Convolve{x.matrix(), output.matrix(), weights.as<float>(),
                               has_bias ? bias.as<float>() : nullptr, taps, dilation});
  const Table expected(kChannels, tokens, [&](Index row, Index token) {
    double sum = has_bias ? bias(0, row) : 0;
    for (Index back = 0; back < taps && back * dilation <= token; ++back)
      sum += weights(row, taps - 1 - back) * x(row, token - back * dilation);
    return sum;
  });
  trial.compare(fmt::format("{} taps, {} apart, over {} tokens", taps, dilation, tokens), expected,
                output, {2e-6});
}

void check_convolve(Trial& trial) {
  check_convolution(trial, 131, 4, 1, true);
  check_convolution(trial, 131, 3, 3, false);
  // The taps reach back past a whole strip of lanes, and then past the whole sample.
  check_convolution(trial, 131, 4, 25, true);
  check_convolution(trial, 1, 4, 1, false);
}

void check_decay_rule(Trial& trial, const std::string& name, Index channels, DecayRule rule) {
  constexpr Index kHeads = 3;
  Table x = trial.random(kHeads * channels, 75, -12, 12);
  x(0, 0) = -200;  // Beyond the range of exp in float32.
  x(0, 1) = 200;
  const DeviceTable bias = trial.array(trial.random(1, x.rows));
  const DeviceTable log_rates = trial.array(trial.random(1, kHeads, -4, 1));
  const DeviceTable decays = trial.matrix(x);
  const DeviceTable steps = trial.matrix({x.rows, x.columns, kUnwritten});
  const bool has_steps = channels == 1 && rule.lower_bound == 0;
  trial.device.launch(Discretize{decays.matrix(), has_steps ? steps.matrix() : Matrix{},
                                 bias.as<float>(), log_rates.as<float>(), channels, rule});
  const auto step = [&](Index row, Index token) {
    return std::clamp<double>(plain_softplus(x(row, token) + bias(0, row)), rule.least_step,
                              rule.most_step);
  };
  const Table expected(x.rows, x.columns, [&](Index row, Index token) {
    const double rate = std::exp(log_rates(0, row / channels));
    if (rule.lower_bound == 0) return -rate * step(row, token);
    return rule.lower_bound * plain_sigmoid(rate * (x(row, token) + bias(0, row)));
  });
  // Relative, since a weak decay acts over many tokens.
  constexpr Tolerance kTolerance{1e-30, 2e-5};
  trial.compare("decays " + name, expected, decays, kTolerance);
  if (has_steps) trial.compare("steps " + name, {x.rows, x.columns, step}, steps, kTolerance);
}

void check_discretize(Trial& trial) {
  check_decay_rule(trial, "by head", 1, {});
  check_decay_rule(trial, "within limits", 1, {.least_step = 0.2F, .most_step = 0.9F});
  check_decay_rule(trial, "by channel", 5, {});
  check_decay_rule(trial, "with a lower bound", 5, {.lower_bound = -5});
}

enum class Recurrence : std::uint8_t { kDeltaRule, kDeltaRuleByChannel, kMamba };

/// Three heads, of which the first is the last of a pair that shares its keys.
struct ScanInputs {
  static constexpr Index kHeads = 3;
  static constexpr Index kKeySize = 10;
  static constexpr Index kValueSize = 9;

  ScanInputs(Trial& trial, Recurrence recurrence, const std::vector<Index>& lengths)
      : is_delta_rule(recurrence != Recurrence::kMamba),
        channels(recurrence == Recurrence::kDeltaRuleByChannel ? kKeySize : 1),
        samples(samples_of(lengths)),
        queries(unit_heads(trial.random(2 * kKeySize, samples.back().end))),
        keys(unit_heads(trial.random(2 * kKeySize, queries.columns))),
        values(trial.random(kHeads * kValueSize, queries.columns)),
        // Weak, so that a state outlasts several chunks.
        decays(trial.random(kHeads * channels, queries.columns, -0.03, 0)),
        strengths(trial.random(kHeads, queries.columns, 0, 1)),
        skips(is_delta_rule ? Table(1, kHeads) : trial.random(1, kHeads)) {}

  static Table unit_heads(const Table& x) {
    return {x.rows, x.columns, [&](Index row, Index token) {
              double squares = 0;
              for (Index i = 0; i < kKeySize; ++i)
                squares += std::pow(x(row / kKeySize * kKeySize + i, token), 2);
              return single(x(row, token) / std::sqrt(squares));
            }};
  }

  /// Takes one row of a head's state through a token, and returns its output.
  double step(Index row, Index token, std::vector<double>& state) const {
    const Index head = row / kValueSize;
    const Index first = (head + 1) / 2 * kKeySize;
    double news = values(row, token);
    for (Index i = 0; i < kKeySize; ++i) {
      state[i] *= std::exp(decays(head * channels + i % channels, token));
      if (is_delta_rule) news -= state[i] * keys(first + i, token);
    }
    double output = skips(0, head) * values(row, token);
    for (Index i = 0; i < kKeySize; ++i) {
      state[i] += strengths(head, token) * news * keys(first + i, token);
      output += state[i] * queries(first + i, token);
    }
    return output;
  }

  bool is_delta_rule;
  Index channels;
  std::vector<Range> samples;
  Table queries;
  Table keys;
  Table values;
  Table decays;
  Table strengths;
  Table skips;
};

void compare_scan(Trial& trial, const std::string& what, const ScanInputs& inputs,
                  Tolerance tolerance = {2e-5, 2e-5}) {
  const DeviceTable queries = trial.matrix(inputs.queries);
  const DeviceTable keys = trial.matrix(inputs.keys);
  const DeviceTable values = trial.matrix(inputs.values);
  const DeviceTable decays = trial.matrix(inputs.decays);
  const DeviceTable strengths = trial.matrix(inputs.strengths);
  const DeviceTable skips = trial.array(inputs.skips);
  run_scan(trial.device,
           {queries.matrix(), keys.matrix(), values.matrix(), decays.matrix(), strengths.matrix(),
            inputs.is_delta_rule ? nullptr : skips.as<float>(), values.matrix(), inputs.samples,
            ScanInputs::kKeySize, 2, 1, inputs.is_delta_rule});
  Table expected(values.rows, values.columns);
  for (const Range sample : inputs.samples) {
    for (Index row = 0; row < values.rows; ++row) {
      std::vector<double> state(ScanInputs::kKeySize);
      for (Index token = sample.begin; token < sample.end; ++token)
        expected(row, token) = inputs.step(row, token, state);
    }
  }
  trial.compare(what, expected, values, tolerance);
}

// Weak decays follow ones that wipe the state, in the same chunk.
void check_strong_decays(Trial& trial, Recurrence recurrence) {
  ScanInputs inputs(trial, recurrence, {100});
  for (Index row = 0; row < inputs.decays.rows; ++row) {
    for (Index token = row % 3; token < 24; token += 2) inputs.decays(row, token) = -25;
    inputs.decays(row, 30 + row % 4) = -3e6;
    inputs.decays(row, 70 + row % 5) = -HUGE_VAL;
  }
  // A chunk's sum of logarithms reaches 330, where float32 has steps of 3e-5.
  compare_scan(trial, "strong decays", inputs, {5e-4, 5e-4});
}

// The powers of the chunk's triangle grow to 1e18 here, so a series for its inverse would fail.
void check_repeated_keys(Trial& trial, Recurrence recurrence) {
  ScanInputs inputs(trial, recurrence, {130});
  const Table first = inputs.keys;
  inputs.keys = {first.rows, first.columns, [&](Index row, Index) { return first(row, 0); }};
  inputs.strengths = trial.random(ScanInputs::kHeads, first.columns, 0.999, 1);
  inputs.decays = trial.random(inputs.decays.rows, first.columns, -1e-4, 0);
  compare_scan(trial, "one key, at full strength", inputs, {5e-5, 5e-5});
}

Check scan_check(const char* name, Recurrence recurrence) {
  return {name, [=](Trial& trial) {
            compare_scan(trial, "ragged samples", {trial, recurrence, {1, 150, 64, 65}});
            check_strong_decays(trial, recurrence);
            check_repeated_keys(trial, recurrence);
          }};
}

void check_many_scans(Trial& trial) {
  std::vector<Index> lengths = many_lengths();
  lengths[7] = 70;
  compare_scan(trial, "outputs", {trial, Recurrence::kDeltaRule, lengths});
}

}  // namespace

Checks scan_input_checks() {
  return {{"kernel/Convolve", check_convolve}, {"kernel/Discretize", check_discretize}};
}

Checks scan_checks() {
  return {scan_check("scan/delta rule", Recurrence::kDeltaRule),
          scan_check("scan/decays by channel", Recurrence::kDeltaRuleByChannel),
          scan_check("scan/Mamba-2", Recurrence::kMamba),
          {"scan/many samples", check_many_scans}};
}

}  // namespace shardpress::selftest
