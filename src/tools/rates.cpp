#include "tools/rates.h"

#include <algorithm>
#include <cmath>
#include <nlohmann/json.hpp>
#include "base/fields.h"
#include "base/log.h"
#include "base/strings.h"
#include "device/buffer.h"
#include "device/cpu/cpu_backend.h"
#include "device/kernels/kernel.h"

namespace shardpress {
namespace {

constexpr std::array<RateKey, 12> kKeys{{
    {"product_flops", &Rates::product_flops},
    {"solver_flops", &Rates::solver_flops},
    {"attention_flops", &Rates::attention_flops},
    {"factor_flops", &Rates::factor_flops},
    {"values_per_second", &Rates::values_per_second},
    {"columns_per_second", &Rates::columns_per_second},
    {"decoded_per_second", &Rates::decoded_per_second},
    {"read_bytes_per_second", &Rates::read_bytes_per_second},
    {"write_bytes_per_second", &Rates::write_bytes_per_second},
    {"link_bytes_per_second", &Rates::link_bytes_per_second},
    {"network_bytes_per_second", &Rates::network_bytes_per_second},
    {"transfer_bytes_per_second", &Rates::transfer_bytes_per_second},
}};

template <class Work>
double best_seconds(const Work& work) {
  constexpr int kTimings = 8;
  double best = INFINITY;
  for (int i = 0; i < kTimings; ++i) {
    const Stopwatch watch;
    work();
    best = std::min(best, watch.seconds());
  }
  return best;
}

}  // namespace

std::span<const RateKey> rate_keys() { return kKeys; }

Rates measure_cpu_rates(int threads) {
  constexpr Index kSize = 1024;
  constexpr Index kRows = 256;
  const Cluster lone;
  const std::unique_ptr<Backend> core = make_cpu_backend(lone, 1);
  const std::array matrices{PaddedMatrix(*core, kSize, kSize), PaddedMatrix(*core, kSize, kSize),
                            PaddedMatrix(*core, kSize, kSize)};
  for (const PaddedMatrix& each : matrices) core->launch(Fill{each.view(), 1});
  const Matrix a = matrices[0].view();
  const Matrix b = matrices[1].view();
  const Matrix c = matrices[2].view();
  const double flops =
      2 * kRows * kSize * kSize / best_seconds([&] {
        core->multiply(std::array{Product{a.row_range({0, kRows}), b, c.row_range({0, kRows})}});
      });
  const double values = kSize * kSize / best_seconds([&] { core->launch(Combine{a, b, 1, c}); });
  // Threads wait for each other, and share the way to memory.
  const double cores = std::pow(threads, 0.9);
  return {.product_flops = cores * flops,
          .solver_flops = 0.75 * cores * flops,
          .attention_flops = 0.45 * cores * flops,
          .factor_flops = 0.5 * cores * flops,
          .values_per_second = cores * values,
          .columns_per_second = 1e8,
          .decoded_per_second = values / 3,
          .read_bytes_per_second = 2e9,
          .write_bytes_per_second = 5e8,
          .link_bytes_per_second = 2 * values,
          .network_bytes_per_second = 1e9,
          .transfer_bytes_per_second = 2 * values};
}

Rates h100_rates(Precision precision) {
  // Half of the data sheet's 989 TFLOP/s in bfloat16, and of its 67 in float32.
  constexpr double kFloat32 = 33e12;
  const double products = precision == Precision::kBfloat16 ? 495e12 : kFloat32;
  return {.product_flops = products,
          .solver_flops = kFloat32,
          .attention_flops = std::min(60e12, products / 2),
          .factor_flops = kFloat32 / 2,
          .values_per_second = 2e11,
          .columns_per_second = 2e5,
          .decoded_per_second = 1e9,
          .read_bytes_per_second = 1e9,
          .write_bytes_per_second = 5e8,
          .link_bytes_per_second = 2e11,
          .network_bytes_per_second = 2e10,
          .transfer_bytes_per_second = 2e10};
}

void read_rates(const Path& file, Rates& rates) {
  const Json object = read_json_object(file, R"(give an object such as {"product_flops": 1e11})");
  const Fields fields(object, file);
  std::vector<std::string> names;
  for (const auto& [name, rate] : kKeys) {
    names.emplace_back(name);
    rates.*rate = fields.positive(name, rates.*rate);
  }
  for (const std::string& key : fields.keys()) {
    if (std::ranges::count(names, key) == 0)
      throw fields.error(key, "is no rate", "did you mean '" + nearest(key, names) + "'?");
  }
}

}  // namespace shardpress
