#pragma once

#include <optional>
#include <string>
#include <string_view>
#include <vector>

#include "base/range.h"

namespace shardpress {

[[nodiscard]] std::string join(const std::vector<std::string>& parts, std::string_view separator);
[[nodiscard]] std::string lower_case(std::string_view text);

/// Quoted if it must be, so that a shell takes it as one word, as it stands.
[[nodiscard]] std::string shell_word(std::string_view text);
/// With a question mark for each control character, which a terminal would obey.
[[nodiscard]] std::string printable(std::string_view text);

/// The candidate with the fewest edits from `word`. Requires at least one candidate.
[[nodiscard]] std::string nearest(std::string_view word,
                                  const std::vector<std::string>& candidates);

/// "1 rank", "2 ranks".
[[nodiscard]] std::string counted(Index count, std::string_view noun);
/// "269.1 MB".
[[nodiscard]] std::string format_bytes(Index bytes);
/// "42 s", "3 min 05 s", "2 h 07 min".
[[nodiscard]] std::string format_duration(double seconds);

/// Reads "5GB", "1.5 GiB" or "1000" as bytes.
[[nodiscard]] std::optional<Index> parse_size(std::string_view text);

}  // namespace shardpress
