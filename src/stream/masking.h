#pragma once

#include <string>
#include <vector>

#include "stream/conversion.h"

namespace shardpress {

struct Masking {
  std::vector<std::string> modules;
  /// The fraction of their weights that are zero.
  double sparsity;
};

/// Collective. Replaces the weights of the blocks' linear layers, among `tensors`, with the parts
/// of their masked form; without a config, every matrix named *.weight. Reads them all, and throws
/// if the format cannot hold one.
[[nodiscard]] Masking mask_linear_layers(const HostContext& context, BitmaskFormat format,
                                         const ConvertRequest& request,
                                         const LogicalCheckpoint& source,
                                         std::vector<Converted>& tensors);

/// The warning that goes with the format.
[[nodiscard]] std::string unread_by_loaders(BitmaskFormat format);

/// The ranges of a masked matrix's elements that are encoded at once: whole rows.
[[nodiscard]] std::vector<Range> pieces_of(const BitmaskLayout& mask);

}  // namespace shardpress
