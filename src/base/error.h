#pragma once

#include <stdexcept>
#include <string>
#include <string_view>

namespace shardpress {

/// The program's exit codes. Scripts depend on the values.
enum class ExitCode { kDone = 0, kFailed = 1, kBadInput = 2, kStopped = 75 };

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

struct Complaint {
  /// What went wrong, after the name of the file that it concerns.
  std::string cause;
  std::string remedy;
};

/// Takes an error's message apart. The remedy is empty if it has none.
[[nodiscard]] Complaint split_message(std::string_view message);

/// The exception being handled, as an `Error` with a cause and a remedy.
[[nodiscard]] Error current_error();

/// Shows an error's message to the user.
void print_error(const std::string& message);

}  // namespace shardpress
