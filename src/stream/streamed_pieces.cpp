#include "stream/streamed_pieces.h"

namespace shardpress {

std::vector<StreamedLayer> list_layers(const StreamedJob& job) {
  std::vector<StreamedLayer> layers;
  const std::vector<FusedSet>& sets = job.model.inventory().sets;
  for (std::size_t set = 0; set < sets.size(); ++set) {
    for (const LinearSpec& linear : sets[set].layers) {
      if (job.method.changes(linear.module)) layers.push_back({&linear, set});
    }
  }
  return layers;
}

std::map<std::string, const FusedTensor*> list_fused(const StreamedJob& job) {
  std::map<std::string, const FusedTensor*> tensors;
  for (const FusedMixture& mixture : job.model.logical().mixtures()) {
    for (const FusedTensor& fused : mixture.loadable) tensors.emplace(fused.name, &fused);
  }
  return tensors;
}

Index rows_per_piece(const Method& method, const LinearSpec& linear) {
  const Index step = linear.transposed ? linear.rows : independent_rows(method, linear);
  return std::min(linear.rows, std::max(step, kPieceWeights / linear.columns / step * step));
}

std::vector<const PlannedShard*> own_shards(const Cluster& cluster,
                                            const std::vector<const PlannedShard*>& shards) {
  std::vector<std::pair<Index, const PlannedShard*>> sized;
  for (const PlannedShard* shard : shards) {
    // Reading and writing cost about the same, and a computed byte takes as long as several.
    Index cost = 0;
    for (const PlannedTensor& tensor : shard->tensors) {
      cost += tensor.bytes() * (tensor.is_computed() ? 4 : 1);
    }
    sized.emplace_back(-cost, shard);
  }
  std::ranges::stable_sort(sized, {}, [](const auto& entry) { return entry.first; });
  std::vector<Index> loads(cluster.size());
  std::vector<const PlannedShard*> own;
  for (const auto& [negated_cost, shard] : sized) {
    const auto least = std::ranges::min_element(loads);
    *least += 1 - negated_cost;
    if (least - loads.begin() == cluster.rank()) own.push_back(shard);
  }
  std::ranges::sort(own, {}, &PlannedShard::number);
  return own;
}

std::vector<StreamedPiece> list_pieces(const StreamedJob& job,
                                       const std::vector<StreamedLayer>& layers,
                                       const std::vector<const PlannedShard*>& shards) {
  const std::map<std::string, const FusedTensor*> fused = list_fused(job);
  std::map<std::string, Index> unlisted;
  for (Index i = 0; i < std::ssize(layers); ++i) unlisted[layers[i].spec->weight()] = i;
  std::vector<StreamedPiece> pieces;
  const auto add = [&](StreamedPiece piece, Index size, Index step, Index weights_each) {
    for_each_piece({0, size}, step, [&](Range range) {
      piece.range = range;
      piece.weights = range.size() * weights_each;
      pieces.push_back(piece);
    });
  };
  const auto add_weight = [&](StreamedPiece piece, const std::string& name) {
    if (const auto layer = unlisted.extract(name)) {
      piece.layer = layer.mapped();
      const LinearSpec& linear = *layers[piece.layer].spec;
      add(piece, linear.rows, rows_per_piece(job.method, linear), linear.columns);
    } else if (piece.fused != nullptr) {
      piece.part = job.model.logical().find(name);
      add(piece, piece.part->elements(), round_up(kPieceWeights, piece.fused->part_columns()), 1);
    }
  };
  const auto add_tensor = [&](const PlannedShard* shard, const PlannedTensor& tensor) {
    StreamedPiece piece{shard, &tensor};
    if (!tensor.is_computed()) {
      for (const Range range : pieces_of(tensor.shape))
        pieces.push_back({shard, &tensor, -1, range, range.size()});
      if (tensor.bytes() == 0) pieces.push_back(piece);  // Its file may have no other piece.
    } else if (fused.contains(tensor.name)) {
      piece.fused = fused.at(tensor.name);
      for (const std::string& part : piece.fused->parts()) add_weight(piece, part);
    } else {
      add_weight(piece, tensor.whole);
    }
  };
  for (const PlannedShard* shard : shards) {
    for (const PlannedTensor& tensor : shard->tensors) add_tensor(shard, tensor);
  }
  return pieces;
}

}  // namespace shardpress
