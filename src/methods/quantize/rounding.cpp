#include "methods/quantize/rounding.h"

#include "device/kernels/kernel.h"

namespace shardpress {
namespace {

// Collective. The bits of the largest magnitude on any rank.
Buffer<Index> agree_on_largest(Worker worker, const std::vector<Buffer<Span>>& spans,
                               float at_least) {
  Buffer largest(worker.device, std::vector<Index>{bits_of(at_least)});
  for (const Buffer<Span>& own : spans) {
    worker.device.launch(FindLargest{own.data(), own.size(), largest.data()});
  }
  worker.all_reduce(largest.span(), Reduction::kMax);
  return largest;
}

// Collective. A block may span several tiles, and so several ranks.
void widen_to_blocks(Worker worker, const OwnRows& own, const WeightFormat& format, Span* spans) {
  const Index groups = format.groups(own.weights.columns);
  const Index blocks = ceil_div(own.rows_in_all, format.block_rows);
  const Buffer<Index> largest(worker.device, blocks * groups);
  worker.device.launch(
      FindBlockLargest{spans, own.rows, groups, format.block_rows, blocks, largest.data()});
  worker.all_reduce(largest.span(), Reduction::kMax);
  worker.device.launch(WidenSpans{largest.data(), own.rows, groups, format.block_rows, spans});
}

void fit_affines(Backend& device, const Buffer<Span>& spans, FloatType type, QuantizedRows& rows) {
  const WeightFormat& format = rows.format;
  if (format.scales != ScaleKind::kHalf) {
    return device.launch(FitAffines{spans.data(), spans.size(), format.grid, format.symmetric, type,
                                    format.scales, rows.global_scale, rows.affines.data()});
  }
  const BlockScaling scaling = format.blocks->scaling;
  const Index blocks = spans.size() / scaling.groups;
  if (scaling.groups > 1) rows.units = Buffer<Affine>(device, blocks);
  device.launch(FitBlocks{spans.data(), blocks, format.grid, scaling, rows.affines.data(),
                          rows.units.data()});
}

}  // namespace

std::vector<QuantizedRows> choose_scales(Worker worker, const std::vector<OwnRows>& siblings,
                                         const WeightFormat& format, FloatType type,
                                         float largest) {
  Backend& device = worker.device;
  std::vector<Buffer<Span>> spans;
  for (const OwnRows& own : siblings) {
    const Index columns = own.weights.columns;
    Span* measured = spans.emplace_back(device, own.rows.size() * format.groups(columns)).data();
    device.launch(MeasureGroups{own.weights, format.columns_per_scale(columns), measured});
    if (format.granularity == Granularity::kBlock) widen_to_blocks(worker, own, format, measured);
  }

  float global_scale = 1;
  if (format.scales == ScaleKind::kE4M3) {
    const auto bits =
        static_cast<std::uint32_t>(agree_on_largest(worker, spans, largest).download().front());
    global_scale = format.grid.fit_global(float_from(bits), type);
  }
  if (format.granularity == Granularity::kTensor) {
    const Buffer<Index> agreed = agree_on_largest(worker, spans, largest);
    for (std::size_t i = 0; i < siblings.size(); ++i) {
      device.launch(
          WidenSpans{agreed.data(), siblings[i].rows, 1, siblings[i].rows_in_all, spans[i].data()});
    }
  }

  std::vector<QuantizedRows> matrices;
  for (std::size_t i = 0; i < siblings.size(); ++i) {
    matrices.push_back({.format = format,
                        .type = format.decoded_type(type),
                        .rows = siblings[i].weights.rows,
                        .columns = siblings[i].weights.columns,
                        .affines = Buffer<Affine>(device, spans[i].size()),
                        .global_scale = global_scale});
    fit_affines(device, spans[i], type, matrices.back());
  }
  return matrices;
}

void round_to_grid(Backend& device, Matrix weights, FloatType steps, QuantizedRows& quantized) {
  quantized.codes = Buffer<std::uint8_t>(device, weights.rows * weights.columns);
  device.launch(RoundToGrid{.weights = weights,
                            .group_size = quantized.group_size(),
                            .affines = quantized.affines.data(),
                            .grid = quantized.format.grid,
                            .type = quantized.type,
                            .steps = steps,
                            .codes = quantized.codes.data()});
}

Cost rounding_cost(const LayerShape& layer, const WeightFormat& format) {
  const Index groups = format.groups(layer.spec.columns);
  // A unit serves eight groups or more.
  const Index per_group = Index{sizeof(Span) + sizeof(Affine)} + (format.blocks != nullptr ? 1 : 0);
  const Index blocks = ceil_div(layer.spec.rows, std::max<Index>(format.block_rows, 1));
  return Cost{.held = layer.rows * (layer.spec.columns + groups * per_group),
              .scratch = format.block_rows > 1 ? blocks * groups * Index{sizeof(Index)} : 0}
      .add(Phase::kRound, Unit::kRoundedWeights, rounding_work(format) * layer.weights());
}

}  // namespace shardpress
