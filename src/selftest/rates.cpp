#include <fmt/format.h>

#include <cmath>

#include "base/strings.h"
#include "device/kernels/kernel.h"
#include "device/transfer.h"
#include "runtime/observers.h"
#include "runtime/sharding.h"
#include "selftest/checks.h"
#include "selftest/noise.h"

namespace shardpress::selftest {
namespace {

using Work = std::function<void()>;

constexpr int kTimings = 3;
// Work is repeated to fill this time, so that starting it counts for little.
constexpr double kShortestTiming = 0.02;
// Squares double in size until one takes this long.
constexpr double kLongEnough = 0.1;

double seconds_of(Backend& device, const Work& work, int repeats = 1) {
  const Mark start = device.mark();
  for (int i = 0; i < repeats; ++i) work();
  const Mark end = device.mark();
  end->wait();
  return std::max(end->seconds_since(*start), 1e-9) / repeats;
}

// The first run warms up.
double best_seconds(const Trial& trial, const Work& work) {
  seconds_of(trial.device, work);
  double best = seconds_of(trial.device, work);
  const int repeats = static_cast<int>(std::clamp(kShortestTiming / best, 1.0, 200.0));
  for (int i = 1; i < kTimings && !trial.quick; ++i) {
    best = std::min(best, seconds_of(trial.device, work, repeats));
  }
  return best;
}

double cube(Index size) { return std::pow(static_cast<double>(size), 3); }

// The best reading over squares of growing size, of which `matrices` must fit the budget.
Reading best_over_sizes(const Trial& trial, Index largest, Index matrices, double flops_per_cube,
                        const std::function<double(Index)>& seconds_for) {
  Reading best;
  for (Index size = trial.quick ? 128 : 512; size <= largest; size *= 2) {
    const double seconds = seconds_for(size);
    const double rate = flops_per_cube * cube(size) / seconds;
    if (rate > best.per_second) best = {rate, fmt::format("size {}", size)};
    if (trial.quick || seconds > kLongEnough) break;
    if (size < largest && matrices * padded_bytes(2 * size, 2 * size) > trial.free_bytes()) {
      best.shape += "; the budget allows none above " + std::to_string(size);
      break;
    }
  }
  return best;
}

double gemm_seconds(Trial& trial, Index size, Precision precision) {
  Backend& device = trial.device;
  const Noise a(trial, size, size, precision);
  const Noise b(trial, size, size, precision);
  const Buffer<float> c = padded_buffer(device, size, size);
  // A GPU is fastest with one GEMM. The CPU's threads each need their own.
  const Index piece = device.memory() ? size : 512;
  double best = INFINITY;
  for (const auto& [transpose_a, transpose_b] :
       {std::pair{false, false}, {false, true}, {true, false}}) {
    std::vector<Gemm> gemms;
    for (Index top = 0; top < size; top += piece) {
      const Range rows{top, std::min(size, top + piece)};
      gemms.push_back({transpose_a ? a.operand().column_range(rows) : a.operand().row_range(rows),
                       b.operand(), padded_view(c, size, size).row_range(rows), transpose_a,
                       transpose_b});
    }
    best = std::min(best, best_seconds(trial, [&] { device.gemm(gemms); }));
  }
  return best;
}

std::optional<Reading> measure_gemm(Trial& trial, Precision precision) {
  if (std::ranges::count(trial.product_precisions(), precision) == 0) return std::nullopt;
  return trial.cluster.agreed([&] {
    return best_over_sizes(trial, 16384, 3, 2,
                           [&](Index size) { return gemm_seconds(trial, size, precision); });
  });
}

std::optional<Reading> measure_tiles(Trial& trial) {
  const Workload load(trial);
  return trial.cluster.agreed([&] {
    const Precision precision = trial.device.fastest_precision();
    const Noise weights(trial, load.hidden, load.hidden, precision);
    const Noise input(trial, load.hidden, load.tokens, precision);
    const Buffer<float> outputs = padded_buffer(trial.device, load.hidden, load.tokens);
    std::vector<Gemm> gemms;
    add_tile_gemms(weights.operand(), input.operand(),
                   padded_view(outputs, load.hidden, load.tokens), load.tile_sizes.tile_rows, 0,
                   gemms);
    const double seconds = best_seconds(trial, [&] { trial.device.gemm(gemms); });
    return Reading{static_cast<double>(2 * load.hidden * load.hidden * load.tokens) / seconds,
                   fmt::format("{} of {} x {} x {} in {}", gemms.size(), load.tile_sizes.tile_rows,
                               load.hidden, load.tokens, name_of(precision))};
  });
}

// Counts the strips' own arithmetic, which is a little more than one triangle's.
std::optional<Reading> measure_hessian(Trial& trial) {
  const Workload load(trial);
  return trial.cluster.agreed([&] {
    const Precision precision = trial.device.fastest_precision();
    const StripShape shape(load.tile_sizes);
    const Index strip = shape.rows - shape.corner(shape.rows);
    const Noise input(trial, load.hidden, load.tokens, precision);
    const Cluster lone;
    HessianObserver observer({lone, trial.device}, load.hidden, shape);
    const double seconds = best_seconds(trial, [&] { observer.add(input.operand()); });
    return Reading{
        static_cast<double>(load.hidden * (load.hidden + strip) * load.tokens) / seconds,
        fmt::format("{} inputs, {} tokens in {}", load.hidden, load.tokens, name_of(precision))};
  });
}

double cholesky_seconds(Trial& trial, Index size) {
  Backend& device = trial.device;
  const Noise noise(trial, size, size);
  const Buffer<float> values = padded_buffer(device, size, size);
  const Matrix matrix = padded_view(values, size, size);
  const DeviceTable order = trial.array(trial.permutation(size), Element::kUint32);
  // No entry exceeds 3, so this diagonal dominates.
  const DeviceTable diagonal = trial.array({1, size, 3 * static_cast<double>(size)});
  const DeviceTable failed = trial.array(row_of({kUnwritten}), Element::kUint32);
  double best = INFINITY;
  for (int i = 0; i < kTimings; ++i) {
    device.launch(
        PermuteSymmetric{noise.matrix(), matrix, order.as<std::int32_t>(), diagonal.as<float>()});
    best = std::min(
        best, seconds_of(device, [&] { device.cholesky(matrix, failed.as<std::int32_t>()); }));
  }
  trial.compare("status of size " + std::to_string(size), row_of({0}), failed);
  return best;
}

std::optional<Reading> measure_cholesky(Trial& trial) {
  return trial.cluster.agreed([&] {
    return best_over_sizes(trial, 16384, 3, 1.0 / 3,
                           [&](Index size) { return cholesky_seconds(trial, size); });
  });
}

std::optional<Reading> measure_transfer(Trial& trial, bool upload) {
  Backend& device = trial.device;
  if (!device.memory()) return std::nullopt;
  const Workload load(trial);
  return trial.cluster.agreed([&] {
    const Noise values(trial, load.hidden, load.hidden);
    const std::span<std::byte> bytes = values.operand().bytes();
    PinnedBuffer pinned(device, std::ssize(bytes));
    pinned.start_download(bytes, device.mark())->wait();
    const double seconds = best_seconds(trial, [&] {
      (upload ? pinned.start_upload(bytes, device.mark())
              : pinned.start_download(bytes, device.mark()))
          ->hold_later_work();
    });
    return Reading{static_cast<double>(bytes.size()) / seconds,
                   format_bytes(std::ssize(bytes)) + ", pinned"};
  });
}

// Counts what a rank receives while every rank gathers one batch.
std::optional<Reading> measure_gather(Trial& trial) {
  const Cluster& cluster = trial.cluster;
  if (cluster.size() == 1) return std::nullopt;
  const Workload load(trial);
  const Precision precision = trial.device.fastest_precision();
  const Index own_rows = ceil_div(load.hidden, cluster.size());
  const Partition owners(own_rows * cluster.size(), own_rows, cluster.size());
  const Noise own = cluster.agreed([&] { return Noise(trial, own_rows, load.tokens, precision); });
  const Noise all =
      cluster.agreed([&] { return Noise(trial, owners.rows(), load.tokens, precision); });
  const auto gather = [&] {
    all_gather_rows({cluster, trial.device}, owners, own.operand(), all.operand())();
  };
  // The count of repeats is fixed, since all ranks must make the same.
  seconds_of(trial.device, gather);
  double best = INFINITY;
  for (int i = 0; i < kTimings; ++i) best = std::min(best, seconds_of(trial.device, gather, 4));
  const Index received = std::ssize(own.operand().bytes()) * (cluster.size() - 1);
  return Reading{static_cast<double>(received) / best, format_bytes(received) + " to each rank"};
}

constexpr std::array kGauges{
    Gauge{"gemm_float32_flops", "GEMM in float32", "FLOP",
          [](Trial& trial) { return measure_gemm(trial, Precision::kFloat32); }},
    Gauge{"gemm_bfloat16_flops", "GEMM in bfloat16", "FLOP",
          [](Trial& trial) { return measure_gemm(trial, Precision::kBfloat16); }},
    Gauge{"tile_products_flops", "GEMM on tiles", "FLOP", measure_tiles},
    Gauge{"hessian_strips_flops", "Hessian strips", "FLOP", measure_hessian},
    Gauge{"cholesky_flops", "Cholesky", "FLOP", measure_cholesky},
    Gauge{"host_to_device_bytes_per_second", "host to device", "B",
          [](Trial& trial) { return measure_transfer(trial, true); }},
    Gauge{"device_to_host_bytes_per_second", "device to host", "B",
          [](Trial& trial) { return measure_transfer(trial, false); }},
    Gauge{"gather_bytes_per_second", "all-gather", "B", measure_gather}};

}  // namespace

std::span<const Gauge> gauges() { return kGauges; }

}  // namespace shardpress::selftest
