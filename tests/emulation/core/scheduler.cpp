#include "emulation/core/scheduler.h"

#include <algorithm>
#include <chrono>
#include <random>
#include <thread>

#include "emulation/core/allocation.h"
#include "emulation/core/context.h"

namespace emulation {
namespace {

using StreamHandles = Handles<cudaStream_t, Stream*>;

// Destroyed streams stay, because their work goes on.
std::deque<Stream>& all_streams() { return permanent<std::deque<Stream>>(); }

Index random_below(Index limit) {
  static std::mt19937_64 generator(settings().seed * 1009 + launcher_rank());
  return static_cast<Index>(generator() % limit);
}

bool run_until(Point point) {
  while (point.stream != nullptr && point.stream->finished < point.count) {
    const Operation& next = point.stream->pending.front();
    if (!run_until(next.after)) return false;
    if (sticky_error() == cudaSuccess) {
      if (next.is_ready && !next.is_ready()) return false;
      open_device_memory();
      if (next.run) next.run();
    }
    point.stream->pending.pop_front();
    ++point.stream->finished;
  }
  return true;
}

void advance_some_stream() {
  Stream& stream = all_streams()[random_below(std::ssize(all_streams()))];
  advance({&stream, stream.finished + random_below(std::ssize(stream.pending) + 1)});
}

// Runs the newest stream first, so that work overtakes all that it was not told to wait for.
void advance_newest_first() {
  std::vector<Stream*> streams;
  for (Stream& stream : all_streams()) streams.push_back(&stream);
  std::ranges::sort(streams, std::greater(), &Stream::last_used);
  for (Stream* stream : streams) advance(stream->end());
}

// When some work is needed, also runs the other work that the chosen schedule starts early.
void run_ahead() {
  if (settings().schedule == Schedule::kEager) advance_newest_first();
  if (settings().schedule != Schedule::kRandom) return;
  for (std::size_t turn = 0; turn < 2 * all_streams().size(); ++turn) advance_some_stream();
}

}  // namespace

void History::add(Point point) {
  if (point.stream == nullptr) return;
  if (std::ssize(counts_) <= point.stream->id) counts_.resize(point.stream->id + 1);
  counts_[point.stream->id] = std::max(counts_[point.stream->id], point.count);
}

void History::add(const History& other) {
  counts_.resize(std::max(counts_.size(), other.counts_.size()));
  for (std::size_t id = 0; id < other.counts_.size(); ++id) {
    counts_[id] = std::max(counts_[id], other.counts_[id]);
  }
}

bool History::includes(Point point) const {
  if (point.stream == nullptr) return true;
  return point.stream->id < std::ssize(counts_) && counts_[point.stream->id] >= point.count;
}

bool Stream::follows(Point point) const {
  return history.includes(point) || host_history().includes(point);
}

History& host_history() { return permanent<History>(); }

cudaStream_t create_stream() {
  Stream& stream = all_streams().emplace_back();
  stream.id = static_cast<int>(all_streams().size());
  stream.device = current_device();
  return StreamHandles::create(&stream);
}

void destroy_stream(cudaStream_t handle) {
  advance(stream_of(handle, "cudaStreamDestroy").end());
  StreamHandles::destroy(handle, "cudaStreamDestroy");
}

Stream& stream_of(cudaStream_t handle, std::string_view call) {
  require(handle != nullptr && handle != cudaStreamLegacy && handle != cudaStreamPerThread,
          "{} uses the default stream", call);
  Stream& stream = *StreamHandles::get(handle, call);
  require(stream.device == current_device(), "{} uses a stream of device {} on device {}", call,
          stream.device, current_device());
  return stream;
}

void submit(Stream& stream, Operation operation) {
  static Index submitted = 0;
  stream.pending.push_back(std::move(operation));
  stream.history.add(stream.end());
  stream.last_used = ++submitted;
  if (settings().schedule == Schedule::kRandom && random_below(8) == 0) advance_some_stream();
}

void submit_work(Stream& stream, std::function<void()> work) {
  submit(stream, {.run = settings().dry_run ? nullptr : std::move(work)});
}

bool advance(Point point) {
  const bool reached = run_until(point);
  close_device_memory();
  return reached;
}

void finish(Point point) {
  run_ahead();
  for (Index attempt = 0; !advance(point); ++attempt) {
    if (attempt < 1000) {
      std::this_thread::yield();
    } else {
      std::this_thread::sleep_for(std::chrono::microseconds(100));
    }
  }
}

cudaError_t synchronize(Point point, const History& history) {
  ++counter("synchronizations");
  finish(point);
  host_history().add(history);
  return sticky_error();
}

cudaError_t synchronize_device() {
  ++counter("synchronizations");
  advance_newest_first();
  for (Stream& stream : all_streams()) {
    finish(stream.end());
    host_history().add(stream.history);
  }
  return sticky_error();
}

cudaError_t query(Point point, const History& history) {
  ++counter("queries");
  if (point.stream != nullptr && point.stream->finished < point.count) {
    const bool asked_before = point.stream->queried >= point.count;
    point.stream->queried = std::max(point.stream->queried, point.count);
    if (!asked_before) return cudaErrorNotReady;
    run_ahead();
    if (!advance(point)) return cudaErrorNotReady;
  }
  host_history().add(history);
  return sticky_error();
}

}  // namespace emulation
