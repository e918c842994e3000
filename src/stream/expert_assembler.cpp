#include "stream/expert_assembler.h"

#include <cstring>

#include "tensors/transpose_bytes.h"

namespace shardpress {

void ExpertAssembler::add(const FusedTensor& fused, DType dtype, std::span<const std::byte> rows,
                          ShardAssembler& file) {
  if (!fused.transposed && !fused.interleaved) return file.add(fused.name, rows);
  const Index width = dtype.bits / 8;
  const Index row_bytes = fused.part_columns() * width;
  const Index count = std::ssize(fused.projections);
  const Index outputs = count * fused.part_rows();
  expert_.resize(outputs * row_bytes);
  for (Index offset = 0; offset < std::ssize(rows); offset += row_bytes, ++rows_) {
    const Index place =
        fused.interleaved ? rows_ % fused.part_rows() * count + rows_ / fused.part_rows() : rows_;
    std::memcpy(&expert_[place * row_bytes], &rows[offset], row_bytes);
  }
  if (rows_ < outputs) return;
  rows_ = 0;
  if (!fused.transposed) return file.add(fused.name, expert_);
  for_each_piece({0, fused.part_columns()}, kTransposedTile, [&](Range columns) {
    Bytes band(columns.size() * outputs * width);
    transpose_bytes(&expert_[columns.begin * width], row_bytes, band.data(), outputs * width,
                    outputs, columns.size(), width);
    file.add(fused.name, band);
  });
}

}  // namespace shardpress
