#include "stream/work.h"

#include <fmt/format.h>

#include <numeric>

#include "base/progress_bar.h"
#include "base/strings.h"
#include "cluster/stop.h"

namespace shardpress {

Range share_of(const std::vector<Index>& sizes, int rank, int ranks) {
  const Index each = std::reduce(sizes.begin(), sizes.end()) / ranks + 1;
  Range own;
  Index before = 0;
  for (const Index size : sizes) {
    const Index owner = (before + size / 2) / each;
    own.begin += owner < rank ? 1 : 0;
    own.end += owner <= rank ? 1 : 0;
    before += size;
  }
  return own;
}

PassProgress::PassProgress(Log& log, std::string what, Index total)
    : log_(log), what_(std::move(what)), total_(total), bar_(log.progress_bar()) {
  if (bar_) bar_->set_step(what_);
}

void PassProgress::advance(Index amount) {
  constexpr double kSecondsBetweenReports = 5;
  stop_if_asked();
  done_ += amount;
  if (done_ == 0) return;
  const double elapsed = watch_.seconds();
  const double done = static_cast<double>(done_) / static_cast<double>(total_);
  const double left = elapsed * (1 - done) / done;
  if (bar_) bar_->advance(done, left);
  if (elapsed - last_report_ < kSecondsBetweenReports) return;
  last_report_ = elapsed;
  const std::string line =
      fmt::format("{}: {:.0f}%, {} left", what_, 100 * done, format_duration(left));
  bar_ ? log_.record(line) : log_.info(line);
}

void check_same_view(const Cluster& cluster, const std::string& where, const std::string& view) {
  cluster.require_equal(view, {where, "is not the same on all ranks",
                               "give every rank the same command, and files that all nodes share"});
}

}  // namespace shardpress
