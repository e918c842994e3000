#include "cli/help.h"

#include <fmt/format.h>

#include <algorithm>
#include <array>
#include <map>

#include "base/strings.h"

namespace shardpress {
namespace {

constexpr const char* kWhere = "the command line";

// A word that users type from other tools' habits, and what they mean by it in this command.
struct Habit {
  std::string_view command;
  std::string_view word;
  std::string_view meant;
};
constexpr const char* kAsWords = "MODEL and OUTPUT, with no flag before them";
constexpr std::array kHabits{Habit{"shardpress", "quantize", "compress"},
                             Habit{"shardpress", "prune", "compress"},
                             Habit{"shardpress", "help", "--help"},
                             Habit{"shardpress", "version", "--version"},
                             Habit{"shardpress", "-V", "--version"},
                             Habit{"compress", "--recipe", "--job"},
                             Habit{"compress", "--force", "--overwrite"},
                             Habit{"compress", "--data", "--calibration"},
                             Habit{"compress", "--dataset", "--calibration"},
                             Habit{"compress", "--scheme", "--set quantize.scheme=NAME"},
                             Habit{"compress", "--samples", "--set calibration.samples=N"},
                             Habit{"compress", "--length", "--set calibration.length=N"},
                             Habit{"compress", "--model", kAsWords},
                             Habit{"compress", "--output", kAsWords},
                             Habit{"compress", "-o", kAsWords},
                             Habit{"eval", "--calibration", "--data"},
                             Habit{"convert", "--force", "--overwrite"},
                             Habit{"convert", "--format", "--to"}};

std::string suggest_habit(const CommandHelp& command, const std::string& word) {
  const std::string name = command.name == "plan" ? "compress" : command.name;
  for (const Habit& habit : kHabits) {
    if (habit.command == name && habit.word == word)
      return fmt::format("did you mean {}? Or ", habit.meant);
  }
  return "";
}

InputError explain_flag(const CommandHelp& program, const CommandHelp& command,
                        const std::string& flag, const std::string& see_help) {
  if (std::ranges::count(command.flags(), flag) > 0)
    return {kWhere, flag + " stands before the command", "put it after " + command.name};
  std::vector<std::string> takers;
  for (const CommandHelp& other : program.commands) {
    if (std::ranges::count(other.flags(), flag) > 0) takers.push_back(other.name);
  }
  std::string advice = suggest_habit(command, flag);
  if (advice.empty())
    advice = takers.empty() ? suggest(flag, command.flags())
                            : "it goes after " + join(takers, ", ") + "; ";
  return {kWhere, fmt::format("{} has no flag {}", command.name, flag), advice + see_help};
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
        "mpirun -n 2 --bind-to none shardpress compress models/llama out/llama-w4 --job w4a16-gptq "
        "--calibration "
        "text.txt"}},
      {"plan", {"shardpress plan models/llama --job w4a16-gptq --device cuda --ranks 16"}},
      {"eval",
       {"mpirun -n 2 --bind-to none shardpress eval out/llama-w4 --data test.txt --reference "
        "models/llama"}},
      {"convert",
       {"shardpress convert out/llama-w4 out/llama-dense --to hf",
        "shardpress convert models/llama out/llama-tp2 --to trtllm --tp 2"}},
      {"strip", {"shardpress strip --checkpoint_dir out/llama-tp2"}},
      {"inspect", {"shardpress inspect out/llama-w4"}},
      {"describe", {"shardpress describe models/llama/config.json"}},
      {"verify", {"shardpress verify out/llama-w4"}},
      {"diff", {"shardpress diff out/llama-w4 out/llama-dense"}},
      {"selftest", {"mpirun -n 2 --bind-to none shardpress selftest --quick"}}};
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
    if (!command.empty() && word != "help") {
      return {kWhere, fmt::format("{} has no use for '{}'", command, word),
              "put its flag before it, or quotes around a value with spaces; " + see_help};
    }
    const std::string habit = suggest_habit(program, word);
    return {kWhere, fmt::format("'{}' is no command", word),
            (habit.empty() ? suggest(word, names) : habit) + "use " + join(names, ", ")};
  }
  return {kWhere, fault, command.empty() ? "use " + join(names, ", ") + "; " + see_help : see_help};
}

}  // namespace shardpress
