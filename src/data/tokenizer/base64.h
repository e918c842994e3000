#pragma once

#include <optional>
#include <string>

namespace shardpress {

/// The bytes of a token that is written in padded base64; nothing if it is malformed or empty.
[[nodiscard]] std::optional<std::string> token_from_base64(const std::string& text);

}  // namespace shardpress
