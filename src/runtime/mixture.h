#pragma once

#include "device/phase_clock.h"
#include "runtime/dispatch.h"

namespace shardpress {

/// Tokens that pass through a mixture.
struct Flow {
  const Routing* routing;
  ActivationStore* inputs;
  /// Where the experts' outputs are added; null if they are not needed.
  ActivationStore* residual;
};

/// An expert on its rank.
struct ExpertJob {
  /// Of this rank alone.
  Worker worker;
  Index number;
  Block& expert;
  /// For each flow. Those with a residual are to become the expert's outputs.
  std::vector<ExpertTokens*> tokens;
  ActivationPool& pool;

  [[nodiscard]] BlockExecutor executor(const Architecture& model, std::size_t flow) const;
  /// Takes a flow's tokens through the expert as it now is.
  void run(const Architecture& model, std::size_t flow) const;
};

struct MixtureWork {
  /// Several threads may be in it at once.
  std::function<void(const ExpertJob&)> expert;
  /// Collective. Called when all of a wave's experts are done; may be null.
  std::function<void()> wave_done;
  PhaseClock* clock = nullptr;
};

/// Collective. Deals a block's experts to the ranks of all groups, a wave at a time and by their
/// work in `routing`. Each is read when its turn comes, so memory does not grow with their number.
void run_mixture(Worker worker, const StoredModel& model, const BlockSpec& block,
                 const Routing& routing, const std::vector<Flow>& flows, MemoryPools& pools,
                 const MixtureWork& work);

}  // namespace shardpress
