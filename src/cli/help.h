#pragma once

#include <string>
#include <vector>

#include "base/error.h"

namespace shardpress {

/// The help of the program, or of one of its commands.
struct CommandHelp {
  struct Option {
    /// A flag such as "--job", or a positional argument such as "MODEL".
    std::string name;
    /// The placeholder for a flag's value; empty if the flag takes none.
    std::string value;
    std::string description;
  };

  std::string name;
  std::string description;
  std::vector<Option> options;
  std::vector<CommandHelp> commands;

  [[nodiscard]] std::vector<std::string> flags() const;
  [[nodiscard]] std::vector<std::string> command_names() const;
};

/// A command's example lines. All commands' examples run in sequence, given a model and two texts.
[[nodiscard]] std::vector<std::string> examples_of(const std::string& command);

/// The error for a command line that cannot be parsed. `command` is empty if none was recognized.
[[nodiscard]] InputError explain_usage(const CommandHelp& program, const std::string& command,
                                       const std::vector<std::string>& unused_words,
                                       const std::string& fault);

}  // namespace shardpress
