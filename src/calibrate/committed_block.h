#pragma once

#include <functional>

#include "checkpoint/stored_model.h"
#include "methods/method.h"
#include "runtime/block.h"
#include "tensors/shard_plan.h"

namespace shardpress {

/// The files that an earlier run has made of a block.
class CommittedBlock {
 public:
  using LayoutOf = std::function<std::optional<QuantizedLayout>(const std::string& module)>;

  CommittedBlock(Checkpoint files, const Method& method, LayoutOf layout_of)
      : files_(std::move(files)), type_(method.type), layout_of_(std::move(layout_of)) {}

  /// Lists the tensors of a committed shard, and each expert's matrices by themselves.
  static void add_shard(const PlannedShard& shard, const Path& file, Checkpoint& files);

  /// Gives a layer the values that it had once it was compressed. Several threads may be in it.
  void load(Backend& device, const Linear& linear) const;

  /// Whether the files hold those values exactly. They do not if codes are stored decoded, in a
  /// type other than their own.
  [[nodiscard]] static bool is_exact(const StoredModel& model, const Method& method,
                                     const LayoutOf& layout_of);

 private:
  [[nodiscard]] std::vector<float> read(const LinearSpec& linear, Range rows) const;

  Checkpoint files_;
  FloatType type_;
  LayoutOf layout_of_;
};

}  // namespace shardpress
