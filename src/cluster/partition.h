#pragma once

#include <vector>

#include "base/range.h"

namespace shardpress {

/// The rows of a matrix, cut into tiles. Each rank owns consecutive tiles, in rank order.
///
/// Tile boundaries never depend on the number of ranks, so neither does anything computed a tile
/// at a time. Only the last tile can be partial. A rank may own nothing.
class Partition {
 public:
  /// If the tiles do not divide evenly, ranks from `first_extra` on (wrapping around) get one more.
  /// To balance matrices that are used together, pass the number of tiles in the earlier ones.
  Partition(Index rows, Index tile, int ranks, Index first_extra = 0) : tile_(tile), bounds_{0} {
    const Index tiles = ceil_div(rows, tile);
    for (int rank = 0; rank < ranks; ++rank) {
      const Index turn = (rank + ranks - first_extra % ranks) % ranks;
      const Index share = tiles / ranks + (turn < tiles % ranks ? 1 : 0);
      bounds_.push_back(std::min(rows, bounds_.back() + share * tile));
    }
  }

  [[nodiscard]] Range of(int rank) const { return {bounds_[rank], bounds_[rank + 1]}; }
  [[nodiscard]] Index rows() const { return bounds_.back(); }
  [[nodiscard]] Index tile() const { return tile_; }
  [[nodiscard]] Index tiles() const { return ceil_div(rows(), tile_); }

 private:
  Index tile_;
  std::vector<Index> bounds_;
};

}  // namespace shardpress
