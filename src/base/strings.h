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
/// With a question mark for each control character but a line's end, since a terminal obeys them.
[[nodiscard]] std::string printable(std::string_view text);

/// The candidate that `word` is a slip or a short form of; empty if it is near to none.
[[nodiscard]] std::string nearest(std::string_view word,
                                  const std::vector<std::string>& candidates);
/// "did you mean X? Or ", if there is such a candidate, to stand before another remedy.
[[nodiscard]] std::string suggest(std::string_view word,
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
