#pragma once

#include <string>
#include <vector>

#include "base/fields.h"
#include "formats/output_format.h"

namespace shardpress {

/// Reads a job's `format_options`, which the schema has checked. Throws `InputError` at one that
/// the format does not take.
[[nodiscard]] FormatOptions read_format_options(const Fields& options, const OutputFormat& format);

/// `read_format_options` for the KEY=VALUE settings of `convert --option`.
[[nodiscard]] FormatOptions parse_format_options(const std::vector<std::string>& settings,
                                                 const OutputFormat& format);

}  // namespace shardpress
