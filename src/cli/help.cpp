#include "cli/help.h"

#include <fmt/core.h>

#include <algorithm>
#include <map>

#include "base/strings.h"

namespace shardpress {
namespace {

constexpr const char* kWhere = "the command line";

InputError explain_flag(const CommandHelp& program, const CommandHelp& command,
                        const std::string& flag, const std::string& see_help) {
  if (std::ranges::count(command.flags(), flag) > 0)
    return {kWhere, flag + " stands before the command", "put it after " + command.name};
  std::vector<std::string> takers;
  for (const CommandHelp& other : program.commands) {
    if (std::ranges::count(other.flags(), flag) > 0) takers.push_back(other.name);
  }
  return {kWhere, fmt::format("{} has no flag {}", command.name, flag),
          takers.empty()
              ? fmt::format("did you mean {}? Or {}", nearest(flag, command.flags()), see_help)
              : fmt::format("it goes after {}; {}", join(takers, ", "), see_help)};
}

}  // namespace

std::vector<std::string> CommandHelp::flags() const {
  std::vector<std::string> names;
  for (const Option& option : options) {
    if (option.name.starts_with('-')) names.push_back(option.name);
  }
  return names;
}

std::vector<std::string> CommandHelp::command_names() const {
  std::vector<std::string> names(commands.size());
  std::ranges::transform(commands, names.begin(), &CommandHelp::name);
  return names;
}

std::vector<std::string> examples_of(const std::string& command) {
  const std::map<std::string, std::vector<std::string>> examples{
      {"compress",
       {"shardpress compress models/llama out/llama-fp8 --job fp8",
        "mpirun -n 2 shardpress compress models/llama out/llama-w4 --job w4a16-gptq --calibration "
        "text.txt"}},
      {"plan", {"shardpress plan models/llama --job w4a16-gptq --device cuda --ranks 16"}},
      {"eval",
       {"mpirun -n 2 shardpress eval out/llama-w4 --data test.txt --reference models/llama"}},
      {"convert",
       {"shardpress convert out/llama-w4 out/llama-dense --to hf",
        "shardpress convert models/llama out/llama-tp2 --to trtllm --tp 2"}},
      {"strip", {"shardpress strip --checkpoint_dir out/llama-tp2"}},
      {"inspect", {"shardpress inspect out/llama-w4"}},
      {"verify", {"shardpress verify out/llama-w4"}},
      {"diff", {"shardpress diff out/llama-w4 out/llama-dense"}},
      {"selftest", {"mpirun -n 2 shardpress selftest --quick"}}};
  return examples.at(command);
}

InputError explain_usage(const CommandHelp& program, const std::string& command,
                         const std::vector<std::string>& unused_words, const std::string& fault) {
  const auto chosen = std::ranges::find(program.commands, command, &CommandHelp::name);
  const std::string see_help =
      fmt::format("see `shardpress {}--help`", command.empty() ? "" : command + " ");
  const std::vector<std::string> names = program.command_names();
  for (const std::string& word : unused_words) {
    if (word.starts_with('-') && word != "--") {
      return explain_flag(program, command.empty() ? program : *chosen,
                          word.substr(0, word.find('=')), see_help);
    }
    if (word == "--") continue;
    if (!command.empty()) {
      return {kWhere, fmt::format("{} has no use for '{}'", command, word),
              "put its flag before it, or quotes around a path with spaces; " + see_help};
    }
    return {kWhere, fmt::format("'{}' is no command", word),
            fmt::format("did you mean {}? The commands are {}", nearest(word, names),
                        join(names, ", "))};
  }
  return {kWhere, fault, command.empty() ? "use " + join(names, ", ") + "; " + see_help : see_help};
}

}  // namespace shardpress
