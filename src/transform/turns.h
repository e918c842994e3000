#pragma once

// What a rotation of the residual stream and of the value heads means for each tensor.

#include <map>
#include <string>
#include <vector>

#include "checkpoint/stored_model.h"

namespace shardpress {

/// A norm's gains, which move into the layers that read it.
struct Gain {
  std::string weight;
  float offset = 0;
  /// Whether another norm follows at once, and undoes the gains' overall size.
  bool is_relative = false;
};

/// What happens to one tensor, as a matrix. A vector is one column.
struct Turn {
  /// Its columns are runs that each read a residual stream, through these gains.
  std::vector<std::vector<Gain>> reads;
  /// If not 0, its columns are value heads of this size.
  Index reads_heads = 0;
  /// Whether its rows are the residual stream's features.
  bool writes = false;
  /// The rows of each value head that it writes.
  std::vector<Range> heads;
};

struct Turns {
  std::map<std::string, Turn> tensors;
  /// The weights of the norms that are folded away, and their gain offsets.
  std::map<std::string, float> folded;
  /// The last norm of a prediction layer that has no head of its own to take its gains.
  std::optional<Gain> before_shared_head;
};

/// `model` must describe its prediction layer. Throws an `InputError`, which names the family and
/// the part that is in the way, unless all that reads or writes the residual stream is known and
/// can be rotated.
[[nodiscard]] Turns find_turns(const StoredModel& model);

}  // namespace shardpress
