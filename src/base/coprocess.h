#pragma once

#include <sys/types.h>

#include <optional>
#include <string>
#include <vector>

#include "base/file.h"

namespace shardpress {

/// A child process that takes messages on its standard input and answers on its standard output.
/// Each message ends with a NUL byte. The child ends with this object.
class Coprocess {
 public:
  /// Looks the program up on the PATH. Throws `std::system_error` if it cannot be started.
  explicit Coprocess(std::vector<std::string> command);
  Coprocess(const Coprocess&) = delete;
  Coprocess& operator=(const Coprocess&) = delete;
  ~Coprocess();

  /// If the child has ended, the next `receive` says so.
  void send(std::string message) const;
  /// Nothing if the child has ended.
  [[nodiscard]] std::optional<std::string> receive();

 private:
  Descriptor socket_;
  pid_t child_ = 0;
  std::string received_;
  std::size_t taken_ = 0;
};

}  // namespace shardpress
