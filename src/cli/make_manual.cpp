// make_manual MANUAL_PAGE BASH_COMPLETION
// The build runs this, so that both files always say what --help says.

#include <fmt/format.h>

#include "base/dtype.h"
#include "base/strings.h"
#include "cli/arguments.h"
#include "recipe/built_in.h"
#include "recipe/schema.h"

namespace shardpress {
namespace {

std::string roff(std::string_view text) {
  std::string escaped = "\\&";
  for (const char each : text)
    escaped += each == '-' ? "\\-" : each == '\\' ? "\\e" : std::string(1, each);
  return escaped;
}

std::string describe_options(const CommandHelp& command) {
  std::string text;
  for (const auto& [name, value, description] : command.options) {
    // CLI11 follows a type with its choices.
    const std::string shown = value.substr(value.ends_with('}') ? value.find('{') : 0);
    text += fmt::format(".TP\n\\fB{}\\fR {}\n{}\n", roff(name),
                        roff(shown.substr(0, shown.find(':'))), roff(description));
  }
  return text;
}

std::string manual_page(const CommandHelp& program) {
  std::string commands;
  for (const CommandHelp& command : program.commands) {
    commands += fmt::format(".SS {}\n{}.\n{}.PP\nFor example:\n.PP\n.EX\n", command.name,
                            roff(command.description), describe_options(command));
    for (const std::string& example : examples_of(command.name)) commands += roff(example) + "\n";
    commands += ".EE\n";
  }
  return fmt::format(R"(.TH SHARDPRESS 1 "" "shardpress {}"
.SH NAME
shardpress \- compress language-model checkpoints as an MPI batch job
.SH SYNOPSIS
.B shardpress
.I COMMAND
.RI [ ARGUMENT ]...
.SH DESCRIPTION
{}
{}.SH COMMANDS
{}.SH EXIT STATUS
.TP
0
Done.
.TP
1
Failed while running, or verify or diff found a difference.
.TP
2
Bad usage or input.
.TP
75
Stopped by SIGUSR1. The same command goes on from there.
.SH FILES
Under the installation's prefix, share/doc/shardpress has the whole manual, and share/shardpress
the recipes, the schema of jobs and the Slurm scripts.
)",
                     program_version(), roff(program.description), describe_options(program),
                     commands);
}

std::string choices_for(const CommandHelp::Option& option) {
  if (option.name == "--set") return join(job_keys(), "= ") + "=";
  if (option.name == "--dtype") return join(float_type_names(), " ");
  const std::size_t brace = option.value.find('{');
  std::string list = option.name == "--job"  ? recipe_names()
                     : option.name == "--to" ? conversion_formats()
                     : brace == std::string::npos
                         ? ""
                         : option.value.substr(brace + 1, option.value.find('}') - brace - 1);
  std::ranges::replace(list, ',', ' ');
  return list;
}

std::string bash_completion(const CommandHelp& program) {
  std::string cases;
  for (const CommandHelp& command : program.commands) {
    for (const CommandHelp::Option& option : command.options) {
      if (const std::string choices = choices_for(option); !choices.empty())
        cases += fmt::format("  {}:{}:*) words='{}' ;;\n", command.name, option.name, choices);
    }
    cases += fmt::format("  {}:*:-*) words='{}' ;;\n", command.name, join(command.flags(), " "));
  }
  return fmt::format(R"(# shellcheck shell=bash
_shardpress() {{
  local words=
  case ${{COMP_WORDS[1]}}:$3:$2 in
{}  esac
  ((COMP_CWORD > 1)) || words='{} {}'
  mapfile -t COMPREPLY < <(compgen -W "$words" -- "$2")
  [[ ${{COMPREPLY[0]-}} != *= ]] || compopt -o nospace 2>/dev/null
}}
complete -o default -F _shardpress shardpress
)",
                     cases, join(program.command_names(), " "), join(program.flags(), " "));
}

}  // namespace
}  // namespace shardpress

int main(int argc, char** argv) {
  using namespace shardpress;
  if (argc != 3) return 2;
  try {
    write_file(argv[1], manual_page(describe_commands()));
    write_file(argv[2], bash_completion(describe_commands()));
  } catch (const std::exception& error) {
    print_error(error.what());
    return 1;
  }
}
