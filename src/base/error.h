#pragma once

#include <stdexcept>
#include <string>
#include <string_view>

namespace shardpress {

/// The program's exit codes. Scripts depend on the values.
enum class ExitCode { kDone = 0, kFailed = 1, kBadInput = 2, kStopped = 75 };

/// What stands between the cause and the remedy in a message.
constexpr std::string_view kRemedyLabel = "\n  remedy: ";

/// A failure that a user can act on. `main` prints it once and exits with its code.
class Error : public std::runtime_error {
 public:
  Error(ExitCode code, const std::string& message) : std::runtime_error(message), code_(code) {}
  [[nodiscard]] ExitCode code() const { return code_; }

 private:
  ExitCode code_;
};

/// Bad usage or input. `where` is the file, or the flag if no file is involved.
class InputError : public Error {
 public:
  InputError(const std::string& where, const std::string& cause, const std::string& remedy);
};

/// A failure while running, such as a full disk.
class RunError : public Error {
 public:
  RunError(const std::string& where, const std::string& cause, const std::string& remedy);
};

/// Shows an error's message to the user.
void print_error(const std::string& message);

}  // namespace shardpress
