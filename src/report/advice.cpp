#include "report/advice.h"

#include <fmt/format.h>

#include <nlohmann/json.hpp>

#include "base/private_names.h"
#include "base/regex.h"
#include "base/strings.h"
#include "output/output_folder.h"
#include "plan/engine_check.h"

namespace shardpress {
namespace {

constexpr std::size_t kMostNamed = 5;
constexpr int kHigherBits = 8;

const char* higher_scheme(const Plan& plan) {
  return plan.storage == Storage::kModelOpt ? "FP8_DYNAMIC" : "W8A16";
}

// The part of the names that all share, up to a dot, stands once.
std::string expression_for(const FusedSet& set) {
  std::string_view stem = set.layers.front().module;
  if (set.layers.size() == 1) return escape_regex(stem);
  for (const LinearSpec& layer : set.layers)
    stem = {stem.begin(), std::ranges::mismatch(stem, layer.module).in1};
  stem = stem.substr(0, stem.rfind('.') + 1);
  std::vector<std::string> ends;
  ends.reserve(set.layers.size());
  for (const LinearSpec& layer : set.layers)
    ends.push_back(escape_regex(layer.module.substr(stem.size())));
  return escape_regex(stem) + "(" + join(ends, "|") + ")";
}

// For each module, an expression for it and the layers that engines fuse it with.
std::map<std::string_view, std::string> fused_expressions(const Inventory& model) {
  std::map<std::string_view, std::string> expressions;
  for (const FusedSet& set : model.sets) {
    const std::string expression = expression_for(set);
    for (const LinearSpec& layer : set.layers) expressions[layer.module] = expression;
  }
  return expressions;
}

// Returns the sets' expressions. It takes at most a quarter of them, to leave the job most.
std::vector<std::string> find_worst(const Inventory& model,
                                    const std::vector<LayerOutcome>& outcomes, Advice& advice) {
  const bool saw_inputs = std::ranges::any_of(
      outcomes, [](const LayerOutcome& layer) { return layer.output_error.has_value(); });
  const std::map expressions = fused_expressions(model);
  std::map<std::string, Advice::Loss> worst_of;
  for (const LayerOutcome& layer : outcomes) {
    const std::optional<double> error = saw_inputs ? layer.output_error : layer.weight_error;
    if (!error) continue;
    advice.error_key = saw_inputs ? "output_error" : "weight_error";
    const std::string& module = layer.spec->module;
    Advice::Loss& worst =
        experts_of(module).empty() ? worst_of[expressions.at(module)] : advice.worst_expert;
    if (*error > worst.error) worst = {module, *error};
  }
  std::vector<std::pair<std::string, Advice::Loss>> sets(worst_of.begin(), worst_of.end());
  std::ranges::stable_sort(sets, std::greater(), [](const auto& set) { return set.second.error; });
  const std::size_t count = std::clamp<std::size_t>(sets.size() / 4, 1, kMostNamed);
  std::vector<std::string> chosen;
  for (const auto& [expression, loss] : sets) {
    if (chosen.size() == count || loss.error == 0) break;
    chosen.push_back(expression);
    advice.worst.push_back(loss);
  }
  const bool leaves_work = std::ranges::any_of(outcomes, [&](const LayerOutcome& layer) {
    const std::string& module = layer.spec->module;
    return !experts_of(module).empty() || std::ranges::count(chosen, expressions.at(module)) == 0;
  });
  return leaves_work ? chosen : std::vector<std::string>();
}

// A job refuses an override's section that takes no layer.
void drop_emptied(Json& overrides, const char* stage,
                  const std::map<std::string, std::size_t>& taken, const ModulePattern& spared) {
  std::set<std::size_t> used;
  for (const auto& [module, index] : taken) {
    if (!spared.matches(module)) used.insert(index);
  }
  Json kept = Json::array();
  std::size_t index = 0;
  for (Json& entry : overrides) {
    if (entry.contains(stage) && !used.contains(index++)) entry.erase(stage);
    if (entry.size() > 1) kept.push_back(entry);
  }
  overrides = kept;
}

// The flags that add the advice's entry to the job.
std::string sparing_flags(const Plan& plan, const Advice& advice, const ModulePattern& spared) {
  const Json job = Json::parse(plan.resolved_job);
  const auto flag = [&](const char* key, const Json& value) {
    return value == job.value(key, Json::array())
               ? ""
               : " --set " + shell_word(fmt::format("{}={}", key, value.dump()));
  };
  Json overrides = job.value("overrides", Json::array());
  Json ignore = job.value("ignore", Json::array());
  drop_emptied(overrides, "quantize", plan.method.overridden, spared);
  if (advice.job_key == "ignore")
    drop_emptied(overrides, "prune", plan.method.pruning_overridden, spared);
  (advice.job_key == "ignore" ? ignore : overrides).push_back(Json::parse(advice.entry));
  return flag("overrides", overrides.empty() && job.contains("overrides") ? Json() : overrides) +
         flag("ignore", ignore);
}

// The page is published with the output, so it has base names only.
std::string nearby(const Path& path) { return "./" + base_name(path); }

std::string data_flags(const std::vector<DataFile>& files) {
  if (files.size() == 1) return "--calibration " + shell_word(nearby(files.front().path));
  Json listed = Json::array();
  for (const auto& [path, share] : files)
    listed.push_back({{"path", nearby(path)}, {"share", share}});
  return "--set " + shell_word("calibration.data=" + listed.dump());
}

// More bits do nothing for a layer that is pruned, or that has them already.
bool gains_from_more_bits(const Method& method, const std::string& module) {
  const Quantization* quantization = method.quantization_of(module);
  return quantization != nullptr && quantization->scheme.weights.grid.bits < kHigherBits &&
         method.pruning_of(module) == nullptr;
}

// The plan, with the layers that `spared` matches in more bits, or dense.
Plan sparing(const Plan& plan, const Inventory& model, const ModulePattern& spared,
             bool overrides) {
  Plan other{.method = plan.method, .storage = plan.storage, .packs_all = plan.packs_all};
  Method& method = other.method;
  if (overrides) method.overrides.push_back({scheme_named(higher_scheme(plan))});
  for (const LinearSpec* linear : model.linears()) {
    if (!spared.matches(linear->module)) continue;
    if (overrides) {
      method.overridden[linear->module] = method.overrides.size() - 1;
    } else {
      method.ignored.insert(linear->module);
    }
  }
  return other;
}

}  // namespace

std::string serving_command(const Job& job, const Plan& plan, const std::string& output,
                            std::optional<Engine> engine) {
  if (!job.format->serving_command.empty())
    return fmt::format(fmt::runtime(job.format->serving_command), output,
                       plan.exported ? shell_word(plan.exported->files.front().name) : "");
  if (!engine) return "";
  constexpr std::array kCommands{"transformers serve {0}",
                                 "vllm serve {} --tensor-parallel-size {}",
                                 "python -m sglang.launch_server --model-path {} --tp-size {}",
                                 "trtllm-serve {} --tp_size {}"};
  return fmt::format(fmt::runtime(kCommands.at(static_cast<std::size_t>(*engine))), output,
                     job.serve_tp);
}

Advice advise(const Job& job, const StoredModel& source, const Plan& plan,
              const std::vector<LayerOutcome>& outcomes, Worker worker) {
  const Inventory& model = source.inventory();
  const std::string folder = nearby(job.output);
  const std::string output = shell_word(folder);
  const auto rerun = [&](const char* suffix) {
    std::error_code error;
    std::string line = fmt::format(
        "shardpress compress {} {} --job {} --device {}",
        shell_word(std::filesystem::exists(job.model, error) ? nearby(job.model) : job.model),
        shell_word(folder + suffix), shell_word((Path(folder) / kRunFolder / kJobName).native()),
        worker.device.memory() ? "cuda" : "cpu");
    if (plan.samples) line += " " + data_flags(job.data);
    if (job.statistics)
      line += " --set " + shell_word("calibration.statistics=" + nearby(*job.statistics));
    if (job.quality_check && job.quality_check->data)
      line += fmt::format(" --eval {} --set eval.samples={}",
                          shell_word(nearby(*job.quality_check->data)), job.quality_check->samples);
    return line;
  };
  Advice advice{
      .name = base_name(job.output),
      .commands = {{job.format->bitmask ? "Unpack it for serving" : "Serve it",
                    serving_command(job, plan, output, serving_engine(job, plan.engines))},
                   {"Check its files", "shardpress verify " + output},
                   {"Make it again, on any number of ranks", rerun("-again")}}};
  if (advice.commands.front().line.empty()) advice.commands.erase(advice.commands.begin());
  if (job.format->prefers_later_names && !job.format_options.later_names) {
    advice.commands.front() = {
        "Make it for FastDeploy 2, which silently skips tensors of these names",
        rerun("-later") + " --set format_options.names=later"};
  }

  const std::vector<std::string> sets = find_worst(model, outcomes, advice);
  // Formats with a last pass take one scheme for all layers, and a size has its best mix already.
  if (sets.empty() || job.format->has_last_pass() || job.target_size) return advice;
  const Json match = "re:(" + join(sets, "|") + ")$";
  const ModulePattern spared(match, job.name);
  const auto works = [&](bool with_override) {
    return loads_as_well(job, source, plan, sparing(plan, model, spared, with_override));
  };
  const auto gains = [&](const Advice::Loss& loss) {
    return gains_from_more_bits(plan.method, loss.module);
  };
  const bool overrides = std::ranges::all_of(advice.worst, gains) && works(true);
  if (!overrides && !works(false)) return advice;
  const Json entry =
      overrides ? Json{{"match", match}, {"quantize", {{"scheme", higher_scheme(plan)}}}} : match;
  advice.job_key = overrides ? "overrides" : "ignore";
  advice.entry = entry.dump();
  advice.commands.push_back({"Make it with the worst modules spared",
                             rerun("-spared") + sparing_flags(plan, advice, spared)});
  return advice;
}

}  // namespace shardpress
