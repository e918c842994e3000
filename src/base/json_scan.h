#pragma once

#include <string>
#include <string_view>

#include "base/limits.h"

namespace shardpress {

struct JsonCounts {
  /// Objects and arrays count, as well as what they hold.
  Index values = 1;
  Index depth = 0;
  /// Of the outermost object.
  Index keys = 0;
};

/// What a message says about a JSON text; see `refuse_excess`.
struct JsonOrigin {
  std::string where;
  std::string subject;
  std::string_view remedy;
};

/// Throws an `InputError` if JSON text is past a limit, before any memory goes into parsing it.
/// It leaves the syntax to the parser, which builds no more than is counted here.
JsonCounts scan_json(std::string_view text, limits::JsonSize most, const JsonOrigin& origin);

}  // namespace shardpress
