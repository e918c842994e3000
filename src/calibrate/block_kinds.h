#pragma once

#include <vector>
#include "methods/method.h"
#include "models/architecture.h"

namespace shardpress {

/// Blocks, or experts, that have one shape and that a method treats alike.
struct BlockKind {
  const BlockSpec* example;
  Index count;
};

/// A model has thousands of experts, and only a few kinds.
struct BlockKinds {
  BlockKinds(const Architecture& model, const Method& method);

  std::vector<BlockKind> blocks;
  std::vector<BlockKind> experts;
};

}  // namespace shardpress
