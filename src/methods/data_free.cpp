#include "methods/data_free.h"

#include <cmath>

#include "device/kernels/pruning.h"
#include "methods/outcome.h"
#include "methods/prune/pruning.h"
#include "methods/quantize/passing.h"
#include "methods/quantize/rounding.h"
#include "methods/quantize/scale_search.h"

namespace shardpress {
namespace {

// Comparing them all would slow the job.
constexpr std::size_t kComparedWeights = std::size_t{1} << 16;

double relative_change(Backend& device, std::span<const float> before, const float* on_device) {
  std::vector<float> after(before.size());
  device.download(on_device, std::as_writable_bytes(std::span(after)));
  double change = 0;
  double whole = 0;
#pragma omp simd reduction(+ : change, whole)
  for (std::size_t i = 0; i < after.size(); ++i) {
    const double weight = before[i];
    change += (after[i] - weight) * (after[i] - weight);
    whole += weight * weight;
  }
  return whole > 0 ? std::sqrt(change / whole) : 0;
}

}  // namespace

Index independent_rows(const Method& method, const LinearSpec& linear) {
  constexpr Index kWholeWords = 16;  // Of zero points, which are packed down the rows.
  const Pruning* pruning = method.pruning_of(linear.module);
  if (pruning != nullptr && pruning->scope != Pruning::Scope::kRow) return linear.rows;
  const Quantization* quantization = method.quantization_of(linear.module);
  return std::max(kWholeWords, quantization ? quantization->scheme.weights.block_rows : 1);
}

TableChange embedding_as_served(Backend& device, const StoredModel& model, const Method& method) {
  const Architecture& architecture = model.architecture();
  const LinearSpec table{module_of(architecture.embedding), architecture.vocabulary,
                         architecture.hidden};
  if (!method.ends.contains(table.module) || !method.changes(table.module) ||
      method.passed.contains(table.module))
    return nullptr;
  return [&device, &model, &method, table](std::vector<float>& rows) {
    TensorPieces parts;
    if (!compress_rows(device, method, {table, 0, 0, {}, FloatType::kF32}, rows, parts))
      throw too_large_for_type(model.checkpoint().folder(), table.module, method.type);
    rows = widen(parts.at(table.weight()).bytes(), FloatType::kF32);
  };
}

Index data_free_bytes(Index rows, Index columns) {
  // The weight, its code, and at worst a span and a scale to itself; or its score.
  constexpr Index kPerWeight = 4 + 1 + 16;
  constexpr Index kSmallBuffers = Index{1} << 16;
  return rows * (columns * kPerWeight + RadixSelection::kBins * 4) + kSmallBuffers;
}

std::optional<Tally> compress_rows(Backend& device, const Method& method, const DataFreeRows& rows,
                                   std::span<float> weights, TensorPieces& parts) {
  const Cluster alone;
  const Worker worker{alone, device};
  const LinearSpec& linear = rows.linear;
  const auto compared =
      weights.first(rows.first == 0 ? std::min(weights.size(), kComparedWeights) : 0);
  const std::vector<float> original(compared.begin(), compared.end());
  Buffer<float> uploaded;
  if (device.memory()) {
    uploaded = Buffer<float>(device, std::ssize(weights));
    device.upload(std::as_bytes(weights), uploaded.data());
    weights = uploaded.span();
  }
  const Matrix matrix{weights.data(), std::ssize(weights) / linear.columns, linear.columns,
                      linear.columns};

  if (const std::optional<Pruning> pruning = method.allocated_pruning_of(linear.module)) {
    prune(worker, *pruning, {}, matrix);
  }
  if (const Quantization* quantization = method.quantization_of(linear.module)) {
    const WeightFormat& format = quantization->scheme.weights;
    QuantizedRows quantized;
    if (rows.source != nullptr) {
      quantized = pass_codes(device, method, format, std::move(*rows.source), matrix);
    } else {
      quantized = std::move(
          choose_scales(worker, {matrix}, format, method.type, rows.largest_in_set).front());
      // An embedding has no inputs, so all its columns count alike.
      const bool searches = quantization->scales != Scales::kMinMax;
      if (searches) ScaleSearch(device, *quantization, method.type).weigh(matrix, {}, quantized);
      round_to_grid(device, matrix, searches ? FloatType::kF32 : format.rounding_steps(method.type),
                    quantized);
    }
    if (rows.layout) rows.layout->store(device, linear, rows.first, quantized, 0, parts);
  }
  if (!rows.layout) parts.emplace(linear.weight(), store_floats(device, weights, rows.dense_type));
  const WeightCounts counts = count_weights(worker, {matrix}).front();
  if (counts.non_finite > 0) return std::nullopt;
  if (original.empty()) return Tally{counts.zeros};
  return Tally{counts.zeros, relative_change(device, original, weights.data())};
}

}  // namespace shardpress
