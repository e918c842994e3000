#include "runtime/sharding.h"

namespace shardpress {

Partition Sharding::vocabulary() const {
  // Tall tiles, because scoring sends a summary for each tile and token.
  const Index tile = round_up(ceil_div(model_.vocabulary, 64), kRowAlignment);
  return {model_.vocabulary, std::min<Index>(tile, 1024), ranks_};
}

std::vector<Partition> Sharding::linears(const BlockSpec& block, const Site& site) const {
  if (block.is_head) return {vocabulary()};
  std::vector<Partition> partitions;
  Index tiles_before = 0;
  for (const LinearSpec& linear : site.linears) {
    // Equal tiles waste least in the solvers, which pad the last.
    const Index even = round_up(
        ceil_div(linear.rows, ceil_div(linear.rows, tile_sizes_.expert_rows)), kRowAlignment);
    partitions.emplace_back(linear.rows, block.is_expert ? even : tile_sizes_.tile_for(linear.rows),
                            ranks_, tiles_before);
    // Gate and up are multiplied together, so they must be sharded alike.
    if (!std::holds_alternative<ActivationOp>(site.then)) tiles_before += partitions.back().tiles();
  }
  return partitions;
}

Completion fetch_runs(Worker worker, const Partition& owners, Operand own,
                      const std::function<std::vector<Range>(int)>& wanted, Operand into) {
  const int rank = worker.cluster.rank();
  const auto outgoing = [&](Range run) {
    return own.row_range(owners.of(rank).overlap(run).shifted(-owners.of(rank).begin));
  };
  const std::vector<Range> own_runs = wanted(rank);
  Messages messages;
  std::vector<std::pair<Operand, Operand>> copies;
  for (int peer = 0; peer < worker.cluster.size(); ++peer) {
    for (const Range run : peer == rank ? std::vector<Range>() : wanted(peer)) {
      if (!run.overlap(owners.of(rank)).empty())
        messages.sends.push_back({peer, outgoing(run).bytes()});
    }
    Index before = 0;
    for (const Range run : own_runs) {
      const Range rows = run.overlap(owners.of(peer)).shifted(before - run.begin);
      before += run.size();
      if (rows.empty()) continue;
      if (peer == rank) {
        copies.emplace_back(outgoing(run), into.row_range(rows));
      } else {
        messages.receives.push_back({peer, into.row_range(rows).bytes()});
      }
    }
  }
  Completion completion = worker.exchange(messages);
  for (const auto& [from, to] : copies) worker.device.copy(from.bytes(), to.data);
  return completion;
}

Completion fetch_rows(Worker worker, const Partition& owners, Operand own,
                      const std::function<Range(int)>& wanted, Operand into) {
  return fetch_runs(worker, owners, own, [&](int rank) { return std::vector{wanted(rank)}; }, into);
}

Completion all_gather_rows(Worker worker, const Partition& owners, Operand whole) {
  std::vector<Broadcast> shares;
  shares.reserve(worker.cluster.size());
  for (int rank = 0; rank < worker.cluster.size(); ++rank)
    shares.push_back({rank, whole.row_range(owners.of(rank).overlap({0, whole.rows})).bytes()});
  return worker.broadcast(std::move(shares));
}

Completion all_gather_rows(Worker worker, const Partition& owners, Operand own, Operand into) {
  const Range rows = owners.of(worker.cluster.rank());
  worker.device.copy(own.row_range({0, rows.size()}).bytes(), into.at(rows.begin));
  return all_gather_rows(worker, owners, into);
}

void add_tile_gemms(Operand weights, Operand input, Matrix outputs, Index tile, float beta,
                    std::vector<Gemm>& gemms) {
  for_each_piece({0, weights.rows}, tile, [&](Range rows) {
    gemms.push_back(
        {.a = weights.row_range(rows), .b = input, .c = outputs.row_range(rows), .beta = beta});
  });
}

}  // namespace shardpress
