#pragma once

#include "runtime/executor.h"

namespace shardpress {

/// The tokens that go to one expert, in the order of their samples and positions.
struct Route {
  /// The tokens of some consecutive batches of one part, which the expert takes as one batch.
  struct Chunk {
    int group;
    bool held_out;
    /// Among the group's.
    Range batches;
    Index tokens;
  };
  /// The tokens of one of this group's batches.
  struct Segment {
    /// In `columns` and `weights`.
    Range entries;
    /// Where they lie in their chunk, and its size.
    Index offset = 0;
    Index chunk_tokens = 0;
  };

  /// Of all groups, in the order of the samples.
  std::vector<Chunk> chunks;
  /// Of the samples that are not held out: those that chose it, and those that it was lent.
  Index routed = 0;
  Index borrowed = 0;

  // Of this group alone.
  std::vector<Segment> segments;
  std::vector<std::int32_t> columns;
  /// 0 for a borrowed token.
  std::vector<float> weights;
};

struct Routing {
  /// For each expert.
  std::vector<Route> routes;
  /// No chunk has more tokens, and no group more batches.
  Index widest = 0;
  Index steps = 0;
};

/// An expert that fewer than `least` tokens choose is lent `count` more, spread over the samples.
struct Lending {
  Index least = 0;
  Index count = 0;

  /// The same among the held-out tokens, so that no expert's refinements go unchecked.
  static constexpr Index kLeastHeldOut = 16;
  static constexpr Index kHeldOutCount = 64;

  /// Enough for statistics of an expert's wider input.
  [[nodiscard]] static Lending of(const Architecture& model);
};

/// Collective. Runs the router of a block that has passed attention, and puts this rank's features
/// of what the experts read in `inputs`. Without a mixture, there are no routes.
[[nodiscard]] Routing route(Worker worker, BlockExecutor& executor, const Block& block,
                            const CalibrationBatches& batches, ActivationStore& residual,
                            ActivationStore& inputs, Lending lending = {});

/// Room for those features; none if the model has no mixture.
[[nodiscard]] ActivationStore make_mixture_inputs(Worker worker, const Architecture& model,
                                                  Batches batches, ActivationPool& pool);

}  // namespace shardpress
