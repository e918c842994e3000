#pragma once

// Fitting a job into the memory that a rank may use.

#include "base/log.h"
#include "checkpoint/stored_model.h"
#include "cluster/host_memory.h"
#include "runtime/cost.h"
#include "runtime/pools.h"

namespace shardpress {

/// What a rank needs, in bytes.
struct MemoryEstimate {
  /// The most of the back end's memory at one time, without any activation store.
  Index working = 0;
  /// The back end's memory, without any store, while a wave of experts is worked on.
  Index beside_wave = 0;
  StoreBytes samples;
  /// The stores of a wave, which is cut to fit them, and of an expert that all tokens go to.
  Index wave = 0;
  Index fullest_expert = 0;
  /// See `WaveLoad`.
  Index per_token = 0;
  Index per_working_token = 0;
  /// All that the back end does not allocate, the program itself included.
  Index host = 0;
  /// The host's memory before the rest is taken or after it is freed: for the data, or the report.
  Index start = 0;

  /// Takes the larger value of each field.
  void raise_to(const MemoryEstimate& other);
  /// Adds what is held at the same time. Waves are still cut by this one's tokens.
  MemoryEstimate& operator+=(const MemoryEstimate& other);
};

/// What a pass through a whole model takes of one rank.
struct PassCost {
  /// Upper bounds, without `resting_bytes`.
  MemoryEstimate memory;
  /// With even routers.
  Cost work;
};

/// Collective. The most that any rank needs.
[[nodiscard]] MemoryEstimate most_of_ranks(const Cluster& cluster, const MemoryEstimate& own);

/// The host's memory that the program takes before it allocates anything, with this model's
/// headers and these calibration tokens.
[[nodiscard]] Index resting_bytes(const Processor& processor, const StoredModel& model,
                                  Index tokens);

/// The host's memory that the GEMM library takes.
[[nodiscard]] Index blas_bytes(const Processor& processor);
/// The host's memory that a model's headers take, which `resting_bytes` includes.
[[nodiscard]] Index header_bytes(const StoredModel& model);
/// The same for a model that is yet to be written.
[[nodiscard]] Index header_bytes(const Path& folder, Index tensors);

/// What every rank may use.
struct Budget {
  MemoryShare memory;
  Path scratch;
  /// Set if the back end has memory of its own.
  std::optional<DeviceMemory> device;
  /// See `Processor::lanes`.
  int lanes = 1;
};

/// What the user asked for.
struct BudgetRequest {
  std::optional<Index> memory;
  /// The scratch folder; empty for the command's own choice.
  Path scratch;
};
/// Collective. The least budget of any rank. Throws `InputError` if a given folder is none.
[[nodiscard]] Budget settle_budget(Worker worker, const BudgetRequest& request,
                                   const Path& default_scratch, Log& log);
/// The budget of the `--memory` flag.
[[nodiscard]] MemoryShare stated_memory(Index bytes);

/// How an estimate fits the budgets. All figures are for one rank.
struct MemoryPlan {
  MemoryPools pools;
  /// The least budgets that work, and the most that will be used. Those of the device are 0 if the
  /// back end works in the host's memory.
  Index least_memory = 0;
  Index least_device_memory = 0;
  Index peak_memory = 0;
  Index peak_device_memory = 0;
  /// The bytes of the samples' stores that spill to the host and to disk.
  Index on_host = 0;
  Index on_disk = 0;
  /// The disk that is needed, and what one rank needs if all tokens go to one expert.
  Index scratch = 0;
  Index most_scratch = 0;
  /// Set if a budget is too small, in which case only the least budgets are known.
  std::optional<InputError> shortfall;

  /// Raises the figures to those of another pass of the same job, where they are higher.
  void cover(const MemoryPlan& other, const Budget& budget);
};

/// Makes the waves as large as the budgets allow, up to `wanted`.
[[nodiscard]] MemoryPlan plan_memory(const Budget& budget, WaveShape wanted,
                                     const std::function<MemoryEstimate(WaveShape)>& estimate);
/// A wave that is large enough that ranks and threads have even shares, and that the samples are
/// not read often.
[[nodiscard]] WaveShape wanted_wave(const Architecture& model, int ranks, const Budget& budget);

/// Throws `InputError` unless the scratch files of `sharers` ranks fit beside `other_bytes`. It
/// only warns if just the worst router would need more.
void check_scratch_space(const MemoryPlan& memory_plan, Index sharers, Index other_bytes, Log& log);
/// Throws `InputError` unless it is a folder that can be written, and warns if it is in memory.
void check_scratch_folder(const Path& folder, Log& log);

}  // namespace shardpress
