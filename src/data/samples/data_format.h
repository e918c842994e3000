#pragma once

#include "data/samples/samples.h"

namespace shardpress {

enum class DataFormat { kPlainText, kJsonLines, kJsonArray, kHdf5, kTable };

/// The ending of a file's name in lower case, or the one before ".gz" or ".zst".
[[nodiscard]] std::string content_extension(const Path& file);

/// A file's format, by its name and first bytes. Throws an `InputError`, with the way to convert
/// the file, for any other format that would be misread.
[[nodiscard]] DataFormat detect_format(const InputFile& file);

/// The remedy for data that takes an option of `shardpress-ids`: the command that converts it.
[[nodiscard]] std::string suggest_helper(const SampleRequest& request);

}  // namespace shardpress
