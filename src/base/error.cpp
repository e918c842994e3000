#include "base/error.h"

#include <fmt/format.h>

#include <cstdio>
#include <filesystem>

#include "base/strings.h"

namespace shardpress {
namespace {

constexpr std::string_view kRemedyLabel = "\n  remedy: ";

std::string compose(const std::string& where, const std::string& cause, const std::string& remedy) {
  return where + ": " + cause + std::string(kRemedyLabel) + remedy;
}

}  // namespace

InputError::InputError(const std::string& where, const std::string& cause,
                       const std::string& remedy)
    : Error(ExitCode::kBadInput, compose(where, cause, remedy)) {}

RunError::RunError(const std::string& where, const std::string& cause, const std::string& remedy)
    : Error(ExitCode::kFailed, compose(where, cause, remedy)) {}

Complaint split_message(std::string_view message) {
  const std::size_t label = message.rfind(kRemedyLabel);
  if (label == std::string_view::npos) return {std::string(message)};
  return {std::string(message.substr(0, label)),
          std::string(message.substr(label + kRemedyLabel.size()))};
}

Error current_error() {
  try {
    throw;
  } catch (const Error& error) {
    return error;
  } catch (const std::bad_alloc&) {
    return RunError("memory", "an allocation failed",
                    "give each rank more memory, use more ranks, or calibrate on fewer tokens");
  } catch (const std::filesystem::filesystem_error& error) {
    return RunError(error.path1(), error.code().message(),
                    "check the path and its permissions, then run the job again");
  } catch (const std::exception& error) {
    // The JSON library puts a tag of its own first.
    const std::string_view text = error.what();
    return RunError("internal error",
                    fmt::format("shardpress failed a check of its own ({})",
                                text.substr(text.starts_with("[json.") ? text.find(' ') + 1 : 0)),
                    "report this, with the command that was run");
  }
}

void print_error(const std::string& message) {
  std::fputs(("shardpress: error: " + printable(message) + "\n").c_str(), stderr);
}

}  // namespace shardpress
