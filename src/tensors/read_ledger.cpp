#include "tensors/read_ledger.h"

#include "base/checksum.h"
#include "base/log.h"

namespace shardpress {
namespace {

// Lengthens the last run if this one carries on from it.
void add(std::vector<ReadRun>& runs, const ReadRun& next) {
  if (!runs.empty() && runs.back().bytes == next.bytes) {
    ReadRun& last = runs.back();
    const Index step = last.count == 1 ? next.begin - last.begin : last.step;
    if (step > 0 && next.begin == last.begin + step * last.count &&
        (next.count == 1 || next.step == step)) {
      last = {last.begin, last.bytes, step, last.count + next.count, last.hash + next.hash};
      return;
    }
  }
  runs.push_back(next);
}

}  // namespace

std::uint64_t hash_of_read(Index offset, std::span<const std::byte> bytes) {
  return seeded_hash(bytes, offset);
}

namespace {
thread_local int unnoted_scopes = 0;
}  // namespace

UnnotedReads::UnnotedReads() { ++unnoted_scopes; }

UnnotedReads::~UnnotedReads() { --unnoted_scopes; }

void ReadLedger::note(const std::string& tensor, Index offset, std::span<const std::byte> bytes) {
  if (unnoted_scopes > 0) return;
  const Stopwatch watch;
  const ReadRun read{
      .begin = offset, .bytes = std::ssize(bytes), .hash = hash_of_read(offset, bytes)};
  const std::scoped_lock lock(mutex_);
  add(reads_[tensor], read);
  seconds_ += watch.seconds();
}

Reads ReadLedger::take(const std::function<bool(const std::string&)>& is_wanted) {
  const std::scoped_lock lock(mutex_);
  Reads taken;
  for (auto entry = reads_.begin(); entry != reads_.end();) {
    if (!is_wanted(entry->first)) {
      ++entry;
      continue;
    }
    // Threads read out of order, and some passes read twice.
    std::vector<ReadRun>& runs = entry->second;
    std::ranges::sort(runs);
    runs.erase(std::ranges::unique(runs).begin(), runs.end());
    std::vector<ReadRun>& merged = taken[entry->first];
    for (const ReadRun& run : runs) add(merged, run);
    entry = reads_.erase(entry);
  }
  return taken;
}

double ReadLedger::seconds() const {
  const std::scoped_lock lock(mutex_);
  return seconds_;
}

}  // namespace shardpress
