#include "emulation/kernel/grid.h"

#include <algorithm>
#include <array>
#include <cstring>
#include <string>
#include <utility>
#include <vector>

#include "emulation/core/crash.h"
#include "emulation/core/report.h"
#include "emulation/kernel/fiber.h"

namespace emulation {

constinit Builtins builtins{};  // NOLINT(bugprone-throwing-static-initialization)

namespace {

constexpr int kMaxThreads = 1024;

enum class Reason { kReturn, kBlockBarrier, kWarpBarrier, kShuffle };

// Why and where a thread gave up its turn.
struct Stop {
  Reason reason = Reason::kReturn;
  Site site{"", 0};
};

// One pass over a warp, in which each lane runs until it stops.
struct Round {
  int first_thread = 0;
  int lanes = 0;
  int turn = 0;
  int lane = 0;
  int waiting = 0;
  Stop stop;
};

const KernelCall* current_call = nullptr;
bool in_reverse = false;
int thread_count = 0;
std::array<uint3, kMaxThreads> thread_indices;
// A thread keeps a fiber only while it waits, so those that never wait share one, as a plain loop.
std::array<Fiber*, kMaxThreads> waiting_on{};
std::vector<Fiber*> idle_fibers;
Fiber scheduler;
Fiber* running = nullptr;
constinit Round round;  // NOLINT(bugprone-throwing-static-initialization)
// Two sets of shuffle values: a lane may offer its next before another has fetched this one.
std::array<std::array<Offer, kWarpSize>, 2> offered;
int offer_set = 0;

std::string describe(const Stop& stop) {
  if (stop.reason == Reason::kReturn) return "have returned";
  return fmt::format("wait at {}:{}", stop.site.file, stop.site.line);
}

void require_same(const Stop& first, const Stop& second) {
  if (first.reason == second.reason && first.site.line == second.site.line &&
      (first.site.file == second.site.file ||
       std::strcmp(first.site.file, second.site.file) == 0)) {
    return;
  }
  fault("divergent barrier in kernel {}: some threads {}, and others {}", running_kernel(),
        describe(first), describe(second));
}

// Makes the next lane the running thread, and returns its number in the block.
int take_turn() {
  round.lane = in_reverse ? round.lanes - 1 - round.turn : round.turn;
  ++round.turn;
  const int thread = round.first_thread + round.lane;
  builtins.thread_index = thread_indices[thread];
  return thread;
}

void work();

// Gives the turn to the next lane, or after the last one to the scheduler.
void pass_turn() {
  Fiber* next = &scheduler;
  if (round.turn < round.lanes) {
    next = std::exchange(waiting_on[take_turn()], nullptr);
  }
  if (next == nullptr) {
    if (idle_fibers.empty()) idle_fibers.push_back(new Fiber(work));
    next = idle_fibers.back();
    idle_fibers.pop_back();
  }
  std::exchange(running, next)->switch_to(*next);
}

bool next_lane_is_new() {
  const int lane = in_reverse ? round.lanes - 1 - round.turn : round.turn;
  return round.turn < round.lanes && waiting_on[round.first_thread + lane] == nullptr;
}

void work() {
  for (;;) {
    current_call->run_thread();
    if (next_lane_is_new()) {
      take_turn();
      continue;
    }
    idle_fibers.push_back(running);
    pass_turn();
  }
}

void stop_at(const Stop& stop) {
  require(running != nullptr, "the host called a device function");
  if (round.waiting++ == 0) round.stop = stop;
  require_same(round.stop, stop);
  waiting_on[round.first_thread + round.lane] = running;
  pass_turn();
}

// Runs a warp until it returns or reaches a barrier of the whole block.
Stop run_warp(int warp, bool& waited) {
  const int first = warp * kWarpSize;
  do {
    round = {.first_thread = first, .lanes = std::min(kWarpSize, thread_count - first)};
    offer_set ^= 1;
    pass_turn();
    if (round.waiting < round.lanes) require_same(round.stop, {});
    waited |= round.waiting > 0;
  } while (round.stop.reason == Reason::kWarpBarrier || round.stop.reason == Reason::kShuffle);
  return round.stop;
}

void require_full(unsigned mask) {
  if (mask != ~0U) fault("kernel {} uses a partial mask, which is not emulated", running_kernel());
}

}  // namespace

void wait_for_block(Site site) { stop_at({Reason::kBlockBarrier, site}); }

void wait_for_warp(unsigned mask, Site site) {
  require_full(mask);
  stop_at({Reason::kWarpBarrier, site});
}

const std::array<Offer, kWarpSize>& offer_in_warp(const Offer& own, Site site) {
  if (round.lanes < kWarpSize) fault("kernel {} needs a whole warp", running_kernel());
  auto& offers = offered[offer_set];
  offers[round.lane] = own;
  stop_at({Reason::kShuffle, site});
  return offers;
}

std::uint64_t exchange_in_warp(unsigned mask, std::uint64_t value, int source, Site site) {
  require_full(mask);
  if (source >= round.lanes) {
    fault("kernel {} shuffles from lane {} of a warp of {}", running_kernel(), source, round.lanes);
  }
  auto& values = offered[offer_set];
  values[round.lane][0] = value;
  stop_at({Reason::kShuffle, site});
  return values[source][0];
}

int lane_in_warp() { return round.lane; }
int thread_in_block() { return round.first_thread + round.lane; }

void begin_grid(const KernelCall& call, dim3 grid_size, dim3 block_size, bool reversed) {
  current_call = &call;
  in_reverse = reversed;
  builtins.grid_size = grid_size;
  builtins.block_size = block_size;
  thread_count = 0;
  for (unsigned z = 0; z < block_size.z; ++z) {
    for (unsigned y = 0; y < block_size.y; ++y) {
      for (unsigned x = 0; x < block_size.x; ++x) thread_indices[thread_count++] = {x, y, z};
    }
  }
}

bool run_block(uint3 index) {
  builtins.block_index = index;
  running = &scheduler;
  const int warps = (thread_count + kWarpSize - 1) / kWarpSize;
  bool waited = false;
  Stop first;
  do {
    for (int turn = 0; turn < warps; ++turn) {
      const Stop stop = run_warp(in_reverse ? warps - 1 - turn : turn, waited);
      if (turn == 0) first = stop;
      require_same(first, stop);
    }
  } while (first.reason == Reason::kBlockBarrier);
  running = nullptr;
  return waited;
}

}  // namespace emulation
