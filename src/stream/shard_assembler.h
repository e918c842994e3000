#pragma once

#include <map>

#include "models/fused_experts.h"
#include "tensors/shard_plan.h"

namespace shardpress {

/// Writes a shard from start to end, though its tensors' bytes arrive interleaved. Those that come
/// before their turn wait in memory.
class ShardAssembler {
 public:
  ShardAssembler(const PlannedShard& shard, const Path& folder);

  /// The next bytes of one of the shard's tensors.
  void add(const std::string& name, std::span<const std::byte> bytes);
  FileRecord commit();

 private:
  void advance();

  const PlannedShard& shard_;
  OutputFile file_;
  /// The tensor that the file ends in, and how much of it is there.
  std::size_t current_ = 0;
  Index written_ = 0;
  std::map<std::string, std::vector<Bytes>> early_;
};

/// Writes fused tensors from the rows of their parts. It holds one expert at most.
class ExpertAssembler {
 public:
  /// The next whole rows of a part. Parts come in their order, and one fused tensor at a time.
  void add(const FusedTensor& fused, DType dtype, std::span<const std::byte> rows,
           ShardAssembler& file);

 private:
  /// The expert under way, as [outputs, inputs], with the outputs in their stored order.
  Bytes expert_;
  /// How many of that expert's rows have come.
  Index rows_ = 0;
};

}  // namespace shardpress
