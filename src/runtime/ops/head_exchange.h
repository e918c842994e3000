// Layers are sharded by tile, and attention and scans by head, so rows travel in between.
#pragma once

#include <array>

#include "runtime/ops/op.h"

namespace shardpress {

/// One input of an op, and which of its rows each rank needs.
struct Feed {
  RowSource source;
  std::vector<Range> wanted;

  /// Each rank needs all rows.
  [[nodiscard]] static Feed whole(const RowSource& source, int ranks);
  /// The source has `heads` equal runs of rows, and each rank needs those that its share of
  /// `readers` heads reads.
  [[nodiscard]] static Feed by_head(const RowSource& source, Index heads, Index readers, int ranks);
};

/// Brings each rank its rows of an op's inputs. One batch travels while the one before is worked
/// on.
class HeadExchange {
 public:
  HeadExchange(const SitePass& pass, const ShardedSite& site, std::vector<Feed> feeds);

  /// Collective. Projects each batch, and calls `work` with its number once its rows have arrived.
  void for_each_batch(const std::function<void(Index)>& work);
  /// This rank's rows of a feed in the batch that is worked on, which may be changed.
  [[nodiscard]] Matrix received(std::size_t feed) const { return rows_of(feed, current_); }
  [[nodiscard]] Range wanted(std::size_t feed) const { return feeds_[feed].wanted[rank_]; }

  [[nodiscard]] static Cost cost(const Load& load, const ShardedSite& site,
                                 const std::vector<Feed>& feeds);

 private:
  /// Where a rank's rows lie in a slot: those that it sends, and then those that it receives.
  struct Layout {
    Layout(const ShardedSite& site, const std::vector<Feed>& feeds);

    std::vector<Range> layers;
    std::map<ValueId, Range> values;
    std::vector<Range> received;
    /// For each feed. One that does not travel is received where its layer was written.
    std::vector<bool> travels;
    Index sent_rows = 0;
    Index rows = 0;
  };
  struct Slot {
    Buffer<float> memory;
    std::vector<Completion> transfers;
  };

  void send(const SiteBatch& batch);
  [[nodiscard]] Matrix view(Range rows, Index batch) const;
  [[nodiscard]] Matrix rows_of(std::size_t feed, Index batch) const {
    return view(layout_.received[feed], batch);
  }

  const SitePass& pass_;
  const ShardedSite& site_;
  std::vector<Feed> feeds_;
  int rank_;
  Layout layout_;
  std::array<Slot, 2> slots_;
  Index current_ = 0;
};

}  // namespace shardpress
