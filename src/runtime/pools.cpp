#include "runtime/pools.h"

#include <mutex>

namespace shardpress {
namespace {

std::mutex quota_mutex;

}  // namespace

Quota::Lease Quota::take(Index bytes) {
  const std::scoped_lock lock(quota_mutex);
  if (bytes > bytes_ - taken_) return {nullptr, {0}};
  taken_ += bytes;
  peak_ = std::max(peak_, taken_);
  return {this, {bytes}};
}

void Quota::GiveBack::operator()(Quota* quota) const noexcept {
  const std::scoped_lock lock(quota_mutex);
  quota->taken_ -= bytes;
}

}  // namespace shardpress
