#pragma once

// The probes of a size survey, and their way through the model.

#include <deque>
#include <map>
#include <optional>
#include <string>
#include <vector>

#include "calibrate/size_survey.h"
#include "runtime/head.h"
#include "runtime/mixture.h"
#include "runtime/walk.h"

namespace shardpress {

struct SizeProbe {
  /// The sets that it changes. They are of one kind, and in neighbouring blocks.
  std::vector<std::size_t> sets;
  /// It moves their weights this many times the way from the quantized to the dense ones.
  float reach = 1;
};

/// One for each set, until there are so many that neighbouring blocks share theirs. The survey's
/// work therefore grows with the model's size alone.
[[nodiscard]] std::vector<SizeProbe> plan_probes(const SizeSurvey& survey);

/// Takes the baseline and the probes through a model's blocks, which must come in order, with their
/// weights quantized. All but `through_expert` is collective.
class ProbeWalk {
 public:
  /// `batches` are this group's.
  ProbeWalk(Worker worker, const SizeSurvey& survey, const std::vector<SizeProbe>& probes,
            CalibrationBatches batches, MemoryPools& pools);

  /// Starts the probes whose first set is in this block, as copies of the baseline.
  void enter(const BlockSpec& block);
  void walk(Block& block, Stage stage);
  [[nodiscard]] std::vector<Flow> flows(const BlockSpec& block);
  /// The job's last tokens must be those of `flows`.
  void through_expert(const ExpertJob& job) const;
  /// Each probe's mean KL from the baseline. `head_block` is null if the head stays dense.
  [[nodiscard]] std::vector<double> finish(const Block* head_block);

  [[nodiscard]] static PassCost cost(const Load& load, const SizeSurvey& survey, Index probes,
                                     WaveShape wave);

 private:
  struct ProbeTrack {
    /// Nothing for the baseline.
    std::optional<std::size_t> probe;
    Track track;
  };

  /// Layers, with the quantized weights that they are to get back.
  using Swapped = std::vector<std::pair<Linear*, Buffer<float>>>;

  /// Gives the probe's layers among these their moved weights.
  [[nodiscard]] Swapped move_layers(Backend& device, std::optional<std::size_t> probe,
                                    std::span<std::vector<Linear>> sites) const;
  static void restore(Swapped swapped);
  [[nodiscard]] bool moves(std::optional<std::size_t> probe, const Linear& linear) const;
  [[nodiscard]] std::optional<std::size_t> probe_of(const std::string& module) const;
  [[nodiscard]] Buffer<float> moved_weights(Backend& device, const Linear& linear) const;
  void start(std::optional<std::size_t> probe, ActivationStore residual);

  Worker worker_;
  const StoredModel& model_;
  const std::vector<SizeProbe>& probes_;
  CalibrationBatches batches_;
  MemoryPools& pools_;
  std::map<std::string, std::size_t> probe_by_module_;
  BlockExecutor executor_;
  /// The baseline, and the probes that have started.
  std::deque<ProbeTrack> tracks_;
};

}  // namespace shardpress
