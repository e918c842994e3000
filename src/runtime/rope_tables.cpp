#include "runtime/rope_tables.h"

#include <algorithm>
#include <cmath>
#include <numeric>

#include "device/kernels/kernel.h"

namespace shardpress {
namespace {

std::vector<Rope> kinds_of_rope(std::span<const BlockSpec> blocks) {
  std::vector<Rope> kinds;
  for (const BlockSpec& block : blocks) {
    for (const Rope& rope : block.parts().ropes) {
      if (std::ranges::count(kinds, rope) == 0) kinds.push_back(rope);
    }
  }
  return kinds;
}

template <class Wave>
std::vector<float> tabulate(const Rope& rope, const std::vector<Index>& positions,
                            const Wave& wave) {
  std::vector<float> table;
  table.reserve((rope.frequencies.size() + rope.long_frequencies.size()) * positions.size());
  for (const std::vector<float>* frequencies : {&rope.frequencies, &rope.long_frequencies}) {
    for (const float frequency : *frequencies) {
      for (const Index position : positions) {
        const float angle = static_cast<float>(position * rope.spacing) * frequency;
        table.push_back(static_cast<float>(wave(angle)) * rope.amplitude);
      }
    }
  }
  return table;
}

}  // namespace

RopeTables::RopeTables(Backend& device, std::span<const BlockSpec> blocks, Batches batches)
    : device_(&device), positions_(longest_sample(batches)) {
  std::vector<Index> positions(positions_);
  std::iota(positions.begin(), positions.end(), 0);
  // While samples are written, every column has the same position.
  if (const Index only = batches.empty() ? -1 : batches.front().position.value_or(-1); only >= 0)
    positions.assign(positions_ = widest(batches), only);
  for (const Rope& rope : kinds_of_rope(blocks)) {
    tables_.push_back({rope,
                       {device, tabulate(rope, positions, [](double x) { return std::cos(x); })},
                       {device, tabulate(rope, positions, [](double x) { return std::sin(x); })}});
  }
}

ApplyRope RopeTables::kernel_for(const Rope& rope, Matrix heads, Index head_size,
                                 Index length) const {
  const Table& table = *std::ranges::find(tables_, rope, &Table::rope);
  const Index pairs = std::ssize(rope.frequencies);
  const bool is_long = !rope.long_frequencies.empty() && length > rope.short_context;
  const Range rows = Range{0, pairs}.shifted(is_long ? pairs : 0);
  return {heads,
          dense_view(table.cosines, rows.end, positions_).row_range(rows),
          dense_view(table.sines, rows.end, positions_).row_range(rows),
          head_size,
          rope.offset,
          rope.interleaved};
}

void RopeTables::rotate(const Rope& rope, Matrix heads, Index head_size, Index length) const {
  device_->launch(kernel_for(rope, heads, head_size, length));
}

void RopeTables::rotate(const Rope& rope, Matrix heads, Index head_size, const Batch& batch) const {
  if (batch.position) return rotate(rope, heads, head_size, *batch.position + 1);
  std::vector<Kernel> kernels;
  kernels.reserve(batch.samples.size());
  for (const Range sample : batch.samples)
    kernels.emplace_back(kernel_for(rope, heads.column_range(sample), head_size, sample.size()));
  device_->launch_all(kernels);
}

Index RopeTables::bytes(const Load& load) {
  Index rows = 0;
  for (const Rope& rope : kinds_of_rope(load.model.blocks))
    rows += 2 * (std::ssize(rope.frequencies) + std::ssize(rope.long_frequencies));
  return load.floats(rows);
}

}  // namespace shardpress
