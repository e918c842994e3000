#pragma once

#include <string>
#include <string_view>
#include <vector>

#include "base/file.h"

namespace shardpress {

/// What a target defines. It refuses input with an `InputError`; any other failure is a finding.
void fuzz(std::string_view input);

/// Runs `fuzz` in an empty folder, and returns the message of its refusal, if any.
[[nodiscard]] std::string try_input(std::string_view input);

/// Throws `std::logic_error` unless a property of accepted input holds.
void require(bool holds, const char* property);

/// An input is several texts, between lines that hold "---". Gives `count`, the missing ones empty.
[[nodiscard]] std::vector<std::string> sections_of(std::string_view input, std::size_t count);
[[nodiscard]] std::vector<std::string> lines_of(std::string_view text);

/// The folder of the input at hand.
[[nodiscard]] const Path& input_folder();
/// Writes a file there, and returns its path.
Path put_file(const std::string& name, std::string_view content);

}  // namespace shardpress
