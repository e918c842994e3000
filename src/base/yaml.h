#pragma once

#include "base/json.h"

namespace shardpress {

/// Parses one YAML document. As in PyYAML, a bare `yes` or `off` is a boolean. Most tags are
/// disregarded. Of a repeated key, the last value counts. Throws an `InputError` that names `where`
/// and the line of the fault, or the limit in `limits::kSettings` that the document is past.
[[nodiscard]] Json parse_yaml(const std::string& text, const std::string& where,
                              const std::string& remedy, const ValueVisitor& visit = nullptr);

}  // namespace shardpress
