#pragma once

#include <optional>
#include <ranges>
#include <string>
#include <vector>

#include "base/log.h"
#include "calibrate/saved_statistics.h"
#include "checkpoint/stored_model.h"
#include "data/samples/samples.h"
#include "engine/loader_table.h"
#include "plan/source_card.h"
#include "recipe/job.h"
#include "runtime/generation.h"
#include "stream/streamed_compression.h"
#include "tensors/shard_plan.h"
#include "tensors/side_files.h"

namespace shardpress {

/// Everything about a run that is known before any weight is read. It is the same on every rank.
struct Plan {
  Method method;
  /// How the shards store quantized layers; never `kAuto`.
  Storage storage;
  /// Whether integers of under 8 bits are packed even beside integer activations.
  bool packs_all = false;
  std::optional<Samples> samples;
  /// Set while the model has yet to write its share of them.
  std::optional<Generation> generation;
  /// The number of samples that no fit sees.
  Index held_out = 0;
  /// The samples on which the output is compared with the source; none if it is not.
  std::vector<Sample> scored;
  /// Their lengths, which are all that a job has if it is planned without data.
  std::vector<Index> scored_lengths;
  /// Saved statistics, which stand in for samples.
  std::shared_ptr<const SavedStatistics> statistics;

  /// The shards of what lies outside the blocks, and then those of each block.
  std::vector<ShardGroup> shards;
  /// What the format's last pass writes. The shards, if any, are then only on the way to it.
  std::shared_ptr<const Exported> exported;
  SideFiles side_files;
  SourceCard source_card;
  /// What the table of loaders knows of the model. Only a plan with shards looks it up.
  ModelFacts facts;
  std::string config;
  /// The files that describe the shards beside config.json and the index, by name.
  std::map<std::string, std::string> descriptions;
  std::string resolved_job;
  EngineVerdicts engines;
  /// What the summary must tell the user, a sentence each.
  std::vector<std::string> notes;
  /// As JSON, what a run's decisions add to the report, by key.
  std::map<std::string, std::string> findings;
  /// As JSON, the survey of `target_size`, which is kept with the statistics.
  std::string size_survey;

  [[nodiscard]] Dialect dialect() const;
  /// How a module is stored; as a plain weight if absent.
  [[nodiscard]] std::optional<QuantizedLayout> layout_of(const std::string& module) const;
  /// The job that streams these groups of shards with the method `applied`.
  [[nodiscard]] StreamedJob as_streamed(const StoredModel& model, const Method& applied,
                                        const std::vector<ShardGroup>& groups) const {
    return {model, applied, groups,
            [this](const std::string& module) { return layout_of(module); }};
  }
  [[nodiscard]] auto all_shards() const { return shards | std::views::join; }
  /// The bytes of the shards' tensors.
  [[nodiscard]] Index shard_bytes() const;
  /// The bytes of the output's files of weights, with their headers.
  [[nodiscard]] Index file_bytes() const;
  /// The bytes of the output's tensors.
  [[nodiscard]] Index tensor_bytes() const {
    return exported ? exported->tensor_bytes() : shard_bytes();
  }
  /// The bytes that the shards hold of a layer that the method changes.
  [[nodiscard]] Index stored_bytes(const StoredModel& model, const LinearSpec& linear) const;
  [[nodiscard]] std::span<const Sample> calibration_rows() const;
  [[nodiscard]] Index calibration_tokens() const;
  /// The calibration tokens that are not held out.
  [[nodiscard]] Index fitted_tokens() const;
  /// Every file of the output, outside the run's own folder.
  [[nodiscard]] std::vector<std::string> file_names() const;
};

/// The part of `make_plan` that lays out the files of weights, and needs no data.
[[nodiscard]] Plan plan_files_of(const Job& job, const StoredModel& model, Log& log);
/// That without any last pass.
[[nodiscard]] Plan plan_shards_of(const Job& job, const StoredModel& model, Log& log);

/// Collective. Refuses whatever headers, config, job and data reveal. Only rank 0 reads the data.
[[nodiscard]] Plan make_plan(const Cluster& cluster, const Job& job, const StoredModel& model,
                             Log& log);

}  // namespace shardpress
