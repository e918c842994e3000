#pragma once

#include "data/samples/samples.h"

namespace shardpress {

enum class DataFormat { kPlainText, kJsonLines, kJsonArray, kHdf5 };

/// Decides from a file's name and first bytes. Throws an `InputError`, with the way to convert it,
/// for whatever would be misread as one of these.
[[nodiscard]] DataFormat detect_format(const InputFile& file, const SampleRequest& request);

/// The remedy for data that only the helper script reads.
[[nodiscard]] std::string suggest_helper(const SampleRequest& request);

}  // namespace shardpress
