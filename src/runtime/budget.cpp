#include "runtime/budget.h"

#include <fmt/format.h>
#include <linux/magic.h>
#include <sys/vfs.h>
#include <unistd.h>
#include <array>
#include "base/strings.h"
#include "runtime/activation_store.h"

namespace shardpress {
namespace {

constexpr Index kMegabyte = 1'000'000;

std::array<Index*, 10> fields_of(MemoryEstimate& estimate) {
  return {&estimate.working,       &estimate.beside_wave,
          &estimate.samples.whole, &estimate.samples.slots,
          &estimate.wave,          &estimate.fullest_expert,
          &estimate.per_token,     &estimate.per_working_token,
          &estimate.host,          &estimate.start};
}

Index least_of_back_end(const MemoryEstimate& estimate) {
  return estimate.working + std::min(estimate.samples.whole, estimate.samples.slots);
}

Index most_of_back_end(const MemoryEstimate& estimate) {
  return estimate.samples.whole + std::max(estimate.working, estimate.beside_wave + estimate.wave);
}

std::optional<InputError> find_shortfall(const MemoryPlan& result, const Budget& budget) {
  const std::optional<DeviceMemory>& device = budget.device;
  if (device && result.least_device_memory > device->budget) {
    return InputError(
        "device memory",
        fmt::format("this job needs {} on each rank's GPU, and {} can be had",
                    format_bytes(result.least_device_memory), format_bytes(device->budget)),
        fmt::format("allow --device-memory {}MB on GPUs with that much free, spread the job over "
                    "more GPUs, or use --device cpu",
                    ceil_div(result.least_device_memory, kMegabyte)));
  }
  if (result.least_memory <= budget.memory.bytes) return std::nullopt;
  return InputError("memory",
                    fmt::format("this job needs {} on each rank, and has {} ({})",
                                format_bytes(result.least_memory),
                                format_bytes(budget.memory.bytes), budget.memory.reason),
                    fmt::format("allow --memory {}MB where there is that much, as with fewer ranks "
                                "on a node; `shardpress plan` gives the smallest allocation",
                                ceil_div(result.least_memory, kMegabyte)));
}

// `room` is of the back end's memory, and `host` of the host's if that is another.
void divide(const MemoryEstimate& estimate, Index room, Index host, MemoryPlan& result) {
  const StoreBytes& samples = estimate.samples;
  const bool all_fit = samples.whole + estimate.working <= room;
  const Index kept = all_fit ? samples.whole : room - estimate.working - samples.slots;
  const Index held = all_fit ? kept : kept + samples.slots;
  const Index wave = std::min(estimate.wave, room - held - estimate.beside_wave);
  // Up to a batch of each quota may stay unused.
  const Index spilled =
      all_fit
          ? 0
          : std::min(samples.whole, samples.whole - kept + samples.slots / ActivationStore::kSlots);
  result.on_host = std::min(spilled, host);
  result.on_disk =
      spilled <= host
          ? 0
          : std::min(samples.whole, spilled - host + samples.slots / ActivationStore::kSlots);
  // Pinned memory is kept for reuse, and a wave's sizes never come again.
  const Index wave_on_host = std::min(estimate.wave - wave, (host - result.on_host) / 2);
  result.scratch = result.on_disk + estimate.wave - wave - wave_on_host;
  result.most_scratch =
      result.scratch + std::max<Index>(0, estimate.fullest_expert - estimate.wave);
  result.peak_device_memory = held + std::max(estimate.working, estimate.beside_wave + wave);
  result.peak_memory = estimate.host + result.on_host + 2 * wave_on_host;
  result.pools.samples = {Quota(kept), Quota(result.on_host)};
  result.pools.experts = {Quota(wave), Quota(wave_on_host)};
  result.pools.load = {estimate.wave, estimate.per_token, estimate.per_working_token};
}

bool is_in_memory(const Path& folder) {
  struct statfs status{};
  return ::statfs(folder.c_str(), &status) == 0 && status.f_type == TMPFS_MAGIC;
}

}  // namespace

void MemoryEstimate::raise_to(const MemoryEstimate& other) {
  MemoryEstimate theirs = other;
  const std::array own = fields_of(*this);
  for (std::size_t i = 0; i < own.size(); ++i) *own[i] = std::max(*own[i], *fields_of(theirs)[i]);
}

MemoryEstimate& MemoryEstimate::operator+=(const MemoryEstimate& other) {
  MemoryEstimate theirs = other;
  theirs.per_token = theirs.per_working_token = 0;
  const std::array own = fields_of(*this);
  for (std::size_t i = 0; i < own.size(); ++i) *own[i] += *fields_of(theirs)[i];
  return *this;
}

MemoryEstimate most_of_ranks(const Cluster& cluster, const MemoryEstimate& own) {
  MemoryEstimate most;
  for (const MemoryEstimate& each : cluster.concatenate(std::vector{own})) most.raise_to(each);
  return most;
}

// Measured with Open MPI on shared memory, but for CUDA's libraries, which get an allowance.
Index resting_bytes(const Processor& processor, const StoredModel& model, Index tokens) {
  constexpr Index kProgram = 36 * kMegabyte;
  constexpr Index kCuda = 1500 * kMegabyte;
  // As samples, and in batches.
  constexpr Index kPerToken = 16;
  return kProgram + (processor.memory() ? kCuda : 0) + header_bytes(model) + kPerToken * tokens;
}

Index blas_bytes(const Processor& processor) {
  constexpr Index kKernels = 8 * kMegabyte;
  constexpr Index kPerThread = 2'500'000;
  return kKernels + kPerThread * processor.lanes();
}

Index header_bytes(const Path& folder, Index tensors) {
  // Each tensor has up to three copies of its file's path, and each of those holds the text whole
  // and again as a list of parts. The usual figure has room for a short path.
  constexpr Index kShortPathBytes = 256;
  const Index path_bytes = 2 * std::ssize(folder.native()) +
                           std::distance(folder.begin(), folder.end()) * Index{sizeof(Path)};
  return (kHeaderBytesPerTensor + 3 * std::max<Index>(path_bytes - kShortPathBytes, 0)) * tensors;
}

Index header_bytes(const StoredModel& model) {
  // Each matrix of fused experts is also a view, with a function that reads it.
  constexpr Index kPerView = 1400;
  const Index views = std::ranges::count_if(model.logical().tensors(), [](const auto& each) {
    return each.second.form == LogicalTensor::Form::kUnfused;
  });
  return header_bytes(model.source().checkpoint().folder(),
                      std::ssize(model.checkpoint().tensors())) +
         kPerView * views;
}

MemoryShare stated_memory(Index bytes) { return {bytes, "from --memory"}; }

Budget settle_budget(Worker worker, const BudgetRequest& request, const Path& default_scratch,
                     Log& log) {
  const Cluster& cluster = worker.cluster;
  const MemoryShare found = share_of_memory(cluster);
  const MemoryShare own = request.memory ? stated_memory(*request.memory) : found;
  const std::vector<Index> all = cluster.concatenate(std::vector{own.bytes});
  const auto least = std::ranges::min_element(all);
  Budget budget{{*least, cluster.gather_text(own.reason)[least - all.begin()]},
                request.scratch.empty() ? default_scratch : request.scratch};
  budget.lanes = std::ranges::min(cluster.concatenate(std::vector{worker.device.lanes()}));
  if (const std::optional<DeviceMemory> device = worker.device.memory()) {
    budget.device =
        std::ranges::min(cluster.concatenate(std::vector{*device}), {},
                         [](const DeviceMemory& each) { return each.budget - each.used; });
  }
  if (own.bytes / 10 * 9 > found.bytes) {
    log.info(fmt::format("--memory is more than a rank can count on: {} is {}",
                         format_bytes(found.bytes), found.reason));
  }
  cluster.together([&] {
    if (!request.scratch.empty()) check_scratch_folder(request.scratch, log);
  });
  return budget;
}

WaveShape wanted_wave(const Architecture& model, int ranks, const Budget& budget) {
  // Beyond this many weights, one expert keeps many threads busy by itself.
  constexpr Index kLargestSmall = Index{1} << 23;
  constexpr Index kWaves = 4;
  constexpr Index kMostPerRank = 8;
  const MixtureSpec* mixture = model.mixture();
  if (mixture == nullptr) return {};
  const Index share = ceil_div(std::ssize(mixture->experts), ranks);
  if (budget.device) {
    const Index lanes = std::min<Index>(share, budget.lanes);
    return {lanes, static_cast<int>(lanes)};
  }
  const int threads = budget.lanes;
  const Index weights = mixture->features() * mixture->experts.front().sites.back().columns();

  const Index lanes = weights <= kLargestSmall && share >= threads ? threads : 1;
  return {std::min(share, round_up(std::min(ceil_div(share, kWaves), kMostPerRank), lanes)),
          static_cast<int>(lanes)};
}

void MemoryPlan::cover(const MemoryPlan& other, const Budget& budget) {
  for (const auto figure :
       {&MemoryPlan::least_memory, &MemoryPlan::least_device_memory, &MemoryPlan::peak_memory,
        &MemoryPlan::peak_device_memory, &MemoryPlan::scratch, &MemoryPlan::most_scratch})
    this->*figure = std::max(this->*figure, other.*figure);
  shortfall = find_shortfall(*this, budget);
}

MemoryPlan plan_memory(const Budget& budget, WaveShape wanted,
                       const std::function<MemoryEstimate(WaveShape)>& estimate) {
  std::vector<std::pair<WaveShape, MemoryEstimate>> choices{{wanted, estimate(wanted)}};
  while (wanted.experts > 1) {
    wanted.experts /= 2;
    if (wanted.experts < wanted.lanes)
      wanted.lanes = budget.device ? static_cast<int>(wanted.experts) : 1;
    choices.emplace_back(wanted, estimate(wanted));
  }
  const std::optional<DeviceMemory>& device = budget.device;
  MemoryPlan result;
  const MemoryEstimate& least = choices.back().second;
  result.least_memory = std::max(least.start, least.host + (device ? 0 : least_of_back_end(least)));
  result.least_device_memory = device ? device->used + least_of_back_end(least) : 0;
  result.shortfall = find_shortfall(result, budget);
  if (result.shortfall) return result;

  const auto room = [&](const MemoryEstimate& each) {
    return device ? device->budget - device->used : budget.memory.bytes - each.host;
  };
  const auto first_with = [&](Index (*needed)(const MemoryEstimate&)) {
    return std::ranges::find_if(choices, [&](const auto& each) {
      return needed(each.second) <= room(each.second) && each.second.host <= budget.memory.bytes;
    });
  };
  // Small waves cost little while the samples are in memory, and much once they are not.
  auto choice = first_with(most_of_back_end);
  if (choice == choices.end()) choice = first_with(least_of_back_end);
  const MemoryEstimate& chosen = choice->second;
  divide(chosen, room(chosen), device ? budget.memory.bytes - chosen.host : 0, result);
  if (device) {
    result.peak_device_memory += device->used;
  } else {
    result.peak_memory += std::exchange(result.peak_device_memory, 0);
  }
  result.peak_memory = std::max(result.peak_memory, chosen.start);
  result.pools.wave = choice->first;
  result.pools.samples.scratch = result.pools.experts.scratch = budget.scratch;
  return result;
}

void check_scratch_space(const MemoryPlan& memory_plan, Index sharers, Index other_bytes,
                         Log& log) {
  if (memory_plan.most_scratch == 0) return;
  const Path& folder = memory_plan.pools.samples.scratch;
  const Index bytes = sharers * memory_plan.scratch + other_bytes;
  if (memory_plan.scratch > 0) {
    check_free_space(
        folder, bytes,
        fmt::format("{}the activations that do not fit in memory need",
                    other_bytes > 0 ? "the output and " : ""),
        "choose another folder with --scratch, raise --memory, or calibrate on fewer tokens");
  }
  const Index uneven = memory_plan.most_scratch - memory_plan.scratch;
  if (free_space(nearest_existing(folder)).value_or(bytes + uneven) >= bytes + uneven) return;
  log.warn(
      fmt::format("an expert that nearly all tokens go to would need {} more in {}, which is not "
                  "free; --scratch names another folder",
                  format_bytes(uneven), folder.string()));
}

void check_scratch_folder(const Path& folder, Log& log) {
  if (!std::filesystem::is_directory(folder) || ::access(folder.c_str(), W_OK) != 0) {
    throw InputError(folder, "is not a folder that can be written",
                     "create it on every node, or choose another with --scratch");
  }
  if (is_in_memory(folder))
    log.warn(folder.string() + " is held in memory, so what is put there frees none");
}

}  // namespace shardpress
