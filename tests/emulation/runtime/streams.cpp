#include <chrono>
#include <memory>

#include "emulation/core/context.h"
#include "emulation/core/scheduler.h"
#include "emulation/runtime/pool.h"

using namespace emulation;

namespace {

using Time = std::chrono::steady_clock::time_point;

// An event holds its latest recording. One that was never recorded counts as complete.
struct Event {
  bool timed = true;
  Point point;
  History history;
  std::shared_ptr<Time> time;

  [[nodiscard]] int stream_id() const { return point.stream == nullptr ? 0 : point.stream->id; }
};

using Events = Handles<cudaEvent_t, Event>;

cudaError_t after_waiting(cudaError_t status) {
  release_pool_excess();
  return status;
}

}  // namespace

cudaError_t cudaDeviceSynchronize() {
  return on_device([] {
    trace("device_synchronize", 0);
    return after_waiting(synchronize_device());
  });
}

cudaError_t cudaDeviceGetStreamPriorityRange(int* leastPriority, int* greatestPriority) {
  return on_device([&] {
    if (leastPriority != nullptr) *leastPriority = 0;
    if (greatestPriority != nullptr) *greatestPriority = -5;
    return cudaSuccess;
  });
}

cudaError_t cudaStreamCreateWithFlags(cudaStream_t* pStream, unsigned flags) {
  return on_device([&] {
    require(flags <= cudaStreamNonBlocking, "a stream cannot have the flags {}", flags);
    *pStream = create_stream();
    return cudaSuccess;
  });
}

cudaError_t cudaStreamCreateWithPriority(cudaStream_t* pStream, unsigned flags, int /*priority*/) {
  return cudaStreamCreateWithFlags(pStream, flags);
}

cudaError_t cudaStreamDestroy(cudaStream_t stream) {
  return on_device([&] {
    destroy_stream(stream);
    return cudaSuccess;
  });
}

cudaError_t cudaStreamSynchronize(cudaStream_t stream) {
  return on_device([&] {
    Stream& queue = stream_of(stream, "cudaStreamSynchronize");
    trace("stream_synchronize", queue.id);
    return after_waiting(synchronize(queue.end(), queue.history));
  });
}

cudaError_t cudaStreamQuery(cudaStream_t stream) {
  return on_device([&] {
    Stream& queue = stream_of(stream, "cudaStreamQuery");
    trace("stream_query", queue.id);
    return query(queue.end(), queue.history);
  });
}

cudaError_t cudaStreamWaitEvent(cudaStream_t stream, cudaEvent_t event, unsigned flags) {
  return on_device([&] {
    require(flags == cudaEventWaitDefault, "cudaStreamWaitEvent cannot have the flags {}", flags);
    Stream& queue = stream_of(stream, "cudaStreamWaitEvent");
    const Event& awaited = Events::get(event, "cudaStreamWaitEvent");
    trace("event_wait", queue.id, "for={}", awaited.stream_id());
    ++counter("event_waits");
    queue.history.add(awaited.history);
    submit(queue, {.after = awaited.point});
    return cudaSuccess;
  });
}

cudaError_t cudaEventCreateWithFlags(cudaEvent_t* event, unsigned flags) {
  return on_device([&] {
    require(flags <= (cudaEventBlockingSync | cudaEventDisableTiming),
            "events with the flags {} are not emulated", flags);
    *event = Events::create({.timed = (flags & cudaEventDisableTiming) == 0});
    return cudaSuccess;
  });
}

cudaError_t cudaEventCreate(cudaEvent_t* event) {
  return cudaEventCreateWithFlags(event, cudaEventDefault);
}

cudaError_t cudaEventDestroy(cudaEvent_t event) {
  return on_device([&] {
    Events::destroy(event, "cudaEventDestroy");
    return cudaSuccess;
  });
}

cudaError_t cudaEventRecord(cudaEvent_t event, cudaStream_t stream) {
  return on_device([&] {
    Stream& queue = stream_of(stream, "cudaEventRecord");
    Event& recorded = Events::get(event, "cudaEventRecord");
    trace("event_record", queue.id);
    ++counter("event_records");
    recorded.time = std::make_shared<Time>();
    submit(queue, {.run = [time = recorded.time] { *time = Time::clock::now(); }});
    recorded.point = queue.end();
    recorded.history = queue.history;
    return cudaSuccess;
  });
}

cudaError_t cudaEventSynchronize(cudaEvent_t event) {
  return on_device([&] {
    const Event& awaited = Events::get(event, "cudaEventSynchronize");
    trace("event_synchronize", awaited.stream_id());
    return after_waiting(synchronize(awaited.point, awaited.history));
  });
}

cudaError_t cudaEventQuery(cudaEvent_t event) {
  return on_device([&] {
    const Event& asked = Events::get(event, "cudaEventQuery");
    trace("event_query", asked.stream_id());
    return query(asked.point, asked.history);
  });
}

cudaError_t cudaEventElapsedTime(float* ms, cudaEvent_t start, cudaEvent_t end) {
  return on_device([&] {
    const Event& first = Events::get(start, "cudaEventElapsedTime");
    const Event& second = Events::get(end, "cudaEventElapsedTime");
    for (const Event* event : {&first, &second}) {
      require(event->timed && event->time != nullptr,
              "cudaEventElapsedTime needs events that were recorded, with timing");
      if (event->point.stream->finished < event->point.count) return cudaErrorNotReady;
    }
    *ms = std::chrono::duration<float, std::milli>(*second.time - *first.time).count();
    return cudaSuccess;
  });
}
