#pragma once

// Sharing a pass over a checkpoint among ranks and threads.

#include <deque>
#include <future>
#include <vector>

#include "base/log.h"
#include "cluster/cluster.h"

namespace shardpress {

/// The ranks, threads and log of a pass that needs no back end.
struct HostContext {
  const Cluster& cluster;
  int threads;
  Log& log;
};

/// More threads would only hold more memory, since the disk is then the limit.
constexpr int kMostPipelineThreads = 8;

/// Calls `consume(produce(i))` for each `i` below `count`, in order, while threads produce the next
/// few. The first error in that order is the one thrown.
template <class Produce, class Consume>
void pipeline(Index count, int threads, const Produce& produce, const Consume& consume) {
  std::deque<std::future<decltype(produce(count))>> ahead;
  Index started = 0;
  const auto fill = [&] {
    while (started < count && std::ssize(ahead) < std::min(threads, kMostPipelineThreads)) {
      ahead.push_back(std::async(std::launch::async, [&, i = started++] { return produce(i); }));
    }
  };
  for (fill(); !ahead.empty();) {
    auto result = ahead.front().get();
    ahead.pop_front();
    fill();
    consume(std::move(result));
  }
}

/// A rank's run of tasks, given their sizes: the runs follow each other, and are about equally
/// large.
[[nodiscard]] Range share_of(const std::vector<Index>& sizes, int rank, int ranks);

/// Logs how far rank 0 is with its share, and the time left, once a pass has proved to be slow.
class PassProgress {
 public:
  PassProgress(Log& log, std::string what, Index total);

  /// Counts work done, and throws if the run has been asked to stop.
  void advance(Index amount);

 private:
  Log& log_;
  std::string what_;
  Index total_;
  std::shared_ptr<ProgressBar> bar_;
  Index done_ = 0;
  Stopwatch watch_;
  double last_report_ = 0;
};

/// Collective. Runs `task(i)` once for each size, on some rank, and gives every rank all the
/// results in order. They must be plain data.
template <class Task>
[[nodiscard]] auto share_out(const HostContext& context, const std::string& what,
                             const std::vector<Index>& sizes, const Task& task) {
  using Result = decltype(task(Index{0}));
  static_assert(std::is_trivially_copyable_v<Result>);
  const Range own = share_of(sizes, context.cluster.rank(), context.cluster.size());
  Index total = 0;
  for (Index i = own.begin; i < own.end; ++i) total += sizes[i];
  PassProgress progress(context.log, what, total);
  std::vector<Result> results;
  context.cluster.together([&] {
    pipeline(
        own.size(), context.threads, [&](Index i) { return task(own.begin + i); },
        [&](const Result& result) {
          progress.advance(sizes[own.begin + std::ssize(results)]);
          results.push_back(result);
        });
  });
  return context.cluster.concatenate(results);
}

/// Collective. `share_out` for the pieces of several items. `measure(item, piece)` runs for each
/// range of `pieces[item]`, and an item's results are merged with `add` in the order of its pieces,
/// so that floating-point sums do not depend on the ranks.
template <class Measure>
[[nodiscard]] auto measure_pieces(const HostContext& context, const std::string& what,
                                  const std::vector<std::vector<Range>>& pieces,
                                  const Measure& measure) {
  std::vector<std::pair<Index, Range>> tasks;
  std::vector<Index> sizes;
  for (Index item = 0; item < std::ssize(pieces); ++item) {
    for (const Range piece : pieces[item]) {
      tasks.emplace_back(item, piece);
      sizes.push_back(piece.size());
    }
  }
  const auto parts = share_out(context, what, sizes,
                               [&](Index i) { return measure(tasks[i].first, tasks[i].second); });
  std::remove_const_t<decltype(parts)> totals(pieces.size());
  for (std::size_t i = 0; i < tasks.size(); ++i) totals[tasks[i].first].add(parts[i]);
  return totals;
}

/// Collective. Throws unless all ranks give the same text, which describes what they see of
/// `where`.
void check_same_view(const Cluster& cluster, const std::string& where, const std::string& view);

}  // namespace shardpress
