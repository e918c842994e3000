#pragma once

#include <string>
#include <vector>

#include "base/error.h"

namespace shardpress {

/// The program, or one of its commands.
struct CommandHelp {
  struct Option {
    /// "--job", or "MODEL".
    std::string name;
    /// What follows a flag; empty if nothing does.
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

/// Those of all commands run one after the other, given a model and two texts.
[[nodiscard]] std::vector<std::string> examples_of(const std::string& command);

/// The error for a command line that cannot be parsed. `command` is empty if none was recognized.
[[nodiscard]] InputError explain_usage(const CommandHelp& program, const std::string& command,
                                       const std::vector<std::string>& unused_words,
                                       const std::string& fault);

}  // namespace shardpress
