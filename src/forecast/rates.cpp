#include "forecast/rates.h"

#include <algorithm>
#include <cmath>
#include <nlohmann/json.hpp>
#include "base/fields.h"
#include "base/log.h"
#include "base/strings.h"
#include "device/buffer.h"
#include "device/cpu/cpu_backend.h"
#include "device/kernels/kernel.h"
#include "methods/quantize/rounding.h"

namespace shardpress {
namespace {

constexpr std::array<RateKey, 15> kKeys{{
    {"product_flops", &Rates::gemm_flops},
    {"solver_flops", &Rates::solver_flops},
    {"attention_flops", &Rates::attention_flops},
    {"factor_flops", &Rates::factor_flops},
    {"values_per_second", &Rates::values_per_second},
    {"rounded_per_second", &Rates::rounded_per_second},
    {"columns_per_second", &Rates::columns_per_second},
    {"launches_per_second", &Rates::launches_per_second},
    {"decoded_per_second", &Rates::decoded_per_second},
    {"read_bytes_per_second", &Rates::read_bytes_per_second},
    {"write_bytes_per_second", &Rates::write_bytes_per_second},
    {"link_bytes_per_second", &Rates::link_bytes_per_second},
    {"network_bytes_per_second", &Rates::network_bytes_per_second},
    {"transfer_bytes_per_second", &Rates::transfer_bytes_per_second},
    {"message_bytes_per_second", &Rates::message_bytes_per_second},
}};

// A shared core can be a fifth slower for a few tenths of a second, so this is one of the best
// times.
double seconds_of(const std::function<void()>& work, double trying_seconds) {
  std::vector<double> timings;
  for (const Stopwatch all; all.seconds() < trying_seconds;) {
    const Stopwatch one;
    work();
    timings.push_back(one.seconds());
  }
  std::ranges::sort(timings);
  return timings.at(timings.size() / 10);
}

// Threads wait for each other, and share the way to memory.
double gain_of(Index threads) { return std::pow(threads, 0.9); }

// From the best GEMM rate of one core. The shares of it are those that whole jobs have shown.
Rates cpu_rates(double core, int threads) {
  const double flops = 0.9 * core * gain_of(threads);
  return {.gemm_flops = flops,
          .solver_flops = 0.85 * flops,
          .attention_flops = 0.5 * flops,
          .factor_flops = 0.5 * flops,
          .values_per_second = flops / 30,
          .rounded_per_second = flops / 600,
          .columns_per_second = 1e8,
          .launches_per_second = 1e8,
          .decoded_per_second = core / 100,
          .read_bytes_per_second = 4e9,
          .write_bytes_per_second = 5e8,
          .link_bytes_per_second = core / 20,
          .network_bytes_per_second = 1e9,
          .transfer_bytes_per_second = core / 20,
          .message_bytes_per_second = core / 20};
}

// Wider SIMD speeds rounding up far more than it does a GEMM, so each is timed.
Rates measure_cpu(int threads) {
  constexpr Index kSize = 1024;
  constexpr Index kRows = 256;
  const Cluster lone;
  const std::unique_ptr<Backend> cpu = make_cpu_backend(lone, 1);
  const PaddedMatrix weights(*cpu, kRows, kSize);
  const PaddedMatrix inputs(*cpu, kSize, kSize);
  const PaddedMatrix outputs(*cpu, kRows, kSize);
  for (const PaddedMatrix* each : {&weights, &inputs}) cpu->launch(Fill{each->view(), 1});
  const std::array gemms{Gemm{weights.view(), inputs.view(), outputs.view()}};
  const double gemm = seconds_of([&] { cpu->gemm(gemms); }, 1);
  Rates rates = cpu_rates(2 * kRows * kSize * kSize / gemm, threads);

  const WeightFormat format{fp8_grid(), Granularity::kChannel};
  const auto round = [&] {
    auto scaled = choose_scales({lone, *cpu}, {inputs.view()}, format, FloatType::kBF16);
    round_to_grid(*cpu, inputs.view(), format.rounding_steps(FloatType::kBF16), scaled.front());
  };
  rates.rounded_per_second = gain_of(threads) * kSize * kSize / seconds_of(round, 0.2);
  return rates;
}

// For nodes of eight. The table of rates in docs/scaling.md says which of these were measured.
Rates h100_rates(Precision precision) {
  constexpr double kFloat32 = 33e12;
  const double gemms = precision == Precision::kBfloat16 ? 630e12 : kFloat32;
  return {.gemm_flops = gemms,
          .solver_flops = kFloat32,
          .attention_flops = std::min(200e12, gemms / 2),
          .factor_flops = 31e12,
          .values_per_second = 1e12,
          .rounded_per_second = 1e10,
          .columns_per_second = 2e5,
          .launches_per_second = 2e5,
          .decoded_per_second = 3e8,
          .read_bytes_per_second = 1e9,
          .write_bytes_per_second = 5e8,
          .link_bytes_per_second = 2e11,
          .network_bytes_per_second = 2e10,
          .transfer_bytes_per_second = 4.4e10,
          .message_bytes_per_second = 2.9e9};
}

void take_stated(const Fields& stated, Rates& rates) {
  std::vector<std::string> names;
  for (const auto& [name, rate] : kKeys) {
    names.emplace_back(name);
    rates.*rate = stated.positive(name, rates.*rate);
  }
  for (const std::string& key : stated.keys()) {
    if (std::ranges::count(names, key) == 0)
      throw stated.error(key, "is no rate",
                         suggest(key, names) + "use one of " + join(names, ", "));
  }
}

Rates from_selftest(const Fields& report, const RankKind& rank, Log& log) {
  if (report.text("device").starts_with("CPU") == rank.has_gpu) {
    throw report.error("device", "is another kind of processor than the plan is for",
                       "give `selftest` and `plan` the same --device");
  }
  if (report.flag("quick", false))
    log.warn("`selftest --quick` times only small sizes, so this forecast is too slow");
  const Fields measured = report.object("rates");
  if (!measured.has("tile_products_flops")) {
    throw report.error("rates", "lacks the GEMM's rate",
                       "run `shardpress selftest --json` on a node that passes it");
  }
  const double tiles = measured.positive("tile_products_flops");
  const double strips = measured.positive("hessian_strips_flops", tiles);
  Rates rates = rank.has_gpu ? h100_rates(rank.precision)
                             : cpu_rates(tiles / gain_of(report.count("threads")), rank.threads);
  rates.link_bytes_per_second =
      measured.positive("gather_bytes_per_second", rates.link_bytes_per_second);
  if (!rank.has_gpu) return rates;
  rates.solver_flops = measured.positive("gemm_float32_flops", rates.solver_flops);
  // The forward pass and the Hessians have about as many operations as each other.
  rates.gemm_flops =
      rank.precision == Precision::kFloat32 ? rates.solver_flops : 2 / (1 / tiles + 1 / strips);
  rates.factor_flops = measured.positive("cholesky_flops", rates.factor_flops);
  rates.transfer_bytes_per_second =
      measured.positive("host_to_device_bytes_per_second", rates.transfer_bytes_per_second);
  return rates;
}

}  // namespace

std::span<const RateKey> rate_keys() { return kKeys; }

Rates find_rates(const RankKind& rank, const Path& file, Log& log) {
  const Json object =
      file.empty()
          ? Json::object()
          : read_json_object(
                file,
                R"(give what `shardpress selftest --json` prints, or an object such as {"product_flops": 1e11})");
  const Fields fields(object, file);
  if (fields.has("device")) return from_selftest(fields, rank, log);
  Rates rates = rank.has_gpu ? h100_rates(rank.precision) : measure_cpu(rank.threads);
  take_stated(fields, rates);
  return rates;
}

}  // namespace shardpress
