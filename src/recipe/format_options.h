#pragma once

#include <string>
#include <vector>

#include "base/fields.h"
#include "tensors/exported.h"

namespace shardpress {

/// From a job's `format_options`, which the schema has checked. Throws `InputError` at one that
/// the format does not take.
[[nodiscard]] FormatOptions read_format_options(const Fields& options, const std::string& format);

/// The same from `convert`'s KEY=VALUE.
[[nodiscard]] FormatOptions parse_format_options(const std::vector<std::string>& settings,
                                                 const std::string& format);

}  // namespace shardpress
