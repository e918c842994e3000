// Checks of the kernels that take a scan through one chunk.

#include "device/kernels/kernel.h"
#include "selftest/checks.h"

namespace shardpress::selftest {
namespace {

/// A whole chunk and a short one, of three heads.
struct TwoChunks {
  static constexpr Index kHeads = 3;
  static constexpr Index kTasks = 2 * kHeads;
  static constexpr Index kSize = 5;
  static constexpr Index kColumns = 100;
  static constexpr Index kLength = kChunk;

  TwoChunks(Trial& trial, Index channels)
      : chunks{{3, 80}, {kChunk, 9}, 2, kHeads, channels},
        decays(trial.matrix(trial.random(kHeads * channels, kColumns, -0.2, 0))),
        strengths(trial.matrix(trial.random(kHeads, kColumns))),
        sums(trial.matrix({kTasks * channels, kLength,
                           [&](Index row, Index last) {
                             double sum = 0;
                             for (Index token = 0; token <= last; ++token)
                               sum += at(decays, row / channels, row % decays.rows, token);
                             return single(sum);
                           }})),
        name(channels == 1 ? ", with decays by head" : ", with decays by channel") {}

  /// A task's token in a row of the batch, or its padding.
  [[nodiscard]] double at(const Table& batch, Index task, Index row, Index token) const {
    const Index sample = task / kHeads;
    return token < chunks.sizes[sample] ? batch(row, chunks.begins[sample] + token) : 0;
  }
  /// The decay of a channel over the tokens after `from`, which may be -1, up to `to`.
  [[nodiscard]] double decay(Index task, Index channel, Index from, Index to) const {
    const Index row = chunks.channels == 1 ? task : task * kSize + channel;
    return std::exp(sums(row, to) - (from < 0 ? 0 : sums(row, from)));
  }

  Chunks chunks;
  DeviceTable decays;
  DeviceTable strengths;
  DeviceTable sums;
  std::string name;
};

constexpr Tolerance kChunkTolerance{1e-5};

void check_sum_decays(Trial& trial, const TwoChunks& two) {
  const DeviceTable sums = trial.matrix({two.sums.rows, kChunk, kUnwritten});
  trial.device.launch(SumDecays{two.chunks, two.decays.matrix(), sums.matrix()});
  trial.compare("sums" + two.name, two.sums, sums, kChunkTolerance);
}

void check_stage_keys(Trial& trial, const TwoChunks& two) {
  constexpr Index kSize = TwoChunks::kSize;
  constexpr Index kRows = TwoChunks::kTasks * kSize;
  constexpr Index kLength = TwoChunks::kLength;
  const DeviceTable keys = trial.matrix(trial.random(2 * kSize, TwoChunks::kColumns));
  const DeviceTable queries = trial.matrix(trial.random(2 * kSize, TwoChunks::kColumns));
  const DeviceTable plain = trial.matrix({kRows, 2 * kLength, kUnwritten});
  const DeviceTable decayed = trial.matrix({kRows, 2 * kLength, kUnwritten});
  const DeviceTable carried = trial.matrix({kRows, kLength, kUnwritten});
  trial.device.launch(StageChunkKeys{two.chunks, keys.matrix(), queries.matrix(), kSize, 2, 1,
                                     two.sums.matrix(), plain.matrix(), decayed.matrix(),
                                     carried.matrix()});
  const Table both(kRows, 2 * kLength, [&](Index row, Index column) {
    const Index key_head = row / kSize % TwoChunks::kHeads == 0 ? 0 : 1;
    return two.at(column < kLength ? keys : queries, row / kSize, key_head * kSize + row % kSize,
                  column % kLength);
  });
  const auto from_start = [&](Index row, Index column) {
    return both(row, column) * two.decay(row / kSize, row % kSize, -1, column % kLength);
  };
  const auto to_end = [&](Index row, Index token) {
    return both(row, token) * two.decay(row / kSize, row % kSize, token, kLength - 1);
  };
  trial.compare("keys and queries" + two.name, both, plain);
  trial.compare("decayed" + two.name, {kRows, 2 * kLength, from_start}, decayed, kChunkTolerance);
  trial.compare("carried" + two.name, {kRows, kLength, to_end}, carried, kChunkTolerance);
}

void check_decay_pairs(Trial& trial, const TwoChunks& two) {
  constexpr Index kSize = TwoChunks::kSize;
  constexpr Index kLength = TwoChunks::kLength;
  const DeviceTable plain = trial.matrix(trial.random(TwoChunks::kTasks * kSize, 2 * kLength));
  const DeviceTable pairs = trial.matrix(trial.random(TwoChunks::kTasks * kLength, 2 * kLength));
  trial.device.launch(DecayPairs{two.chunks, plain.matrix(), kSize, two.sums.matrix(),
                                 two.strengths.matrix(), pairs.matrix(), true});
  const Table expected(pairs.rows, pairs.columns, [&](Index row, Index column) {
    const Index task = row / kLength;
    const Index earlier = row % kLength;
    const Index later = column % kLength;
    if (column < kLength ? later <= earlier : later < earlier) return 0.0;
    double sum = 0;
    for (Index i = 0; i < two.chunks.channels; ++i) {
      const double product = two.chunks.channels == 1 ? pairs(row, column)
                                                      : plain(task * kSize + i, earlier) *
                                                            plain(task * kSize + i, column);
      sum += product * two.decay(task, i, earlier, later);
    }
    return column < kLength ? sum * two.at(two.strengths, task, task % TwoChunks::kHeads, later)
                            : sum;
  });
  trial.compare("pairs" + two.name, expected, pairs, kChunkTolerance);
}

// The second triangle is all ones, as when a key repeats.
void check_invert_chunks(Trial& trial) {
  constexpr Index kLength = TwoChunks::kLength;
  const Table noise = trial.random(kLength, kLength, -0.2, 0.2);
  const DeviceTable triangles = trial.matrix({2 * kLength, kLength, [&](Index row, Index column) {
                                                if (column <= row % kLength) return 0.0;
                                                return row < kLength ? noise(row, column) : 1.0;
                                              }});
  const DeviceTable inverses = trial.matrix({2 * kLength, kLength, kUnwritten});
  trial.device.launch(InvertChunks{triangles.matrix(), inverses.matrix()});
  const Table found = trial.download("inverses", inverses);
  const Table products(found.rows, kLength, [&](Index row, Index column) {
    double sum = found(row, column);
    for (Index i = 0; i < kLength; ++i)
      sum += triangles(row, i) * found(row / kLength * kLength + i, column);
    return sum;
  });
  const auto identity = [](Index row, Index column) { return row % kLength == column ? 1 : 0; };
  trial.compare("I + A times its inverse", {found.rows, kLength, identity}, products,
                kChunkTolerance);
}

void check_stage_values(Trial& trial) {
  constexpr Index kSize = TwoChunks::kSize;
  const TwoChunks two(trial, 1);
  const DeviceTable values =
      trial.matrix(trial.random(TwoChunks::kHeads * kSize, TwoChunks::kColumns));
  const DeviceTable recalled = trial.matrix(trial.random(TwoChunks::kTasks * kSize, kChunk));
  for (const bool recalls : {false, true}) {
    const DeviceTable staged = trial.matrix({recalled.rows, kChunk, kUnwritten});
    trial.device.launch(StageChunkValues{two.chunks, values.matrix(), kSize, two.strengths.matrix(),
                                         recalls ? recalled.matrix() : Matrix{}, staged.matrix()});
    const Table expected(staged.rows, kChunk, [&](Index row, Index token) {
      const Index task = row / kSize;
      return two.at(two.strengths, task, task % TwoChunks::kHeads, token) *
             (two.at(values, task, row % values.rows, token) -
              (recalls ? recalled(row, token) : 0));
    });
    trial.compare(recalls ? "less what is recalled" : "values", expected, staged, kChunkTolerance);
  }
}

void check_decay_states(Trial& trial, const TwoChunks& two) {
  constexpr Index kValues = 7;
  const DeviceTable states =
      trial.matrix(trial.random(TwoChunks::kTasks * kValues, TwoChunks::kSize));
  trial.device.launch(DecayStates{two.chunks, two.sums.matrix(), states.matrix(), kValues});
  const Table expected(states.rows, states.columns, [&](Index row, Index channel) {
    return states(row, channel) * two.decay(row / kValues, channel, -1, kChunk - 1);
  });
  trial.compare("states" + two.name, expected, states, {0, 2e-6});
}

void check_unstage_chunks(Trial& trial) {
  constexpr Index kSize = TwoChunks::kSize;
  const TwoChunks two(trial, 1);
  const DeviceTable staged = trial.matrix(trial.random(TwoChunks::kTasks * kSize, kChunk));
  const DeviceTable skips = trial.array(trial.random(1, TwoChunks::kHeads));
  Table expected = trial.random(TwoChunks::kHeads * kSize, TwoChunks::kColumns);
  const DeviceTable values = trial.matrix(expected);
  trial.device.launch(UnstageChunks{two.chunks, staged.matrix(), kSize, values.matrix(),
                                    skips.as<float>(), values.matrix()});
  for (Index row = 0; row < staged.rows; ++row) {
    const Index sample = row / values.rows;
    const Index feature = row % values.rows;
    for (Index token = 0; token < two.chunks.sizes[sample]; ++token) {
      double& value = expected(feature, two.chunks.begins[sample] + token);
      value = staged(row, token) + skips(0, feature / kSize) * value;
    }
  }
  trial.compare("outputs", expected, values, kChunkTolerance);
}

Check with_either_decay(const char* name, void (*check)(Trial&, const TwoChunks&)) {
  return {name, [=](Trial& trial) {
            for (const Index channels : {Index{1}, TwoChunks::kSize})
              check(trial, TwoChunks(trial, channels));
          }};
}

}  // namespace

Checks chunk_checks() {
  return {with_either_decay("kernel/SumDecays", check_sum_decays),
          with_either_decay("kernel/StageChunkKeys", check_stage_keys),
          with_either_decay("kernel/DecayPairs", check_decay_pairs),
          {"kernel/InvertChunks", check_invert_chunks},
          {"kernel/StageChunkValues", check_stage_values},
          with_either_decay("kernel/DecayStates", check_decay_states),
          {"kernel/UnstageChunks", check_unstage_chunks}};
}

}  // namespace shardpress::selftest
