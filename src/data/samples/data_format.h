#pragma once

#include "data/samples/samples.h"

namespace shardpress {

enum class DataFormat { kPlainText, kJsonLines, kJsonArray, kHdf5 };

/// A file's format, by its name and first bytes. Throws an `InputError`, with the way to convert
/// the file, for any other format that would be misread.
[[nodiscard]] DataFormat detect_format(const InputFile& file, const SampleRequest& request);

/// The remedy for data that only `shardpress-ids` reads: the command that converts it.
[[nodiscard]] std::string suggest_helper(const SampleRequest& request);

}  // namespace shardpress
