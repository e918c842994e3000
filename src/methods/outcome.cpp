#include "methods/outcome.h"

#include <fmt/format.h>

#include "device/buffer.h"
#include "device/kernels/kernel.h"

namespace shardpress {

std::vector<WeightCounts> count_weights(Worker worker, const std::vector<Matrix>& matrices) {
  const Buffer<Index> totals(worker.device, 2 * std::ssize(matrices));
  for (Index i = 0; i < std::ssize(matrices); ++i) {
    const Matrix weights = matrices[i];
    const Buffer<std::int32_t> rows(worker.device, 2 * weights.rows);
    worker.device.launch(CountWeights{weights, rows.data()});
    worker.device.launch(SumColumns{rows.data(), weights.rows, 2, totals.data() + 2 * i});
  }
  worker.all_reduce(totals.span(), Reduction::kSum);
  const std::vector<Index> sums = totals.download();
  std::vector<WeightCounts> counts;
  for (std::size_t i = 0; i < sums.size(); i += 2) counts.push_back({sums[i], sums[i + 1]});
  return counts;
}

RunError too_large_for_type(const std::string& source, const std::string& module, FloatType type) {
  return {
      source,
      fmt::format("a scale or decoded weight of {} is too large for {}", module, torch_name(type)),
      "choose a wider type with --set dtype=float32"};
}

}  // namespace shardpress
