#pragma once

// The tensors that a config calls for, where there are no weights yet.

#include <string>
#include <string_view>
#include <vector>

#include "base/fields.h"

namespace shardpress {

struct DescribedTensor {
  std::string name;
  std::vector<Index> shape;
  /// What the forward pass does with it. docs/commands.md lists the roles.
  std::string_view role;
  /// The inputs of a linear layer's weights, or the experts that a hash table chooses among.
  Index inputs = 0;
  /// Linear layers that read one input have the same number.
  std::optional<Index> site;
};

struct ConfigDescription {
  Index vocabulary;
  std::vector<DescribedTensor> tensors;
  /// Set if the config asks for what the description lacks, which may be tensors too.
  std::optional<std::string> cannot_run;
};

/// Lists a language model's tensors, with experts stored as transformers loads them. It leaves out
/// towers and prediction layers. Throws `InputError`.
[[nodiscard]] ConfigDescription describe_config(const Fields& config);

}  // namespace shardpress
