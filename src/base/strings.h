#pragma once

#include <optional>
#include <string>
#include <string_view>
#include <vector>

#include "base/range.h"

namespace shardpress {

[[nodiscard]] std::string join(const std::vector<std::string>& parts, std::string_view separator);
[[nodiscard]] std::string lower_case(std::string_view text);

/// The text as one literal word of a shell command, quoted only if it must be.
[[nodiscard]] std::string shell_word(std::string_view text);
/// The text with "?" for each control character but a line feed, since a terminal obeys them.
[[nodiscard]] std::string printable(std::string_view text);

/// The candidate that `word` misspells or abbreviates; empty if it is near to none.
[[nodiscard]] std::string nearest(std::string_view word,
                                  const std::vector<std::string>& candidates);
/// "did you mean X? Or " for the `nearest` candidate, to stand before another remedy; or empty.
[[nodiscard]] std::string suggest(std::string_view word,
                                  const std::vector<std::string>& candidates);

/// A count with its noun, such as "1 rank" or "2 ranks".
[[nodiscard]] std::string counted(Index count, std::string_view noun);
/// A size in decimal units, such as "269.1 MB".
[[nodiscard]] std::string format_bytes(Index bytes);
/// A duration for people to read, such as "42 s", "3 min 05 s" or "2 h 07 min".
[[nodiscard]] std::string format_duration(double seconds);

/// Reads "5GB", "1.5 GiB" or "1000" as bytes.
[[nodiscard]] std::optional<Index> parse_size(std::string_view text);

}  // namespace shardpress
