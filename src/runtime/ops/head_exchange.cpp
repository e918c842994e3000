#include "runtime/ops/head_exchange.h"

#include <utility>

#include "device/kernels/kernel.h"

namespace shardpress {
namespace {

// Where some of a source's rows lie in its layer or value.
std::vector<Range> runs_of(const RowSource& source, Range rows) {
  if (source.run == 0) return {rows.shifted(source.first)};
  std::vector<Range> runs;
  for (Index run = rows.begin / source.run; run * source.run < rows.end; ++run) {
    const Range own = rows.overlap(Range{run, run + 1}.scaled(source.run));
    runs.push_back(own.shifted(source.first + run * (source.step - source.run)));
  }
  return runs;
}

// The rows of a feed that this rank gets from others.
Index foreign_rows(const ShardedSite& site, const Feed& feed) {
  const RowSource& source = feed.source;
  if (!source.exists()) return 0;
  const int rank = site.sharding.rank();
  const Range own =
      (source.value ? site.stored.at(*source.value) : site.layers[source.layer]).of(rank);
  Index rows = 0;
  for (const Range run : runs_of(source, feed.wanted[rank]))
    rows += run.size() - run.overlap(own).size();
  return rows;
}

// Whether every rank wants just its own rows of a layer that no other feed reads.
bool stays_in_place(const ShardedSite& site, const std::vector<Feed>& feeds, const Feed& feed) {
  const auto reads_layer = [&](const Feed& each) {
    return each.source.exists() && !each.source.value && each.source.layer == feed.source.layer;
  };
  if (!reads_layer(feed) || std::ranges::count_if(feeds, reads_layer) > 1) return false;
  for (int rank = 0; rank < site.sharding.ranks(); ++rank) {
    const Range own = site.layers[feed.source.layer].of(rank);
    if (runs_of(feed.source, feed.wanted[rank]) != std::vector{own}) return false;
  }
  return true;
}

}  // namespace

Feed Feed::whole(const RowSource& source, int ranks) {
  return {source, std::vector(ranks, Range{0, source.count})};
}

Feed Feed::by_head(const RowSource& source, Index heads, Index readers, int ranks) {
  Feed feed{source};
  const Partition shares(readers, 1, ranks);
  const Index group = readers / heads;
  for (int rank = 0; rank < ranks; ++rank) {
    const Range own = shares.of(rank);
    const Range read = own.empty() ? Range() : Range{own.begin / group, ceil_div(own.end, group)};
    feed.wanted.push_back(read.scaled(source.count / heads));
  }
  return feed;
}

HeadExchange::Layout::Layout(const ShardedSite& site, const std::vector<Feed>& feeds) {
  const int rank = site.sharding.rank();
  const auto place = [&](Index count) {
    return Range{0, count}.shifted(std::exchange(rows, rows + round_up(count, kRowAlignment)));
  };
  for (const Partition& layer : site.layers) layers.push_back(place(layer.of(rank).size()));
  for (const Feed& feed : feeds) {
    const std::optional<ValueId>& value = feed.source.value;
    if (value && !values.contains(*value))
      values[*value] = place(site.stored.at(*value).of(rank).size());
  }
  sent_rows = rows;
  for (const Feed& feed : feeds) {
    travels.push_back(feed.source.exists() && !stays_in_place(site, feeds, feed));
    received.push_back(travels.back() || !feed.source.exists() ? place(feed.wanted[rank].size())
                                                               : layers[feed.source.layer]);
  }
}

HeadExchange::HeadExchange(const SitePass& pass, const ShardedSite& site, std::vector<Feed> feeds)
    : pass_(pass),
      site_(site),
      feeds_(std::move(feeds)),
      rank_(pass.worker.cluster.rank()),
      layout_(site, feeds_) {
  for (Slot& slot : slots_)
    slot.memory = padded_buffer(pass.worker.device, layout_.rows, widest(pass.batches));
}

Matrix HeadExchange::view(Range rows, Index batch) const {
  return padded_view(slots_[batch % 2].memory, rows.end, pass_.batches[batch].size())
      .row_range(rows);
}

void HeadExchange::send(const SiteBatch& batch) {
  std::vector<Matrix> layers;
  layers.reserve(layout_.layers.size());
  for (const Range rows : layout_.layers) layers.push_back(view(rows, batch.number));
  batch.project(layers, 0);
  for (const auto& [value, rows] : layout_.values) {
    pass_.worker.device.launch(
        Combine{pass_.store(value).read(batch.number), {}, 0, view(rows, batch.number)});
  }
  for (std::size_t i = 0; i < feeds_.size(); ++i) {
    if (!layout_.travels[i]) continue;
    const RowSource& source = feeds_[i].source;
    slots_[batch.number % 2].transfers.push_back(fetch_runs(
        pass_.worker, source.value ? site_.stored.at(*source.value) : site_.layers[source.layer],
        source.value ? view(layout_.values.at(*source.value), batch.number) : layers[source.layer],
        [&](int rank) { return runs_of(source, feeds_[i].wanted[rank]); },
        rows_of(i, batch.number)));
  }
}

void HeadExchange::for_each_batch(const std::function<void(Index)>& work) {
  const auto finish = [&](Index batch) {
    if (batch < 0) return;
    current_ = batch;
    for (const Completion& wait : std::exchange(slots_[batch % 2].transfers, {})) wait();
    work(batch);
  };
  pass_.for_each_batch([&](const SiteBatch& batch) {
    send(batch);
    finish(batch.number - 1);
  });
  finish(std::ssize(pass_.batches) - 1);
}

Cost HeadExchange::cost(const Load& load, const ShardedSite& site, const std::vector<Feed>& feeds) {
  const Layout layout(site, feeds);
  const Index received = layout.rows - layout.sent_rows;
  Index foreign = 0;
  for (const Feed& feed : feeds) foreign += foreign_rows(site, feed);
  // As the size of an all-gather that would bring this rank as much.
  const int ranks = load.position.ranks;
  const double gathered = load.values(foreign * kFloatBytes) * ranks / std::max(ranks - 1, 1);
  return Cost{.held = load.floats(2 * layout.rows)}
      .add(Phase::kForward, Unit::kValues, load.values(received))
      .add(Phase::kForward, Unit::kGatheredBytes, gathered);
}

}  // namespace shardpress
