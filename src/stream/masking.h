#pragma once

#include <string>
#include <vector>

#include "stream/conversion.h"

namespace shardpress {

/// Collective. Replaces the weights of the blocks' linear layers, among `tensors`, with the parts
/// of their masked form; without a config, every matrix named *.weight. Reads them all, and throws
/// if the format cannot hold one. Returns the config's `sparsity_config`.
[[nodiscard]] Json mask_linear_layers(const HostContext& context, BitmaskFormat format,
                                      const ConvertRequest& request,
                                      const LogicalCheckpoint& source,
                                      std::vector<Converted>& tensors);

/// The warning that current loaders do not read the format.
[[nodiscard]] std::string unread_by_loaders(BitmaskFormat format);

}  // namespace shardpress
