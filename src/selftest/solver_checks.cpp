// The kernels of scale search, SparseGPT and coordinate descent.

#include <cmath>
#include <numeric>

#include "device/kernels/kernel.h"
#include "selftest/checks.h"

namespace shardpress::selftest {
namespace {

constexpr Index kInputs = 72;
constexpr Index kSolverTile = 80;
constexpr Index kOutputs = kSolverTile + 7;
constexpr Index kGroup = 24;
constexpr Index kGroups = kInputs / kGroup;
constexpr Range kBlock{kGroup, 2 * kGroup};
constexpr Tolerance kRounding{1e-5, 1e-5};

// Two tiles of weights, the sums carried into them, and a factor with NaN above its diagonal.
struct Problem {
  explicit Problem(Trial& trial)
      : w(trial.random(2 * kInputs, kSolverTile)),
        carried(trial.random(2 * kInputs, kSolverTile, -0.1, 0.1)),
        l(kInputs, kInputs,
          [x = trial.random(kInputs, kInputs, -0.2, 0.2)](Index i, Index j) {
            return j > i ? NAN : single(x(i, j) + (i == j ? 1 : 0));
          }),
        tiles(trial.array(w)),
        errors(trial.array(carried)),
        factor(trial.matrix(l)) {}

  /// The carried sum, and the errors of the block's columns after `j`, as they reach column `j`.
  [[nodiscard]] double sum_at(const Table& misses, Index row, Index j) const {
    double sum = entry(carried, row, j);
    for (Index i = j + 1; i < kBlock.end; ++i) sum += entry(misses, row, i) * l(i, j);
    return sum;
  }

  static double& entry(Table& tiled, Index row, Index column) {
    return tiled(row / kSolverTile * kInputs + column, row % kSolverTile);
  }
  static double entry(const Table& tiled, Index row, Index column) {
    return tiled(row / kSolverTile * kInputs + column, row % kSolverTile);
  }

  Table w;
  Table carried;
  Table l;
  DeviceTable tiles;
  DeviceTable errors;
  DeviceTable factor;
};

double on_grid(const Grid& grid, double value, double scale) {
  return single(code_of(grid, single(value), scale, 0, FloatType::kF32) * scale);
}

void check_substitute_block(Trial& trial) {
  for (const bool transposed : {false, true}) {
    const Problem p(trial);
    trial.device.launch(
        SubstituteBlock{p.tiles.matrix(), p.tiles.matrix(), p.factor.matrix(), kBlock, transposed});
    const Table x = trial.download("solution", p.tiles);
    Table product = x;
    for (Index row = 0; row < 2 * kSolverTile; ++row) {
      for (Index j = kBlock.begin; j < kBlock.end; ++j) {
        double sum = 0;
        const Range terms = transposed ? Range{kBlock.begin, j + 1} : Range{j, kBlock.end};
        for (Index i = terms.begin; i < terms.end; ++i) {
          sum += Problem::entry(x, row, i) * p.l(std::max(i, j), std::min(i, j));
        }
        Problem::entry(product, row, j) = sum;
      }
    }
    trial.compare(transposed ? "x L'" : "x L", p.w, product, kRounding);
  }
}

void check_score_block(Trial& trial) {
  const Problem p(trial);
  const DeviceTable scores = trial.matrix({kOutputs, kGroup, kUnwritten});
  trial.device.launch(
      ScoreBlock{p.tiles.matrix(), p.errors.matrix(), p.factor.matrix(), kBlock, scores.matrix()});
  const Table expected(kOutputs, kGroup, [&](Index row, Index visit) {
    const Index j = kBlock.end - 1 - visit;
    return std::abs(Problem::entry(p.w, row, j) + Problem::entry(p.carried, row, j)) * p.l(j, j);
  });
  trial.compare("scores", expected, scores, {1e-7, 1e-6});
}

// Which weights of an N:M group are kept: those that score highest if none of them is pruned.
std::vector<bool> best_of_period(const Problem& p, Table& misses, Index row, Index end, int kept,
                                 int period) {
  std::vector<double> scores(period);
  for (Index j = end - 1; j >= end - period; --j) {
    const double shift = p.sum_at(misses, row, j) / p.l(j, j);
    Problem::entry(misses, row, j) = -shift;
    scores[end - 1 - j] = std::abs(Problem::entry(p.w, row, j) + shift) * p.l(j, j);
  }
  std::vector<bool> stays;
  stays.reserve(period);
  for (const double own : scores) {
    stays.push_back(std::ranges::count_if(scores, [&](double other) { return other > own; }) <
                    kept);
  }
  return stays;
}

void check_pruning(Trial& trial, int kept, int period) {
  const Problem p(trial);
  const DeviceTable wanted = trial.matrix(trial.integers(kOutputs, kGroup, 0, 1));
  trial.device.launch(PruneBlock{p.tiles.matrix(), p.errors.matrix(), p.factor.matrix(), kBlock,
                                 wanted.matrix(), kept, period});
  Table values = p.w;
  Table misses = p.carried;
  for (Index row = 0; row < 2 * kSolverTile; ++row) {
    std::vector<bool> stays;
    for (Index j = kBlock.end - 1; j >= kBlock.begin; --j) {
      const Index visit = kBlock.end - 1 - j;
      if (period > 0 && visit % period == 0)
        stays = best_of_period(p, misses, row, j + 1, kept, period);
      const bool keep =
          period > 0 ? stays[visit % period] : row < kOutputs && wanted(row, visit) != 0;
      double& value = Problem::entry(values, row, j);
      value = keep ? value + p.sum_at(misses, row, j) / p.l(j, j) : 0;
      Problem::entry(misses, row, j) = Problem::entry(p.w, row, j) - value;
    }
  }
  const std::string what = period > 0 ? " for a period of " + std::to_string(period) : " as marked";
  trial.compare("weights" + what, values, p.tiles, kRounding);
  trial.compare("errors" + what, misses, p.errors, kRounding);
}

void check_prune_block(Trial& trial) {
  check_pruning(trial, 0, 0);
  check_pruning(trial, 2, 4);
  check_pruning(trial, 5, 12);
}

void check_descent(Trial& trial, bool quantized) {
  constexpr double kScale = 0.125;
  constexpr double kRidge = 0.25;
  const Grid grid = integer_grid(4);
  const Problem p(trial);
  const DeviceTable h = trial.matrix(p.l.mirrored());
  const DeviceTable given = trial.array(trial.random(2 * kInputs, kSolverTile, -0.5, 0.5));
  const DeviceTable free = trial.array(trial.integers(2 * kInputs, kSolverTile, 0, 3));
  const DeviceTable ridge = trial.array({1, kInputs, kRidge});
  const DeviceTable affines = trial.array(
      {kOutputs * kGroups, 2, [](Index /*row*/, Index i) { return i == 0 ? kScale : 0; }});
  const TiledScales scales{affines.as<Affine>(), kOutputs, kGroups, kGroup, grid, FloatType::kF32};
  trial.device.launch(DescendBlock{p.tiles.matrix(), p.errors.matrix(), given.matrix(),
                                   free.matrix(), h.matrix(), ridge.as<float>(), kBlock,
                                   quantized ? scales : TiledScales{}});

  // The reference goes on from the values that were found, since one near a tie may go either way.
  const Table found = trial.download("weights", p.tiles);
  Table best = p.w;
  Table misses = p.carried;
  for (Index row = 0; row < 2 * kSolverTile; ++row) {
    const auto change = [&](Index i) {
      return Problem::entry(p.w, row, i) - Problem::entry(found, row, i);
    };
    for (Index j = kBlock.begin; j < kBlock.end; ++j) {
      double slope = Problem::entry(given, row, j) + kRidge * Problem::entry(p.carried, row, j);
      for (Index i = kBlock.begin; i < j; ++i) slope += change(i) * h(i, j);
      Problem::entry(misses, row, j) += change(j);
      if (Problem::entry(free, row, j) == 0) continue;
      double& value = Problem::entry(best, row, j);
      value += slope / (h(j, j) + kRidge);
      if (!quantized) continue;
      value =
          on_grid(grid, value + std::copysign(1e-5, Problem::entry(found, row, j) - value), kScale);
    }
  }
  trial.compare(quantized ? "weights on a grid" : "weights", best, found, kRounding);
  trial.compare("errors", misses, p.errors, kRounding);
}

void check_descend_block(Trial& trial) {
  check_descent(trial, false);
  check_descent(trial, true);
}

using Loss = std::function<double(double scale)>;

// Candidates for 4-bit integers in float32, of either sign.
class Candidates {
 public:
  explicit Candidates(Trial& trial)
      : factors_(trial.array(
            trial.random(1, Index{2} * ScaleCandidates::kRound, -0.3, 0.3).map([](double each) {
              return single(std::copysign(0.75, each) + each);
            }))),
        affines_(trial.array({kOutputs * kGroups, 2, kUnwritten})) {}

  [[nodiscard]] ScaleCandidates list() const {
    return {factors_.as<float>(),
            static_cast<int>(factors_.columns),
            true,
            true,
            ScaleKind::kFloat,
            FloatType::kF32,
            1};
  }
  [[nodiscard]] TiledScales scales() const {
    return {affines_.as<Affine>(), kOutputs, kGroups, kGroup, integer_grid(4), FloatType::kF32};
  }
  [[nodiscard]] Table chosen(Trial& trial) const { return trial.download("scales", affines_); }

  /// `extreme` is the group's weight of the largest magnitude.
  [[nodiscard]] double least(double extreme, const Loss& loss) const {
    double best = INFINITY;
    for (const double factor : factors_.values) {
      best = std::min(best, loss(single(-single(extreme * factor) / 7.5)));
    }
    return best;
  }

 private:
  DeviceTable factors_;
  DeviceTable affines_;
};

double further_from_zero(double one, double other) {
  return std::abs(one) > std::abs(other) ? one : other;
}

void check_weigh_scales(Trial& trial) {
  const DeviceTable w = trial.matrix(trial.random(kOutputs, kInputs));
  const DeviceTable squares = trial.array(trial.random(1, kInputs, 0, 1));
  const Candidates candidates(trial);
  trial.device.launch(
      WeighScales{w.matrix(), squares.as<float>(), candidates.list(), candidates.scales()});
  const Table chosen = candidates.chosen(trial);
  Table least(1, chosen.rows);
  Table found = least;
  for (Index group = 0; group < chosen.rows; ++group) {
    const double* own = &w.values[group * kGroup];
    const Loss loss = [&](double scale) {
      double sum = 0;
      for (Index i = 0; i < kGroup; ++i) {
        sum += squares(0, group % kGroups * kGroup + i) *
               std::pow(own[i] - on_grid(integer_grid(4), own[i], scale), 2);
      }
      return sum;
    };
    least(0, group) =
        candidates.least(std::accumulate(own, own + kGroup, 0.0, further_from_zero), loss);
    found(0, group) = loss(chosen(group, 0));
  }
  trial.compare("losses", least, found, {0, 1e-4});
}

void check_scale_search(Trial& trial, bool moves) {
  const Problem p(trial);
  const DeviceTable moved = trial.array(trial.random(2 * kInputs, kSolverTile, -0.1, 0.1));
  const DeviceTable order = trial.array(
      {1, kInputs,
       [](Index /*row*/, Index i) { return static_cast<double>((i + kGroup) % kInputs); }},
      Element::kUint32);
  const Candidates candidates(trial);
  const GptqBlock step{p.tiles.matrix(),
                       p.errors.matrix(),
                       p.factor.matrix(),
                       kBlock,
                       order.as<std::int32_t>(),
                       candidates.scales(),
                       false,
                       moves};
  trial.device.launch(SearchGptqScales{step, moved.matrix(), candidates.list()});
  const Table chosen = candidates.chosen(trial);
  Table misses = p.carried;
  double bettered = 0;
  for (Index row = 0; row < kOutputs; ++row) {
    const Loss loss = [&](double scale) {
      double total = 0;
      for (Index j = kBlock.end - 1; j >= kBlock.begin; --j) {
        const double sum = p.sum_at(misses, row, j);
        const double w = Problem::entry(p.w, row, j);
        const double miss = w - on_grid(integer_grid(4), moves ? w + sum / p.l(j, j) : w, scale);
        Problem::entry(misses, row, j) = miss;
        total += std::pow(miss * p.l(j, j) + sum, 2);
      }
      return total;
    };
    double extreme = 0;
    for (Index j = kBlock.begin; j < kBlock.end; ++j) {
      const double shift = moves ? Problem::entry(moved, row, j) : 0;
      extreme = further_from_zero(extreme, single(Problem::entry(p.w, row, j) + shift));
    }
    const double ratio = loss(chosen(row * kGroups + 2, 0)) / candidates.least(extreme, loss);
    bettered += std::abs(ratio - 1) < 1e-4 ? 0 : 1;
  }
  // A weight on a tie may round the other way, which changes the rest of its row.
  trial.compare("rows without the least loss", row_of({0}), row_of({bettered}), {1});
}

void check_search_gptq_scales(Trial& trial) {
  check_scale_search(trial, true);
  check_scale_search(trial, false);
}

}  // namespace

Checks solver_checks() {
  return {{"kernel/SubstituteBlock", check_substitute_block},
          {"kernel/ScoreBlock", check_score_block},
          {"kernel/PruneBlock", check_prune_block},
          {"kernel/DescendBlock", check_descend_block},
          {"kernel/WeighScales", check_weigh_scales},
          {"kernel/SearchGptqScales", check_search_gptq_scales}};
}

}  // namespace shardpress::selftest
