#pragma once

// Fitting a job to its ranks.

#include <functional>
#include <optional>
#include <string>
#include <vector>

#include "calibrate/walk_cost.h"
#include "plan/size_options.h"

namespace shardpress {

/// A job's ranks, which may only be planned.
struct Ranks {
  const Processor& processor;
  int threads;
  /// The host of each rank.
  std::vector<std::string> hosts;
  /// The count of groups, if the user has chosen one.
  std::optional<int> groups;
  /// The most that any rank needs, given what one of them does. If null, each is worked out here.
  std::function<MemoryEstimate(const std::function<MemoryEstimate(int rank)>&)> most;

  [[nodiscard]] int size() const { return static_cast<int>(hosts.size()); }
};

/// The passes over the whole model besides the walk, in their order. All but the last decide what
/// the walk is given.
enum class WholePass : std::uint8_t { kGeneration, kExpertScores, kSizeSurvey, kQuality };
constexpr std::array<std::string_view, 4> kWholePassNames{"generate", "score", "survey", "eval"};

struct Arrangement {
  int groups = 1;
  /// Its pools are the walk's, and its figures are the most of any pass.
  MemoryPlan memory_plan;
  std::map<WholePass, MemoryPools> pass_pools;
};

/// What a job needs of its ranks and its disks. `compress` and `plan` both ask this, and so come to
/// the same verdict.
class JobResources {
 public:
  /// `sizes` is given while a size's survey is still to come.
  JobResources(const Job& job, const StoredModel& model, const Plan& plan,
               const Processor& processor, const SizeOptions* sizes = nullptr);
  JobResources(const JobResources&) = delete;
  JobResources& operator=(const JobResources&) = delete;

  [[nodiscard]] Precision precision() const { return precision_; }
  /// Null if the job streams.
  [[nodiscard]] const WalkShape* walk() const { return walk_ ? &*walk_ : nullptr; }

  /// What one of the passes besides the walk takes of a rank, among so many in so many groups.
  using CostOfPass = std::function<PassCost(int rank, int ranks, int groups, WaveShape wave)>;
  [[nodiscard]] const std::map<WholePass, CostOfPass>& passes() const { return passes_; }

  /// Unless the user has chosen, there is a group for each node, or fewer if only those fit. The
  /// CPU may get more.
  [[nodiscard]] Arrangement arrange(const Ranks& ranks, const Budget& budget) const;

  /// The bytes of the output with its records.
  [[nodiscard]] Index disk_bytes() const;
  /// What the output's disk now has free, beyond all that the job has yet to write there.
  [[nodiscard]] Index spare_bytes(int ranks, const Path& scratch, Index scratch_bytes) const;
  /// Throws `InputError` unless there is room for what the ranks of `host` spill.
  void check_scratch(const Ranks& ranks, const std::string& host, const MemoryPlan& memory_plan,
                     Log& log) const;

 private:
  void add_passes(const Processor& processor, const SizeOptions* sizes);
  void add_quality_pass(const Processor& processor);
  /// The host's memory that is taken throughout.
  [[nodiscard]] Index steady_bytes(const Ranks& ranks) const;
  [[nodiscard]] MemoryPlan plan_walk(const Ranks& ranks, int groups, const Budget& budget) const;
  [[nodiscard]] Arrangement arrange_in(const Ranks& ranks, int groups, const Budget& budget) const;

  const Job& job_;
  const StoredModel& model_;
  const Plan& plan_;
  Precision precision_;
  CalibrationBatches batches_;
  std::optional<WalkShape> walk_;
  /// The method for the layers that are compressed without data.
  std::optional<Method> streamed_;
  std::map<WholePass, CostOfPass> passes_;
};

/// Throws `InputError` unless that many groups can be formed.
void check_groups(std::optional<int> groups, int ranks);

/// Throws `InputError` if the job's output folder is not ours to write. Changes nothing. An output
/// that may be this job's own passes, and is left to `Resumption`.
void check_output(const Job& job, const StoredModel& model, bool overwrite);

/// Where activations spill unless the user names a folder.
[[nodiscard]] Path default_scratch(const Job& job);

}  // namespace shardpress
