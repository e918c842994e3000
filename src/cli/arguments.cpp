#include "cli/arguments.h"

#include <fmt/format.h>

#include <CLI/CLI.hpp>
#include <cmath>

#include "base/strings.h"
#include "device/module.h"
#include "recipe/built_in.h"

namespace shardpress {
namespace {

constexpr int kMostThreads = 1024;
constexpr int kLargestCount = 100'000'000;
constexpr const char* kKindsOfData = "A file or folder of text, chats or token ids";
constexpr const char* kShareOfMemory = "nine tenths of its share of the allocation";

CLI::Validator whole_number(int least, int most) {
  const auto check = [=](std::string& text) {
    // CLI11 would read 010 as 8.
    while (text.size() > 1 && text[0] == '0' && '0' <= text[1] && text[1] <= '9') text.erase(0, 1);
    return CLI::Range(least, most)(text).empty()
               ? ""
               : fmt::format("'{}' is not a whole number from {} to {}", text, least, most);
  };
  return {check, ""};
}

CLI::Validator one_of(const std::vector<std::string>& names) {
  const auto check = [=](std::string& text) {
    text = lower_case(text);
    return std::ranges::count(names, text) > 0
               ? ""
               : fmt::format("'{}' is none of {}", text, join(names, ", "));
  };
  return {check, "{" + join(names, ",") + "}"};
}

template <class Size>
void add_size(CLI::App& command, const std::string& flag, Size& size, const std::string& help) {
  const auto read = [flag, &size](const std::string& text) {
    const Index bytes = parse_size(text).value_or(-1);
    if (bytes < 0) {
      throw InputError(flag, "'" + text + "' is not a size",
                       "give bytes, or a size such as 60GB or 40GiB");
    }
    size = bytes;
  };
  command.add_option_function<std::string>(flag, read, help)->type_name("SIZE");
}

void add_threads(CLI::App& command, Placement& placement) {
  command
      .add_option("--threads", placement.threads,
                  "Threads per rank; by default, its share of the cores it may run on")
      ->transform(whole_number(1, kMostThreads));
}

void add_timeout(CLI::App& command, Placement& placement) {
  constexpr int kWeek = 7 * 24 * 3600;
  command
      .add_option("--timeout", placement.timeout,
                  "End the job if a rank is dead or stuck for this long; by default " +
                      std::to_string(kDefaultTimeout) + ", and 0 for never")
      ->type_name("SECONDS")
      ->transform(whole_number(0, kWeek));
}

void add_placement(CLI::App& command, Placement& placement) {
  command.add_option("--device", placement.device, "Where to compute")
      ->transform(one_of({"auto", "cpu", "cuda"}));
  add_threads(command, placement);
  add_size(command, "--device-memory", placement.device_memory,
           "GPU memory per rank; by default, nine tenths of its share of what is free");
}

void add_budget(CLI::App& command, Placement& placement, const std::string& default_memory,
                const std::string& default_scratch) {
  add_size(command, "--memory", placement.budget.memory,
           "Memory per rank; by default, " + default_memory);
  command
      .add_option_function<std::string>(
          "--scratch", [&](const std::string& text) { placement.budget.scratch = text; },
          "A folder on each node for what does not fit in memory; by default, " + default_scratch)
      ->type_name("DIR");
}

void add_job(CLI::App& command, CompressArguments& arguments, Placement& placement) {
  JobRequest& request = arguments.request;
  command.add_option("MODEL", request.model, "A folder, a file, or a hub name in the local cache");
  command.add_option("OUTPUT", request.output, "The folder to write");
  command.add_option("--job", request.job,
                     "A job file, llm-compressor's recipe.yaml, or a recipe: " + recipe_names());
  command.add_option("--calibration", request.calibration, kKindsOfData);
  command.add_option(
      "--eval", request.eval,
      "Data on which to compare the output with the source; by default, any held-out samples");
  command.add_option("--set", request.settings, "Set a dotted job key; may be repeated")
      ->type_name("KEY=VALUE")
      ->allow_extra_args(false);
  command
      .add_option("--engine", request.engine,
                  "The engine that will load the output; by default auto")
      ->transform(one_of({"auto", "transformers", "vllm", "sglang", "trtllm", "llama.cpp", "any"}));
  command.add_flag("--overwrite", arguments.overwrite, "Replace an earlier output");
  command
      .add_option("--groups", placement.groups,
                  "Data-parallel groups of ranks: 1, 2, 4 or 8; by default, one per node")
      ->transform(whole_number(1, kParts));
}

CLI::App* add_compress(CLI::App& app, CompressArguments& arguments, Placement& placement) {
  CLI::App* command = app.add_subcommand("compress", "Quantize or prune a checkpoint");
  add_job(*command, arguments, placement);
  add_budget(*command, placement, kShareOfMemory, "the output");
  return command;
}

CLI::App* add_plan(CLI::App& app, PlanArguments& arguments) {
  constexpr int kMostRanks = 4096;
  CLI::App* command = app.add_subcommand(
      "plan", "Check a job from headers alone, and forecast its size, memory and time");
  add_job(*command, arguments.job, arguments.placement);
  add_budget(*command, arguments.placement, "as much as the job can use", "the output");
  add_placement(*command, arguments.placement);
  add_timeout(*command, arguments.placement);
  command->add_option("--ranks", arguments.ranks, "The ranks to plan for; by default 1")
      ->transform(whole_number(1, kMostRanks));
  command
      ->add_option("--ranks-per-node", arguments.ranks_per_node,
                   "Ranks on each node; by default all, or eight with GPUs")
      ->transform(whole_number(1, kMostRanks));
  command
      ->add_option("--rates", arguments.rates,
                   "What `selftest --json` prints, or a rank's speeds as under 'rates' in --json")
      ->type_name("FILE");
  CLI::Option* json = command->add_flag("--json", arguments.json, "Print the result as JSON");
  command->add_flag("--sbatch", arguments.sbatch, "Print a script to submit to Slurm")
      ->excludes(json);
  return command;
}

CLI::App* add_eval(CLI::App& app, EvalArguments& arguments) {
  CLI::App* command = app.add_subcommand("eval", "Measure perplexity, and KL from a reference");
  command->add_option("MODEL", arguments.model, "A dense or compressed checkpoint")->required();
  command->add_option("--data", arguments.data, kKindsOfData)->required();
  CLI::Option* reference =
      command->add_option("--reference", arguments.reference, "The model to compare with");
  const auto read_limit = [&](double limit) {
    if (std::isnan(limit) || limit < 0)
      throw InputError("--max-kl", "is no KL", "give a number of nats, such as 0.05");
    arguments.max_kl = limit;
  };
  command
      ->add_option_function<double>("--max-kl", read_limit, "Exit with 1 if the KL is above this")
      ->needs(reference);
  command->add_option("--samples", arguments.samples, "Windows to score; by default, all")
      ->transform(whole_number(1, kLargestCount));
  command
      ->add_option("--length", arguments.length,
                   "Tokens per window; by default 2048, or the context if shorter")
      ->transform(whole_number(2, kLargestCount));
  command
      ->add_option("--precision", arguments.precision,
                   "The precision of GEMM operands; auto is bfloat16 on a GPU")
      ->transform(one_of({"auto", "float32"}));
  command->add_flag("--json", arguments.json, "Print the result as JSON");
  return command;
}

CLI::App* add_convert(CLI::App& app, ConvertRequest& request) {
  constexpr int kMostDevices = 4096;
  CLI::App* command =
      app.add_subcommand("convert", "Decompress, cast, rename or reshard, or change the format");
  command->add_option("INPUT", request.input, "A dense or compressed checkpoint")->required();
  command
      ->add_option("OUTPUT", request.output,
                   "The folder to write; for torch and mindspore, the file")
      ->required();
  command
      ->add_option_function<std::string>(
          "--to", [&](const std::string& name) { request.format = lower_case(name); },
          "One of " + conversion_formats())
      ->type_name("FORMAT")
      ->required();
  command->add_option("--dtype", request.dtype, "Cast floats to float32, bfloat16 or float16");
  command->add_option("--rename", request.renames, "Replace a part of names; may be repeated")
      ->type_name("OLD=NEW")
      ->allow_extra_args(false);
  command->add_option("--ignore", request.ignore, "Layers to leave unmasked; may be repeated")
      ->type_name("MODULE|re:EXPRESSION")
      ->allow_extra_args(false);
  add_size(*command, "--max-shard-size", request.max_shard_bytes,
           "The most that a file of weights holds; by default 5GB");
  for (const auto& [key, help] : {std::pair("tp", "For trtllm, the tensor-parallel degree"),
                                  {"pp", "For trtllm, the pipeline-parallel degree"}}) {
    const auto set = [&, name = std::string(key)](int degree) {
      request.options.push_back(name + "=" + std::to_string(degree));
    };
    command->add_option_function<int>(std::string("--") + key, set, help)
        ->transform(whole_number(1, kMostDevices));
  }
  command
      ->add_option_function<std::vector<std::string>>(
          "--option",
          [&](const std::vector<std::string>& all) {
            request.options.insert(request.options.end(), all.begin(), all.end());
          },
          "One of the format's options; may be repeated")
      ->type_name("KEY=VALUE")
      ->allow_extra_args(false);
  command->add_option("--copy", request.copy, "More files of the input to copy; may be repeated")
      ->type_name("PATTERN")
      ->allow_extra_args(false);
  command->add_flag("--overwrite", request.overwrite, "Replace an earlier output");
  return command;
}

CLI::App* add_strip(CLI::App& app, StripRequest& request) {
  CLI::App* command = app.add_subcommand(
      "strip", "Empty the weights of a TensorRT-LLM checkpoint, as trtllm-prune does");
  command->add_option("--checkpoint_dir", request.checkpoint, "The checkpoint")
      ->type_name("DIR")
      ->required();
  command
      ->add_option("--out_dir", request.output,
                   "The folder to write; by default, the same name with .pruned")
      ->type_name("DIR");
  command->add_flag("--prune_all", request.everything, "Empty every tensor");
  command->add_flag("--overwrite", request.overwrite, "Replace an earlier output");
  return command;
}

CLI::App* add_inspect(CLI::App& app, InspectArguments& arguments) {
  CLI::App* command =
      app.add_subcommand("inspect", "Show tensors, schemes, sparsity and serving degrees");
  command->add_option("CHECKPOINT", arguments.checkpoint, "A folder, a file, or a hub name")
      ->required();
  command->add_flag("--json", arguments.json, "Print the result as JSON, with every tensor");
  return command;
}

CLI::App* add_describe(CLI::App& app, DescribeArguments& arguments) {
  CLI::App* command =
      app.add_subcommand("describe", "List the tensors that a config calls for, as JSON");
  command->add_option("CONFIG", arguments.config, "A config.json, or its folder")->required();
  return command;
}

CLI::App* add_verify(CLI::App& app, VerifyArguments& arguments) {
  CLI::App* command = app.add_subcommand(
      "verify", "Check an output's checksums, index and config against its files");
  command->add_option("OUTPUT", arguments.output, "What compress or convert wrote")->required();
  command->add_flag("--json", arguments.json, "Print the result as JSON");
  return command;
}

CLI::App* add_diff(CLI::App& app, DiffArguments& arguments) {
  CLI::App* command = app.add_subcommand("diff", "Compare two checkpoints' decoded tensors");
  command->add_option("A", arguments.a, "The checkpoint that errors are relative to")->required();
  command->add_option("B", arguments.b, "The checkpoint to compare, in any format")->required();
  return command;
}

CLI::App* add_selftest(CLI::App& app, SelftestArguments& arguments) {
  CLI::App* command =
      app.add_subcommand("selftest", "Check the device and the links between ranks, and time them");
  command->add_flag("--quick", arguments.options.quick, "Use tiny sizes, whose rates mean little");
  command
      ->add_option("--scratch", arguments.options.scratch,
                   "A folder that all ranks share; by default, the system's temporary folder")
      ->type_name("DIR");
  command->add_flag("--json", arguments.json, "Print the result as JSON");
  return command;
}

// The commands, and where their arguments go.
struct CommandLine {
  CommandLine() {
    app.set_version_flag("--version", std::string(program_version()),
                         "Print the versions of the program and of its MPI, BLAS, CUDA and NCCL");
    app.require_subcommand(0, 1);
    add_placed(add_compress(app, compress, placement), compress);
    add(add_plan(app, plan), plan, on_cpu);
    add_budget(*add_placed(add_eval(app, eval), eval), placement, kShareOfMemory,
               "the system's temporary folder");
    add_on_cpu(add_convert(app, convert), convert);
    add_on_cpu(add_strip(app, strip), strip);
    add_on_cpu(add_inspect(app, inspect), inspect);
    add_on_cpu(add_describe(app, description), description);
    add_on_cpu(add_verify(app, verify), verify);
    add_on_cpu(add_diff(app, diff), diff);
    add_placed(add_selftest(app, selftest), selftest);
  }

  template <class Own>
  void add(CLI::App* command, const Own& own, const Placement& where) {
    command->footer("Examples:\n  " + join(examples_of(command->get_name()), "\n  "));
    command->callback([this, &own, &where] { result = {own, where}; });
  }
  template <class Own>
  CLI::App* add_placed(CLI::App* command, const Own& own) {
    add_placement(*command, placement);
    add_timeout(*command, placement);
    add(command, own, placement);
    return command;
  }
  template <class Own>
  void add_on_cpu(CLI::App* command, const Own& own) {
    add_threads(*command, on_cpu);
    add_timeout(*command, on_cpu);
    add(command, own, on_cpu);
  }

  CLI::App app{
      "Quantizes, prunes and converts language-model checkpoints, alone or under mpirun or srun.",
      "shardpress"};
  Placement placement;
  Placement on_cpu{.device = "cpu"};
  CompressArguments compress;
  PlanArguments plan;
  EvalArguments eval;
  ConvertRequest convert;
  StripRequest strip;
  InspectArguments inspect;
  DescribeArguments description;
  VerifyArguments verify;
  DiffArguments diff;
  SelftestArguments selftest;
  std::optional<Arguments> result;
};

CommandHelp describe(const CLI::App& command) {
  CommandHelp help{command.get_name(), command.get_description()};
  for (const CLI::Option* option : command.get_options()) {
    help.options.push_back(
        {option->get_name(),
         option->get_type_size() == 0 || option->get_positional() ? "" : option->get_type_name(),
         option->get_description()});
  }
  for (const CLI::App* inner : command.get_subcommands({}))
    help.commands.push_back(describe(*inner));
  return help;
}

// Rewords CLI11's obscure parse errors, and keeps its plain ones.
std::string describe_fault(const CLI::App& command, const CLI::ParseError& error) {
  std::string message = error.what();
  for (const CLI::Option* option : command.get_options()) {
    const std::string name = option->get_name();
    if (error.get_name() == "ArgumentMismatch" && message.starts_with(name + ":"))
      return name + (option->count() > 1 ? " is given more than once" : " has no value after it");
    if (error.get_name() == "ConversionError" && message.find(name + " = ") != std::string::npos)
      return name + (option->get_expected_min() == 0 ? " takes no value" : " takes a number");
  }
  return message;
}

}  // namespace

CommandHelp describe_commands() { return describe(CommandLine().app); }

Arguments parse_arguments(int count, const char* const* words) {
  CommandLine line;
  try {
    line.app.parse(count, words);
  } catch (const CLI::CallForHelp&) {
    return {TextToShow{line.app.help()}, line.on_cpu};
  } catch (const CLI::CallForVersion&) {
    return {TextToShow{"shardpress " + std::string(program_version()) +
                       "\nMPI: " + Cluster::library() + "\n" + describe_device_libraries()},
            line.on_cpu};
  } catch (const CLI::ParseError& error) {
    const std::vector<CLI::App*> chosen = line.app.get_subcommands();
    throw explain_usage(describe(line.app), chosen.empty() ? "" : chosen.front()->get_name(),
                        line.app.remaining(true),
                        describe_fault(chosen.empty() ? line.app : *chosen.front(), error));
  }
  if (!line.result) throw explain_usage(describe(line.app), "", {}, "names no command");
  return *line.result;
}

}  // namespace shardpress
