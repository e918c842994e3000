#include "methods/size/trials.h"

#include <algorithm>
#include <numeric>

#include "device/kernels/kernel.h"
#include "methods/output_error.h"
#include "methods/quantize/gptq.h"
#include "methods/quantize/rounding.h"

namespace shardpress {
namespace {

// Only ratios of errors are wanted, which a few rows give.
constexpr Index kTriedRuns = 4;
constexpr Index kRowsInTriedRun = 8;
constexpr Index kTriedRows = kTriedRuns * kRowsInTriedRun;

std::vector<float> read_tried_rows(const StoredModel& model, const LinearSpec& layer) {
  if (layer.rows <= kTriedRows) return model.read_weights(layer, {0, layer.rows});
  std::vector<float> values;
  for (Index run = 0; run < kTriedRuns; ++run) {
    const Index first = (2 * run + 1) * (layer.rows - kRowsInTriedRun) / (2 * kTriedRuns);
    std::ranges::copy(model.read_weights(layer, {first, first + kRowsInTriedRun}),
                      std::back_inserter(values));
  }
  return values;
}

double error_after(const CompressContext& context, Matrix original,
                   const Quantization& quantization, const std::vector<FeatureStatistic>& inputs,
                   const CholeskyFactor* factor) {
  Backend& device = context.worker.device;
  const Cluster alone;
  const PaddedMatrix copy = copy_of(device, original);
  QuantizedRows rows = std::move(choose_scales({alone, device}, {copy.view()},
                                               quantization.scheme.weights, context.method.type)
                                     .front());
  if (quantization.scales != Scales::kMinMax)
    ScaleSearch(device, quantization, context.method.type).weigh(copy.view(), inputs, rows);
  const Buffer errors(device, std::vector<double>(original.rows));
  if (quantization.gptq && factor != nullptr) {
    const Index columns = device.tile_sizes(context.model.architecture().hidden).solver_columns;
    apply_gptq(device, *factor,
               std::array{GptqLayer{copy.view(), kTriedRows, &rows, false, errors.data()}},
               {.block_columns = columns});
  } else {
    round_to_grid(device, copy.view(), FloatType::kF32, rows);
    device.launch(Combine{original, copy.view(), -1, copy.view()});
    const Buffer squares(device, relative_squares(inputs));
    device.launch(AddRowProducts{copy.view(), copy.view(), squares.data(), errors.data()});
  }
  const std::vector<double> by_row = errors.download();
  return std::accumulate(by_row.begin(), by_row.end(), 0.0);
}

}  // namespace

// Every rank has the same rows and takes some quantizations, so no sum spans ranks.
std::vector<double> try_quantizations(const CompressContext& context, const LinearSpec& layer,
                                      std::span<const Quantization> quantizations,
                                      const std::vector<FeatureStatistic>& inputs,
                                      const CholeskyFactor* factor) {
  const Cluster& cluster = context.worker.cluster;
  const Range own = Partition(std::ssize(quantizations), 1, cluster.size()).of(cluster.rank());
  const Buffer<float> values = cluster.agreed(
      [&] { return Buffer(context.worker.device, read_tried_rows(context.model, layer)); });
  const Matrix rows = dense_view(values, values.size() / layer.columns, layer.columns);
  std::vector<double> errors;
  for (const Quantization& each : quantizations.subspan(own.begin, own.size())) {
    const bool fits = layer.columns % each.scheme.weights.column_unit() == 0;
    errors.push_back(fits ? error_after(context, rows, each, inputs, factor) : 0);
  }
  return cluster.concatenate(errors);
}

Cost trials_cost(const Load& load, const LinearSpec& layer,
                 std::span<const Quantization> quantizations) {
  Cost cost;
  for (const Quantization& each : quantizations) {
    const LayerShape shape{load, layer, {.quantization = &each}, kTriedRows, kTriedRows};
    Cost own = rounding_cost(shape, each.scheme.weights).then({.held = 2 * shape.copy()});
    if (each.scales != Scales::kMinMax) own += ScaleSearch::cost(shape, false);
    if (each.gptq) own += gptq_cost(shape, each, 1);
    cost += own.keeping(0);
  }
  return cost;
}

}  // namespace shardpress
