#pragma once

// What a conversion writes: its tensors and its config.

#include <map>
#include <optional>
#include <set>
#include <string>
#include <vector>

#include "checkpoint/logical_checkpoint.h"
#include "formats/output_format.h"
#include "stream/work.h"
#include "tensors/shard_plan.h"

namespace shardpress {

struct ConvertRequest {
  std::string input;
  std::string output;
  std::string format;
  std::optional<std::string> dtype;
  /// Replacements in tensors' names, as OLD=NEW. They apply in order.
  std::vector<std::string> renames;
  /// Modules that a sparse format leaves as they are.
  std::vector<std::string> ignore;
  /// If given, the only modules that a sparse format masks.
  std::optional<std::set<std::string>> modules;
  /// Keys of a job's `format_options`, as KEY=VALUE.
  std::vector<std::string> options;
  Index max_shard_bytes = 5'000'000'000;
  bool overwrite = false;
  /// Shell patterns of further side files.
  std::vector<std::string> copy;
};

/// A tensor that a conversion writes.
struct Converted {
  std::string name;
  /// Reading throws `InputError` if a cast overflows, or a weight dequantizes to NaN or infinity.
  LazyTensor data;
  /// The tensor of the source that it is made from.
  const LogicalTensor* logical;

  [[nodiscard]] PlannedTensor planned() const {
    return {{name, data.dtype, data.shape}, Origin::kCopied};
  }
};

struct Conversion {
  /// What the tensors are made from: the source's, with experts as the format needs them.
  std::shared_ptr<const LogicalTensors> logical;
  /// The output's tensors, by their new names.
  std::map<std::string, Converted> tensors;
  /// Scales of activations, which a dense model does not have.
  std::vector<std::string> dropped;
  /// The text of config.json.
  std::string config;

  /// Moves the shard's tensors out into a file. The conversion must outlive it.
  [[nodiscard]] ExportedFile take_file(const PlannedShard& shard);
  /// Moves all tensors out into shards of at most `max_bytes`, with an index if there are several.
  [[nodiscard]] Exported take_shards(Index max_bytes);
};

/// Collective. Throws at a request that cannot be met. Reads data only for a sparse format, whose
/// sizes depend on it. The result points into `source`.
[[nodiscard]] Conversion plan_conversion(const HostContext& context, const ConvertRequest& request,
                                         const LogicalCheckpoint& source);

}  // namespace shardpress
