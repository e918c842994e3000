#pragma once

// Only declares the JSON type. A source that looks inside one includes <nlohmann/json.hpp>, which
// is too slow to compile everywhere.

#include <functional>
#include <nlohmann/json_fwd.hpp>
#include <string>
#include <string_view>
#include <vector>

#include "base/file.h"
#include "base/limits.h"

namespace shardpress {

using Json = nlohmann::json;
/// The keys, and the positions in lists, that lead to a value.
using JsonPath = std::vector<std::string>;
/// Gets the place of each member and list item of a document, in the text's order.
using ValueVisitor = std::function<void(const JsonPath& path, Index line)>;

/// Parses JSON, with or without a byte-order mark or comments. Python's NaN and Infinity become
/// marked strings, which `pretty` turns back. Throws an `InputError` that names `where` and the
/// position of the fault, or the limit that the text is past.
[[nodiscard]] Json parse_json(std::string_view text, const std::string& where,
                              const std::string& remedy, limits::JsonSize most = limits::kJson);

/// The JSON text with null in place of each of Python's NaN, Infinity and -Infinity.
[[nodiscard]] std::string with_non_finite_as_null(std::string_view text);

/// A file's text as `DecodedFile` gives it. Throws `InputError` if that exceeds `most.bytes`.
[[nodiscard]] std::string read_json_text(const Path& path, const std::string& remedy,
                                         limits::JsonSize most = limits::kJson);

/// Reads a file that must hold one JSON object.
[[nodiscard]] Json read_json_object(const Path& path, const std::string& remedy,
                                    limits::JsonSize most = limits::kJson);

/// The value as indented JSON, with sorted keys and a final newline.
[[nodiscard]] std::string pretty(const Json& value);

/// The value as one line of JSON, cut to 80 bytes, for messages.
[[nodiscard]] std::string brief(const Json& value);

}  // namespace shardpress
