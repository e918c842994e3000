#pragma once

// The journal's records, and what those of earlier runs add up to. docs/resuming.md has the format.

#include <map>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

#include "stream/streamed_compression.h"
#include "tensors/read_ledger.h"

namespace shardpress {

constexpr Index kJournalVersion = 1;

struct StartRecord {
  Index version = kJournalVersion;
  /// See `identity_of`.
  std::string identity;
  /// See `stamp_of`.
  std::string stamp;
  /// The program, processor and libraries.
  std::string maker;
  bool overwrites = false;
  /// The run's number, from 1.
  Index run = 0;
};

struct ShardRecord {
  std::string name;
  FileRecord file;
  /// What compressing its layers counted, if the shard was streamed.
  Tallies tallies;
  /// Release 0.2.0 wrote it. For a model known only by names, it chose other layers and fused sets.
  bool predates_sweep = false;
};

/// A decision: the sparsity of each module, and what choosing those warned of.
struct AllocationRecord {
  std::map<std::string, double> sparsities;
  std::vector<std::string> warnings;
};

/// Any other decision, as JSON under its name.
struct DecisionRecord {
  std::string name;
  std::string content;
};

/// A block that has been computed. It is finished once its shards are recorded too.
struct BlockRecord {
  Index number = 0;
  /// The outcomes of the block's layers and experts, by name. Their specs are null.
  std::vector<std::pair<std::string, LayerOutcome>> layers;
  std::vector<std::pair<std::string, ExpertOutcome>> experts;
  std::vector<std::string> warnings;
  /// The block's share of the files that the job keeps.
  FileRecords parts;
};

struct SnapshotRecord {
  /// The block that the activations are about to enter.
  Index block = 0;
  FileRecords files;
  std::map<std::string, Range> features;
};

/// How long the run's files of records were, by name. The records after it rest on those bytes.
struct LengthsRecord {
  std::map<std::string, Index> bytes;
};

/// Stands for records that were damaged.
struct GapRecord {};

[[nodiscard]] std::string encode(const StartRecord& start);
[[nodiscard]] std::string encode(const ShardRecord& shard);
[[nodiscard]] std::string encode(const AllocationRecord& allocation);
[[nodiscard]] std::string encode(const DecisionRecord& decision);
[[nodiscard]] std::string encode(const BlockRecord& block);
[[nodiscard]] std::string encode(const SnapshotRecord& snapshot);
[[nodiscard]] std::string encode(const LengthsRecord& lengths);
[[nodiscard]] std::string encode(GapRecord gap);
[[nodiscard]] std::vector<std::string> encode(const Reads& reads);

/// Records of reads are many, and are needed only if the source's files have been touched.
[[nodiscard]] bool is_of_reads(std::string_view record);
[[nodiscard]] bool is_of_lengths(std::string_view record);

struct History {
  /// The last run's start record.
  std::optional<StartRecord> start;
  std::map<std::string, ShardRecord> shards;
  std::optional<AllocationRecord> allocation;
  std::map<std::string, std::string> decisions;
  std::map<Index, BlockRecord> blocks;
  std::optional<SnapshotRecord> snapshot;
  Reads reads;
  LengthsRecord lengths;
  Index runs = 0;
  bool has_gaps = false;

  /// A later record replaces an earlier one of the same thing. One that makes no sense is a gap.
  void add(std::string_view record);

  [[nodiscard]] bool is_of_later_release() const {
    return start && start->version > kJournalVersion;
  }
  [[nodiscard]] bool has_work() const {
    return is_of_later_release() || !shards.empty() || !blocks.empty() || allocation ||
           !decisions.empty();
  }
};

struct BlockStep {
  Index block;
  /// The block is finished, and the samples only pass through it.
  bool is_replay = false;
  /// The activations first come from the snapshot.
  bool restores = false;

  friend bool operator==(const BlockStep&, const BlockStep&) = default;
};

/// The shortest way to compress the blocks that are not finished. Without samples, nothing need be
/// replayed. `snapshot` is the block that saved activations are about to enter.
[[nodiscard]] std::vector<BlockStep> plan_steps(const std::vector<bool>& is_finished,
                                                bool has_samples, std::optional<Index> snapshot);

}  // namespace shardpress
