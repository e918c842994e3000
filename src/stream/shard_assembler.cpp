#include "stream/shard_assembler.h"

#include <cstring>
#include <stdexcept>

#include "io/tensor_file.h"
#include "tensors/transpose_bytes.h"

namespace shardpress {

ShardAssembler::ShardAssembler(const PlannedShard& shard, const Path& folder)
    : shard_(shard), file_(folder / shard.name) {
  append_text(file_, shard.header());
  advance();
}

void ShardAssembler::add(const std::string& name, std::span<const std::byte> bytes) {
  if (current_ == shard_.tensors.size() || shard_.tensors[current_].name != name) {
    early_[name].emplace_back(bytes.begin(), bytes.end());
    return;
  }
  file_.append(bytes);
  written_ += std::ssize(bytes);
  advance();
}

void ShardAssembler::advance() {
  const std::vector<PlannedTensor>& tensors = shard_.tensors;
  while (current_ < tensors.size() && written_ == tensors[current_].bytes()) {
    written_ = 0;
    if (++current_ == tensors.size()) return;
    const auto waiting = early_.extract(tensors[current_].name);
    if (waiting.empty()) continue;
    for (const Bytes& bytes : waiting.mapped()) {
      file_.append(bytes);
      written_ += std::ssize(bytes);
    }
  }
}

FileRecord ShardAssembler::commit() {
  if (current_ < shard_.tensors.size() || !early_.empty()) {
    throw std::logic_error("the pieces do not add up to the tensors of " + shard_.name);
  }
  return file_.commit();
}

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
