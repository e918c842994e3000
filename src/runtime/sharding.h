#pragma once

#include <functional>
#include <vector>

#include "cluster/partition.h"
#include "device/backend.h"
#include "models/architecture.h"

namespace shardpress {

/// Rows that start at multiples of this, in a `padded_view`, are aligned alike on every rank.
constexpr Index kRowAlignment = 16;

/// A rank's place in a job that may only be planned.
struct RankPosition {
  const Processor& processor;
  Precision precision;
  /// Within its group.
  int rank = 0;
  int ranks = 1;
  int group = 0;
  int groups = 1;

  [[nodiscard]] static RankPosition of(Worker worker) {
    return {worker.device,         worker.precision, worker.cluster.rank(),
            worker.cluster.size(), worker.group(),   worker.groups()};
  }
  /// Where it works on an expert.
  [[nodiscard]] RankPosition alone() const { return {processor, precision}; }
};

/// Who owns which rows of a model's weights and activations, within a group.
class Sharding {
 public:
  Sharding(const RankPosition& position, const Architecture& model)
      : model_(model),
        ranks_(position.ranks),
        tile_sizes_(position.processor.tile_sizes(model.hidden)) {}
  Sharding(Worker worker, const Architecture& model) : Sharding(RankPosition::of(worker), model) {}

  [[nodiscard]] const TileSizes& tile_sizes() const { return tile_sizes_; }
  [[nodiscard]] Partition residual() const;
  /// Attention's output, a query head to a tile.
  [[nodiscard]] Partition heads() const;
  /// The rows of the embedding and of the output head.
  [[nodiscard]] Partition vocabulary() const;
  /// One for each of the site's layers.
  [[nodiscard]] std::vector<Partition> linears(const BlockSpec& block, Site site) const;
  /// The features that the site's layers read. After the cache's latent come those of the keys that
  /// turn.
  [[nodiscard]] Partition inputs(const BlockSpec& block, Site site) const;

  /// Calls `visit(site, linear, partition)` for each of a block's layers.
  template <class Visit>
  void for_each_linear(const BlockSpec& block, const Visit& visit) const {
    for (const Site site : block.sites()) {
      const std::vector<Partition> partitions = linears(block, site);
      for (std::size_t i = 0; i < partitions.size(); ++i) {
        visit(site, block.linears[site][i], partitions[i]);
      }
    }
  }

  /// The numbers of a rank's query heads, and of the key-value heads that those use.
  [[nodiscard]] Range query_heads(int rank) const;
  [[nodiscard]] Range shared_heads(int rank) const;

 private:
  const Architecture& model_;
  int ranks_;
  TileSizes tile_sizes_;
};

/// Collective. Starts bringing each rank the rows `wanted(rank)` of a matrix that is dealt out by
/// `owners`. `own` and `into` must have the same stride.
[[nodiscard]] Completion fetch_rows(Worker worker, const Partition& owners, Operand own,
                                    const std::function<Range(int)>& wanted, Operand into);

/// Collective. `fetch_rows` for all the rows.
[[nodiscard]] Completion all_gather_rows(Worker worker, const Partition& owners, Operand own,
                                         Operand into);

/// Adds the products, one to a tile, that compute `outputs = weights * input + beta * outputs`.
void add_tile_gemms(Operand weights, Operand input, Matrix outputs, Index tile, float beta,
                    std::vector<Gemm>& gemms);

}  // namespace shardpress
