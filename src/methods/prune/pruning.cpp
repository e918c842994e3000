#include "methods/prune/pruning.h"

#include <cmath>

#include "device/kernels/kernel.h"

namespace shardpress {
namespace {

constexpr Index kBins = RadixSelection::kBins;

}  // namespace

std::vector<float> importance_of(const std::vector<FeatureStatistic>& inputs, bool squared) {
  std::vector<float> importance(inputs.size());
  std::ranges::transform(inputs, importance.begin(), [&](const FeatureStatistic& input) {
    // Kept finite, since a zero weight times infinity would be NaN.
    const double norm = squared ? input.squares : std::sqrt(input.squares);
    return static_cast<float>(std::min<double>(norm, std::numeric_limits<float>::max()));
  });
  return importance;
}

ZeroSelector::ZeroSelector(Worker worker, Pruning::Scope scope, Index rows)
    : worker_(worker), scope_(scope), thresholds_(worker.device, rows) {
  if (scope == Pruning::Scope::kRow) return;
  selection_ = Buffer<RadixSelection>(worker.device, 1);
  counts_ = Buffer<std::int32_t>(worker.device, rows * kBins);
  histograms_ = Buffer<Index>(worker.device, worker.cluster.size() * kBins);
}

// A radix selection, a byte at a time. Only integer counts travel, so the threshold is exact.
void ZeroSelector::select_threshold(Matrix scores, Index count) {
  Backend& device = worker_.device;
  const Cluster& cluster = worker_.cluster;
  const std::array start{RadixSelection{.bits = 0, .left = count}};
  device.upload(std::as_bytes(std::span(start)), selection_.data());
  const std::vector<Index> zeros(histograms_.size());
  for (int shift = 24; shift >= 0; shift -= 8) {
    // Each rank fills its own histogram, so their sum gives every rank all of them.
    device.upload(std::as_bytes(std::span(zeros)), histograms_.data());
    device.launch(CountScoreBytes{scores, selection_.data(), shift, counts_.data()});
    device.launch(SumColumns{counts_.data(), scores.rows, kBins,
                             histograms_.data() + cluster.rank() * kBins});
    worker_.all_reduce(histograms_.span(), Reduction::kSum);
    device.launch(SettleByte{histograms_.data(), cluster.size(), shift, selection_.data()});
  }
  device.launch(DealTies{selection_.data(), histograms_.data(), cluster.rank(), counts_.data(),
                         scores.rows, thresholds_.data()});
}

void ZeroSelector::zero_lowest(Matrix scores, Index count, Matrix values) {
  if (scope_ == Pruning::Scope::kRow) {
    worker_.device.launch(
        FindRowThresholds{scores, static_cast<std::int32_t>(count), thresholds_.data()});
  } else {
    select_threshold(scores, count);
  }
  worker_.device.launch(ApplyThresholds{values, scores, thresholds_.data()});
}

void prune(Worker worker, const Pruning& pruning, const std::vector<FeatureStatistic>& inputs,
           Matrix weights) {
  Backend& device = worker.device;
  const Buffer importance(device, pruning.uses_activations()
                                      ? importance_of(inputs, pruning.squared_norms)
                                      : std::vector<float>(weights.columns, 1));
  const Buffer<float> score_values(device, weights.rows * weights.columns);
  const Matrix scores = dense_view(score_values, weights.rows, weights.columns);
  device.launch(ScoreWeights{weights, importance.data(), scores});

  if (pruning.pattern) {
    device.launch(ApplyPattern{weights, scores, pruning.pattern->kept, pruning.pattern->period});
    return;
  }
  const Index compared = pruning.scope == Pruning::Scope::kRow
                             ? weights.columns
                             : worker.cluster.sum({weights.rows * weights.columns}).front();
  ZeroSelector(worker, pruning.scope, weights.rows)
      .zero_lowest(scores, share_of(compared, pruning.sparsity), weights);
}

Index ZeroSelector::bytes(Index rows, int ranks) {
  return rows * (kBins * 4 + Index{sizeof(Threshold)}) + ranks * kBins * Index{sizeof(Index)};
}

Cost prune_cost(const LayerShape& layer) {
  return Cost{.scratch = layer.copy() + ZeroSelector::bytes(layer.rows, layer.load.position.ranks)}
      .add(Phase::kPrune, Unit::kValues, kPruningValues * layer.weights());
}

}  // namespace shardpress
