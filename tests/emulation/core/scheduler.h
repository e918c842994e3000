#pragma once

// Streams, the order that the program has established between them, and when their work is done.

#include <cuda_runtime_api.h>

#include <deque>
#include <functional>
#include <string_view>
#include <vector>

#include "emulation/core/settings.h"

namespace emulation {

struct Stream;

/// The point on a stream that follows its first `count` operations. Without a stream, the past.
struct Point {
  Stream* stream = nullptr;
  Index count = 0;
};

/// What is guaranteed to have happened, under any schedule: a vector clock over the streams.
class History {
 public:
  void add(Point point);
  void add(const History& other);
  [[nodiscard]] bool includes(Point point) const;

 private:
  std::vector<Index> counts_;
};

struct Operation {
  std::function<void()> run;
  /// If set, the stream stalls until this returns true.
  std::function<bool()> is_ready;
  Point after;
};

struct Stream {
  int id = 0;
  int device = 0;
  std::deque<Operation> pending;
  Index finished = 0;
  /// The furthest count that the host has asked about.
  Index queried = 0;
  /// When the stream was last given work, relative to the other streams.
  Index last_used = 0;
  /// All work that is ordered before the stream's next operation.
  History history;

  [[nodiscard]] Point end() { return {this, finished + std::ssize(pending)}; }
  /// Whether work submitted now is sure to start after `point`.
  [[nodiscard]] bool follows(Point point) const;
};

[[nodiscard]] cudaStream_t create_stream();
void destroy_stream(cudaStream_t handle);
/// Faults on a default or destroyed stream, or one of another device.
[[nodiscard]] Stream& stream_of(cudaStream_t handle, std::string_view call);

void submit(Stream& stream, Operation operation);
/// Submits work on device memory, which a dry run leaves out.
void submit_work(Stream& stream, std::function<void()> work);

/// Does the work that `point` depends on, as far as possible without waiting for other ranks.
/// True if it was reached. Like `finish`, it gives the host no guarantee.
bool advance(Point point);
void finish(Point point);

/// What the host has waited for.
[[nodiscard]] History& host_history();

/// The host waits for `point`, which `history` precedes.
[[nodiscard]] cudaError_t synchronize(Point point, const History& history);
[[nodiscard]] cudaError_t synchronize_device();
/// Pending work is not ready when first asked about, and makes progress when asked again.
[[nodiscard]] cudaError_t query(Point point, const History& history);

}  // namespace emulation
