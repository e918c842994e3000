#pragma once

#include <string>
#include <string_view>
#include <variant>

#include "data/samples/samples.h"

namespace shardpress {

struct RowIds {
  /// The row's token ids, without those that its `attention_mask` hides.
  Sample ids;
  bool had_mask = false;
};

/// What one line of JSON Lines holds: text, or token ids.
using JsonRow = std::variant<std::string, RowIds>;

/// Parses one line of JSON Lines. Throws an `InputError` that names the line by its `number`.
[[nodiscard]] JsonRow parse_row(std::string_view line, Index number, const SampleRequest& request);
/// Parses one element of a JSON array: an object as in `parse_row`, a string, or a list of ids.
[[nodiscard]] JsonRow parse_element(std::string_view text, Index number, Index line,
                                    const SampleRequest& request);

}  // namespace shardpress
