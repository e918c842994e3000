#include "runtime/sharding.h"

namespace shardpress {

Partition Sharding::vocabulary() const {
  // Tall tiles, because scoring sends a summary for each tile and token.
  const Index tile = round_up(ceil_div(model_.vocabulary, 64), kRowAlignment);
  return {model_.vocabulary, std::min<Index>(tile, 1024), ranks_};
}

std::vector<Partition> Sharding::linears(const BlockSpec& block, const Site& site) const {
  std::vector<Partition> partitions;
  Index tiles_before = 0;
  for (const LinearSpec& linear : site.linears) {
    // Equal tiles waste least in the solvers, which pad the last.
    const Index even = round_up(
        ceil_div(linear.rows, ceil_div(linear.rows, tile_sizes_.expert_rows)), kRowAlignment);
    partitions.emplace_back(linear.rows, block.is_expert ? even : tile_sizes_.tile_rows, ranks_,
                            tiles_before);
    // Gate and up are multiplied together, so they must be sharded alike.
    if (!std::holds_alternative<ActivationOp>(site.then)) tiles_before += partitions.back().tiles();
  }
  return partitions;
}

Completion fetch_rows(Worker worker, const Partition& owners, Operand own,
                      const std::function<Range(int)>& wanted, Operand into) {
  const int rank = worker.cluster.rank();
  const auto outgoing = [&](int peer) {
    return own.row_range(owners.of(rank).overlap(wanted(peer)).shifted(-owners.of(rank).begin));
  };
  const auto incoming = [&](int peer) {
    return into.row_range(wanted(rank).overlap(owners.of(peer)).shifted(-wanted(rank).begin));
  };
  Messages messages;
  for (int peer = 0; peer < worker.cluster.size(); ++peer) {
    if (peer == rank) continue;
    messages.sends.push_back({peer, outgoing(peer).bytes()});
    messages.receives.push_back({peer, incoming(peer).bytes()});
  }
  Completion completion = worker.exchange(messages);
  worker.device.copy(outgoing(rank).bytes(), incoming(rank).data);
  return completion;
}

Completion all_gather_rows(Worker worker, const Partition& owners, Operand own, Operand into) {
  return fetch_rows(
      worker, owners, own, [&](int /*rank*/) { return Range{0, owners.rows()}; }, into);
}

void add_tile_gemms(Operand weights, Operand input, Matrix outputs, Index tile, float beta,
                    std::vector<Gemm>& gemms) {
  for_each_piece({0, weights.rows}, tile, [&](Range rows) {
    gemms.push_back(
        {.a = weights.row_range(rows), .b = input, .c = outputs.row_range(rows), .beta = beta});
  });
}

}  // namespace shardpress
