#pragma once

#include "models/fused_experts.h"
#include "stream/shard_assembler.h"

namespace shardpress {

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
