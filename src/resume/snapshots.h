#pragma once

#include <functional>

#include "resume/journal.h"
#include "runtime/snapshot.h"

namespace shardpress {

/// Saves the activations between two blocks now and then, so that a resumed run need not take the
/// samples through all the finished blocks again. Only the latest snapshot is kept.
class Snapshots {
 public:
  /// `features` are this rank's. `spare_bytes` is the disk that the rest of the job does not need.
  Snapshots(Worker worker, Journal& journal, NamedStores stores, Range features,
            std::function<Index()> spare_bytes, Log& log);

  /// Collective. Fills the activation stores from the earlier runs' snapshot.
  void restore();
  /// Whether enough work has been done since the last snapshot, or the run is about to stop.
  [[nodiscard]] bool is_due(Index next_block, bool is_stopping) const;
  /// Collective. Takes a snapshot. A disk that cannot hold it gives only a warning.
  void save(Index next_block);

  [[nodiscard]] Index count() const { return count_; }
  [[nodiscard]] double seconds() const { return seconds_; }

 private:
  /// Returns what went wrong; empty if the snapshot has been recorded.
  [[nodiscard]] std::string take(Index next_block);
  void remove_all_but(const FileRecords& files) const;

  Worker worker_;
  const Cluster& all_;
  Journal& journal_;
  NamedStores stores_;
  Range features_;
  std::function<Index()> spare_bytes_;
  Log& log_;
  double work_per_cost_;
  /// This rank's bytes of one snapshot.
  Index bytes_ = 0;
  /// The seconds that a snapshot takes: a guess, until one has been timed.
  double cost_ = 0;
  Stopwatch since_last_;
  Index latest_block_ = 0;
  bool has_warned_ = false;
  Index count_ = 0;
  double seconds_ = 0;
};

}  // namespace shardpress
