#include "runtime/embedding.h"

#include <algorithm>
#include <cstring>
#include "device/kernels/kernel.h"
#include "runtime/sharding.h"

namespace shardpress {
namespace {

using Ids = std::vector<TokenId>;
using IdsOf = Ids (*)(const Batch&);

Index rows_embedded_at_once(const Architecture& model) {
  // About as many as a block has, which leaves the same memory free.
  constexpr Index kLeast = 2048;
  return std::max(kLeast, 2 * model.hidden);
}

Ids tokens_of(const Batch& batch) { return batch.tokens; }

Ids positions_of(const Batch& batch) {
  Ids positions;
  positions.reserve(batch.size());
  for (const Range sample : batch.samples) {
    for (TokenId position = 0; position < sample.size(); ++position)
      positions.push_back(static_cast<TokenId>(batch.position.value_or(position)));
  }
  return positions;
}

// The ids that the batches use, in order and each once.
Ids list_used(Batches batches, IdsOf ids_of, Index rows) {
  std::vector<bool> is_used(rows);
  for (const Batch& batch : batches) {
    for (const TokenId id : ids_of(batch)) is_used.at(id) = true;
  }
  Ids used;
  for (TokenId id = 0; id < rows; ++id) {
    if (is_used[id]) used.push_back(id);
  }
  return used;
}

// Each rank's features of these rows.
std::vector<std::vector<float>> read_slices(const StoredModel& model, const std::string& name,
                                            std::span<const TokenId> ids, const Partition& features,
                                            int ranks, const TableChange& change) {
  const Index width = features.rows();
  const Architecture& architecture = model.architecture();
  const float scale = name == architecture.embedding ? architecture.embedding_scale : 1;
  std::vector<std::vector<float>> slices(ranks);
  for (int rank = 0; rank < ranks; ++rank)
    slices[rank].reserve(ids.size() * features.of(rank).size());
  for (auto id = ids.begin(); id != ids.end();) {
    const Index first = *id;
    const auto end = std::ranges::lower_bound(ids, first + ceil_div(kTableFloatsPerRead, width));
    std::vector<float> values = model.read_rows(name, {first, *std::prev(end) + 1});
    auto used = values.begin();
    for (; id != end; ++id, used += width)
      std::memmove(&*used, &values[(*id - first) * width], width * sizeof(float));
    values.erase(used, values.end());
    if (change) change(values);
    for (auto row = values.begin(); row != values.end(); row += width) {
      for (float& value : std::span(row, width)) value *= scale;
      for (int rank = 0; rank < ranks; ++rank) {
        slices[rank].insert(slices[rank].end(), row + features.of(rank).begin,
                            row + features.of(rank).end);
      }
    }
  }
  return slices;
}

// Collective. This rank's features of these rows, and then a row of zeros.
Buffer<float> fetch_table(Worker worker, const StoredModel& model, const std::string& name,
                          std::span<const TokenId> ids, const TableChange& change) {
  const Cluster& cluster = worker.cluster;
  const Partition features = Sharding(worker, model.architecture()).residual();
  const Partition readers(std::ssize(ids), 1, cluster.size());
  const Range own = readers.of(cluster.rank());
  std::vector slices = cluster.agreed([&] {
    return read_slices(model, name, ids.subspan(own.begin, own.size()), features, cluster.size(),
                       change);
  });

  const Index width = features.of(cluster.rank()).size();
  std::vector<float> table((ids.size() + 1) * width);
  Messages messages;
  for (int peer = 0; peer < cluster.size(); ++peer) {
    const Range values = readers.of(peer).scaled(width);
    messages.sends.push_back({peer, std::as_writable_bytes(std::span(slices[peer]))});
    messages.receives.push_back(
        {peer, std::as_writable_bytes(std::span(table).subspan(values.begin, values.size()))});
  }
  cluster.exchange(messages)();
  slices.clear();
  return cluster.agreed([&] { return Buffer(worker.device, table); });
}

// Collective. Gives each token its row of a table, or adds that.
void look_up(Worker worker, const StoredModel& model, const TensorShape& table, IdsOf ids_of,
             bool add, ActivationStore& store, const TableChange& change = {}) {
  const Batches batches = store.batches();
  const Ids used = list_used(batches, ids_of, table.shape.front());
  const Index step = rows_embedded_at_once(model.architecture());
  // All groups make as many passes, since each has votes.
  const Index passes = worker.cluster.whole().max({ceil_div(std::ssize(used), step)}).front();
  for (Index pass = 0; pass < passes; ++pass, add = true) {
    const Index first = std::min(pass * step, std::ssize(used));
    const std::span ids = std::span(used).subspan(first, std::min(step, std::ssize(used) - first));
    const Buffer<float> values = fetch_table(worker, model, table.name, ids, change);
    // The ids of other passes get the row of zeros.
    Ids entry_of(table.shape.front(), static_cast<TokenId>(ids.size()));
    for (TokenId entry = 0; entry < std::ssize(ids); ++entry) entry_of[ids[entry]] = entry;
    for (Index batch = 0; batch < std::ssize(batches) && !ids.empty(); ++batch) {
      Ids entries = ids_of(batches[batch]);
      for (TokenId& entry : entries) entry = entry_of[entry];
      const Buffer on_device(worker.device, entries);
      const Matrix output =
          (add ? store.update(batch) : store.write(batch, store.features())).floats();
      worker.device.launch(LookUp{dense_view(values, std::ssize(ids) + 1, output.rows),
                                  on_device.data(), output, add});
    }
  }
}

}  // namespace

ActivationStore embed(Worker worker, const StoredModel& model, Batches batches,
                      ActivationPool& pool, const TableChange& change) {
  const Architecture& architecture = model.architecture();
  const Index features = Sharding(worker, architecture).residual().of(worker.cluster.rank()).size();
  ActivationStore store = worker.cluster.agreed(
      [&] { return ActivationStore(worker.device, batches, features, Precision::kFloat32, pool); });
  look_up(worker, model, {architecture.embedding, {architecture.vocabulary}}, tokens_of, false,
          store, change);
  if (architecture.position_embedding) {
    look_up(worker, model, {*architecture.position_embedding, {architecture.context}}, positions_of,
            true, store);
  }
  return store;
}

Index embedding_bytes(const Load& load) {
  const Architecture& model = load.model;
  const Index table = std::max(model.vocabulary, model.position_embedding ? load.widest : 0);
  const Index rows = std::min({table, load.tokens, rows_embedded_at_once(model)}) + 1;
  return (rows * load.own(load.sharding.residual()) + load.widest) * kFloatBytes;
}

}  // namespace shardpress
