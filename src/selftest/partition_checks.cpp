// Bits must not depend on how rows are partitioned. Each rank computes a whole result, and again as
// the ranks of other jobs would: in other buffers, and batched with other work in the call.

#include <fmt/format.h>

#include <cmath>
#include <numeric>

#include "device/kernels/kernel.h"
#include "methods/quantize/gptq.h"
#include "methods/quantize/rounding.h"
#include "methods/solver/shared_cholesky.h"
#include "runtime/chunked_scan.h"
#include "runtime/observers.h"
#include "runtime/sharding.h"
#include "selftest/bits.h"
#include "selftest/checks.h"
#include "selftest/definitions.h"
#include "selftest/noise.h"

namespace shardpress::selftest {
namespace {

constexpr std::array kRankCounts{2, 3, 8};

// Rows in a buffer of their own, behind those of another layer.
class Share {
 public:
  Share(Backend& device, Index rows, Index columns, Precision precision = Precision::kFloat32)
      : memory_(padded_buffer(device, kRowAlignment + rows, columns, precision)),
        operand_(padded_view(memory_, kRowAlignment + rows, columns, precision)
                     .row_range(Range{0, rows}.shifted(kRowAlignment))) {}
  Share(Backend& device, Operand source)
      : Share(device, source.rows, source.columns, source.precision) {
    device.copy(source.bytes(), operand_.data);
  }

  [[nodiscard]] Operand operand() const { return operand_; }
  [[nodiscard]] Matrix matrix() const { return operand_.floats(); }

 private:
  Buffer<std::byte> memory_;
  Operand operand_;
};

// Compares `compute` on all rows with `compute` on each rank's share, and returns the whole result.
Bits compare_partitions(Trial& trial, const std::string& what, Index rows, Index tile,
                        const std::function<Bits(Range)>& compute) {
  Bits whole = compute({0, rows});
  for (const int ranks : kRankCounts) {
    const Partition partition(rows, tile, ranks);
    for (int rank = 0; rank < ranks; ++rank) {
      const Range own = partition.of(rank);
      if (own.empty()) continue;
      whole.compare(trial, fmt::format("{}, as share {} of {}", what, rank, ranks), compute(own),
                    own.begin);
    }
  }
  return whole;
}

// Spot-checks a GEMM's lower triangle, since libraries run other kernels at these large sizes than
// at the sizes that are checked in full.
void compare_some_sums(Trial& trial, const std::string& what, const Bits& found, Index depth,
                       const std::function<double(Index, Index, Index)>& term) {
  constexpr Index kEntries = 200;
  const Table rows = trial.integers(1, kEntries, 0, found.rows() - 1);
  const auto column_of = [&](Index i) {
    return i * 7919 % std::min(rows.index(i) + 1, found.columns());
  };
  const Table expected(1, kEntries, [&](Index /*row*/, Index i) {
    double sum = 0;
    for (Index k = 0; k < depth; ++k) sum += term(rows.index(i), column_of(i), k);
    return sum;
  });
  trial.compare(
      "some entries of " + what, expected,
      Table(1, kEntries, [&](Index, Index i) { return found(rows.index(i), column_of(i)); }),
      {4e-6 * static_cast<double>(depth), 3e-4});
}

Bits partition_gemms(Trial& trial, const Workload& load, Precision precision) {
  Backend& device = trial.device;
  const Index tile = load.tile_sizes.tile_rows;
  const Noise weights(trial, 5 * tile + 7, load.hidden, precision);
  const Noise input(trial, load.hidden, load.tokens, precision);
  const std::string what =
      fmt::format("{} x {} x {} in {}", tile, load.hidden, load.tokens, name_of(precision));
  Bits whole = compare_partitions(trial, what, weights.operand().rows, tile, [&](Range rows) {
    const Share own(device, weights.operand().row_range(rows));
    const Share outputs(device, rows.size(), load.tokens);
    std::vector<Gemm> gemms;
    add_tile_gemms(own.operand(), input.operand(), outputs.matrix(), tile, 0, gemms);
    device.gemm(gemms);
    return Bits(device, outputs.operand());
  });
  compare_some_sums(trial, what, whole, load.hidden,
                    [&](Index i, Index j, Index k) { return weights(i, k) * input(k, j); });
  return whole;
}

Buffer<float> observe_hessian(Worker alone, const Workload& load, const Noise& input) {
  HessianObserver observer(alone, load.hidden, StripShape(load.tile_sizes));
  observer.add(input.operand());
  return std::move(observer).finish();
}

Bits partition_hessian(Trial& trial, const Workload& load, Precision precision) {
  Backend& device = trial.device;
  const Index strip = load.tile_sizes.hessian_rows;
  const Noise input(trial, load.hidden, load.tokens, precision);
  const std::string what = fmt::format("strips of {} x {} over {} tokens in {}", strip, load.hidden,
                                       load.tokens, name_of(precision));
  const Buffer<float> observed = observe_hessian({Cluster(), device}, load, input);
  Bits whole(device, padded_view(observed, load.hidden, load.hidden));
  for (const int ranks : kRankCounts) {
    const Share sums(device, load.hidden, load.hidden);
    std::vector<Share> strips;
    std::vector<std::vector<Gemm>> calls(ranks);
    for_each_piece({0, load.hidden}, strip, [&](Range rows) {
      const Matrix own = strips.emplace_back(device, rows.size(), rows.end).matrix();
      device.launch(Fill{own, 0});
      StripShape(load.tile_sizes)
          .add_gemms(input.operand(), rows, own, calls[rows.begin / strip % ranks]);
    });
    for (const std::vector<Gemm>& gemms : calls) device.gemm(gemms);
    for (const Share& each : strips) {
      const Matrix own = each.matrix();
      device.launch(Convert{own, sums.matrix()
                                     .row_range({own.columns - own.rows, own.columns})
                                     .column_range({0, own.columns})});
    }
    device.launch(Symmetrize{sums.matrix()});
    whole.compare(trial, fmt::format("{}, in {} shares", what, ranks), {device, sums.operand()});
  }
  compare_some_sums(trial, what, whole, load.tokens,
                    [&](Index i, Index j, Index k) { return input(i, k) * input(j, k); });
  return whole;
}

Bits partition_heads(Trial& trial, const Workload& load, Precision precision) {
  constexpr Index kHeads = 6;
  constexpr Index kGroup = 3;
  Backend& device = trial.device;
  const Index size = trial.quick ? 16 : 128;
  const Index longest = trial.quick ? 30 : std::min<Index>(2048, load.hidden / 2);
  const std::array<Range, 2> samples{{{0, longest}, {longest, longest + longest * 2 / 3}}};
  const Index tokens = samples.back().end;
  const Noise queries(trial, kHeads * size, tokens);
  const Noise keys(trial, kHeads / kGroup * size, tokens);
  const Noise values(trial, kHeads / kGroup * size, tokens);
  const std::string what =
      fmt::format("heads of {} over {} tokens in {}", size, longest, name_of(precision));
  return compare_partitions(trial, what, kHeads * size, size, [&](Range rows) {
    const Range shared =
        Range{rows.begin / size / kGroup, ceil_div(rows.end / size, kGroup)}.scaled(size);
    const Share q(device, queries.operand().row_range(rows));
    const Share k(device, keys.operand().row_range(shared));
    const Share v(device, values.operand().row_range(shared));
    const Share output(device, rows.size(), tokens, precision);
    Attention attention{q.matrix(), k.matrix(),
                        v.matrix(), output.operand(),
                        samples,    size,
                        kGroup,     rows.begin / size % kGroup,
                        0,          static_cast<float>(1 / std::sqrt(size))};
    // As in a large model, whose heads a GPU takes four at a time.
    attention.all_heads = 32;
    device.attend(attention);
    return Bits(device, output.operand());
  });
}

// Each pair of heads has its own selection of the pooled entries.
Bits partition_sparse_heads(Trial& trial, const Workload& /*load*/, Precision precision) {
  constexpr Index kHeads = 6;
  constexpr Index kRate = 4;
  Backend& device = trial.device;
  const Index size = trial.quick ? 16 : 128;
  const Index longest = trial.quick ? 30 : 600;
  const std::vector<Range> samples = samples_of({longest, longest * 2 / 3});
  const Index tokens = samples.back().end;
  const Index words = longest / kRate / KeySelection::kBitsPerWord + 1;
  const Noise queries(trial, kHeads * size, tokens);
  const Noise keys(trial, size, tokens);
  const Noise pooled(trial, size, tokens);
  const Noise selection(trial, kHeads / 2 * words, tokens);
  const Noise sinks(trial, 1, kHeads);
  const std::string what =
      fmt::format("heads of {} over {} tokens in {}", size, longest, name_of(precision));
  return compare_partitions(trial, what, kHeads * size, size, [&](Range rows) {
    const Index first = rows.begin / size;
    const Share q(device, queries.operand().row_range(rows));
    const Share output(device, rows.size(), tokens, precision);
    device.attend({q.matrix(),
                   keys.matrix(),
                   keys.matrix(),
                   output.operand(),
                   samples,
                   size,
                   kHeads,
                   first,
                   16,
                   static_cast<float>(1 / std::sqrt(size)),
                   size,
                   sinks.matrix().at(0, first),
                   5,
                   pooled.matrix(),
                   kRate,
                   {selection.matrix(), words, kRate, 2, first}});
    return Bits(device, output.operand());
  });
}

// With the 36 heads of a full run, fewer samples go side by side than with a share of them.
Bits partition_scan(Trial& trial, const Workload& /*load*/, Precision /*precision*/) {
  constexpr Index kGroup = 2;
  Backend& device = trial.device;
  const Index heads = trial.quick ? 4 : 36;
  const Index size = trial.quick ? 6 : 40;
  const std::vector<Range> samples = samples_of(
      trial.quick ? std::vector<Index>{70} : std::vector<Index>{9, 200, 1, 64, 30, 70, 5, 12});
  const Index tokens = samples.back().end;
  const double most = 1 / std::sqrt(size);
  const DeviceTable queries = trial.matrix(trial.random(heads / kGroup * size, tokens));
  const DeviceTable keys = trial.matrix(trial.random(queries.rows, tokens, -most, most));
  const DeviceTable values = trial.matrix(trial.random(heads * size, tokens));
  const DeviceTable strengths = trial.matrix(trial.random(heads, tokens, 0, 1));
  const DeviceTable skips = trial.array(trial.random(1, heads));
  const auto compare = [&](const std::string& what, Index channels, bool is_delta_rule) {
    const DeviceTable decays = trial.matrix(trial.random(heads * channels, tokens, -0.1, 0));
    return compare_partitions(trial, what, values.rows, size, [&](Range rows) {
      const Range own{rows.begin / size, rows.end / size};
      const Range shared = Range{own.begin / kGroup, ceil_div(own.end, kGroup)}.scaled(size);
      const Share output(device, rows.size(), tokens);
      run_scan(device,
               {queries.matrix().row_range(shared), keys.matrix().row_range(shared),
                values.matrix().row_range(rows), decays.matrix().row_range(own.scaled(channels)),
                strengths.matrix().row_range(own), skips.as<float>() + own.begin, output.matrix(),
                samples, size, kGroup, own.begin % kGroup, is_delta_rule});
      return Bits(device, output.operand());
    });
  };
  static_cast<void>(compare("Mamba-2", 1, false));
  static_cast<void>(compare("decays by channel", size, true));
  return compare("the delta rule", 1, true);
}

Bits partition_solve(Trial& trial, const Workload& load, Precision precision) {
  Backend& device = trial.device;
  const Cluster lone;
  const Worker alone{lone, device};
  const Index tile = load.tile_sizes.tile_rows;
  const Buffer<float> hessian =
      observe_hessian(alone, load, Noise(trial, load.hidden, load.tokens, precision));
  const auto factor = [&] {
    auto solver = CholeskyFactor::of(alone, padded_view(hessian, load.hidden, load.hidden), {});
    if (solver) return std::move(*solver);
    throw RunError("GPTQ", "a damped Hessian could not be factored", "see the checks of cholesky");
  };
  // The shares use a factorization of their own, as other ranks would.
  const std::array solvers{factor(), factor()};
  const Noise weights(trial, 4 * tile + 7, load.hidden);
  const std::string what = fmt::format("tiles of {} x {}", tile, load.hidden);
  return compare_partitions(trial, what, weights.operand().rows, tile, [&](Range rows) {
    const Share own(device, weights.operand().row_range(rows));
    const std::vector<QuantizedRows> scales =
        choose_scales(alone, {own.matrix()}, scheme_named("W4A16").weights, FloatType::kBF16);
    apply_gptq(device, solvers[rows.size() == weights.operand().rows ? 0 : 1],
               std::array{GptqLayer{own.matrix(), tile, &scales.front()}},
               {.block_columns = load.tile_sizes.solver_columns});
    return Bits(device, own.operand());
  });
}

Check partition_check(const char* name, Bits (*compute)(Trial&, const Workload&, Precision),
                      bool in_each_precision = true) {
  const auto run = [=](Trial& trial) {
    const Workload load(trial);
    for (const Precision precision : trial.product_precisions()) {
      if (!in_each_precision && precision != trial.device.fastest_precision()) continue;
      const Bits whole = trial.cluster.agreed([&] { return compute(trial, load, precision); });
      whole.compare_between_ranks(trial, name_of(precision));
    }
    trial.note(fmt::format("hidden size {}", load.hidden));
  };
  return {name, run, true};
}

// Compares the distributed factor with a known one, and with the bits that one rank gets alone.
void check_shared_cholesky(Trial& trial) {
  constexpr Index kPanel = 80;
  constexpr Index kSize = 4 * kPanel + 23;
  const Table noise = trial.random(kSize, kSize, -0.05, 0.05);
  const Table known(kSize, kSize,
                    [&](Index i, Index j) { return j > i ? 0 : noise(i, j) + (i == j ? 1 : 0); });
  Table product(kSize, kSize);
  for (Index i = 0; i < kSize; ++i) {
    for (Index j = 0; j <= i; ++j) {
      product(i, j) = product(j, i) =
          std::inner_product(&known.values[j * kSize], &known.values[j * kSize + j] + 1,
                             &known.values[i * kSize], 0.0);
    }
  }
  const DeviceTable matrix = trial.matrix(product);
  const DeviceTable order = trial.array(
      {1, kSize, [](Index /*row*/, Index i) { return static_cast<double>(i); }}, Element::kUint32);
  Table entries(1, kSize, [&](Index /*row*/, Index i) { return product(i, i); });
  const auto factor = [&](const Cluster& cluster, bool exists) {
    const DeviceTable diagonal = trial.array(entries);
    const PaddedMatrix result(trial.device, kSize, kSize);
    if (factor_together({cluster, trial.device},
                        {matrix.matrix(), order.as<std::int32_t>(), diagonal.as<float>()}, kPanel,
                        result.view()) != exists) {
      trial.fail(exists ? "a sound matrix was refused" : "an indefinite matrix was factored");
    }
    const Bits bits(trial.device, result.view());
    return Table(kSize, kSize, [&](Index i, Index j) { return j > i ? 0 : bits(i, j); });
  };
  const Table shared = factor(trial.cluster, true);
  trial.compare("the factor", known, shared, {1e-5});
  trial.compare("the factor against one rank's", factor(Cluster(), true), shared);
  entries(0, kPanel + 5) = -1;
  static_cast<void>(factor(trial.cluster, false));
}

}  // namespace

Checks partition_checks() {
  return {partition_check("same bits/tile products", partition_gemms),
          partition_check("same bits/Hessian strips", partition_hessian),
          {"same bits/shared Cholesky", check_shared_cholesky, true},
          partition_check("same bits/attention heads", partition_heads),
          partition_check("same bits/sparse attention heads", partition_sparse_heads),
          partition_check("same bits/scan heads", partition_scan, false),
          partition_check("same bits/GPTQ solve", partition_solve, false)};
}

}  // namespace shardpress::selftest
