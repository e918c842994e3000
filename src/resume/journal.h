#pragma once

#include <memory>
#include <mutex>
#include <optional>
#include <string>
#include <vector>

#include "io/record_log.h"
#include "resume/history.h"

namespace shardpress {

/// Where an unfinished output has its journal, snapshots and parts of kept files.
[[nodiscard]] Path journal_folder(const Path& output);
/// What a finished output keeps of its journal.
[[nodiscard]] Path kept_journal(const Path& output);
/// The files of records in `journal_folder`, in the order in which they count.
[[nodiscard]] std::vector<Path> journal_files(const Path& output);

enum class WithReads : bool { kNo, kYes };
/// Collective. Only rank 0 reads, and only its `files` count.
[[nodiscard]] History read_history(const Cluster& cluster, const std::vector<Path>& files,
                                   WithReads with_reads = WithReads::kNo);

/// Where a run's files are written, and where its shards go once they are committed.
struct JournalPlaces {
  Path output;
  Path temp_folder;
  Path shards;
};

/// The record of a run's finished work. Each rank adds to a file of its own.
class Journal {
 public:
  /// Collective. From now on, what is read of the model is noted.
  Journal(const Cluster& cluster, const StoredModel& model, JournalPlaces places, StartRecord start,
          History earlier);

  /// The work of earlier runs that has been checked, and can be used.
  [[nodiscard]] const History& earlier() const { return earlier_; }
  [[nodiscard]] History& earlier() { return earlier_; }
  [[nodiscard]] const JournalPlaces& places() const { return places_; }
  /// This run's number, from 1.
  [[nodiscard]] Index run() const { return run_; }

  /// Notes what is read of another opening of the source, which shards are then made from.
  void follow(const StoredModel& model);

  /// Takes a committed shard from the temporary folder. Any thread of any rank may call it.
  void keep(const PlannedShard& shard, const FileRecord& file, const Tallies& tallies = {});

  /// `keep` for a file that may rest on all that this rank has read so far.
  void keep_exported(const std::string& name, const FileRecord& file);

  /// Collective. Records the reads of a pass over the whole model, on which later work may rest.
  void note_all_reads();
  /// Collective. Each `add` appends a record, and takes its files from the temporary folder.
  void add(const AllocationRecord& allocation);
  void add(const DecisionRecord& decision);
  void add(const BlockSpec& spec, const BlockRecord& block);
  void add(const SnapshotRecord& snapshot);
  /// Collective. Leaves in the staged output what a later run needs to recognize it.
  void finish();

  /// This rank's seconds on the journal, on all its threads.
  [[nodiscard]] double seconds() const;

 private:
  /// Collective. Returns the record that tells a later run whether any of them has been lost.
  [[nodiscard]] std::string note_reads(const std::function<bool(const std::string&)>& is_wanted);
  void keep_with(const ShardRecord& shard,
                 const std::function<bool(const std::string&)>& is_source);
  void append(const std::vector<std::string>& records);
  /// Collective. Only rank 0's records count.
  void append_once(const std::vector<std::string>& records, const FileRecords& files = {});

  const Cluster& cluster_;
  const StoredModel* model_ = nullptr;
  JournalPlaces places_;
  std::string start_;
  History earlier_;
  Index run_ = 0;
  std::shared_ptr<ReadLedger> ledger_ = std::make_shared<ReadLedger>();
  mutable std::mutex mutex_;
  std::optional<RecordLog> log_;
  double seconds_ = 0;
};

}  // namespace shardpress
