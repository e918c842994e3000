#include "plan/layer_choice.h"

#include <fmt/format.h>

#include "base/regex.h"
#include "base/strings.h"
#include "models/tensor_names.h"
#include "plan/layer_names.h"
#include "plan/source.h"

namespace shardpress {
namespace {

using Layers = std::vector<const LinearSpec*>;

std::string such_as(const LinearSpec& example) {
  return "a whole path, such as " + example.module + ", or re: and an expression";
}

// The head and the embedding are listed only if the job has asked for them.
std::set<std::string> find_unrequested(const Job& job, const StoredModel& source) {
  const Inventory& model = source.inventory();
  // The family's choice is for the sake of engines other than llama.cpp.
  const bool takes_all = job.is_continued || job.writes_blocks();
  std::set<std::string> left;
  for (const FusedSet& set : model.sets) {
    for (const LinearSpec& linear : set.layers) {
      if (set.on_request && set.role == Role::kBody && !(set.by_family && takes_all))
        left.insert(linear.module);
    }
  }
  const std::set<std::string> candidates = left;
  for (const ModulePattern& pattern : job.include) {
    const auto matches = [&](const std::string& module) { return pattern.matches(module); };
    std::erase_if(left, matches);
    const auto is_named = [&](const FusedSet& set) {
      return set.role != Role::kBody && names_end(pattern, source.architecture(), set.role);
    };
    if (std::ranges::any_of(candidates, matches) || std::ranges::any_of(model.sets, is_named))
      continue;
    if (!source.is_described() && (pattern.text() == usual_name(Role::kHead) ||
                                   pattern.text() == usual_name(Role::kEmbedding))) {
      throw InputError(job.name,
                       pattern.text() + " cannot be quantized in a '" + model.family + "' model",
                       "remove it from 'include'; that needs a family which calibration takes");
    }
    throw InputError(
        job.name,
        "include entry '" + pattern.text() + "' matches no layer that is left alone by default",
        candidates.empty() ? "remove it" : "name one, such as " + *candidates.begin());
  }
  return left;
}

bool matches_parent(const ModulePattern& pattern, const std::string& name) {
  for (std::size_t dot = name.find('.'); dot != name.npos; dot = name.find('.', dot + 1)) {
    if (pattern.matches(name.substr(0, dot))) return true;
  }
  return false;
}

// An entry that names no layer may name its weight, or a module that holds some, such as a block.
std::vector<std::string> layers_named_by(const ModulePattern& pattern, const Inventory& model,
                                         bool guesses) {
  std::vector<std::string> named;
  for (const FusedSet& set : model.sets) {
    const std::string& fused = set.stored_in;
    const bool names_fused = !fused.empty() && (pattern.matches(fused) ||
                                                pattern.matches(fused.substr(0, fused.rfind('.'))));
    for (const LinearSpec& linear : set.layers) {
      if (names_fused || pattern.matches(linear.module)) named.push_back(linear.module);
    }
  }
  if (!named.empty() || !guesses) return named;
  for (const LinearSpec* linear : model.linears()) {
    if (pattern.matches(linear->weight()) || matches_parent(pattern, linear->module))
      named.push_back(linear->module);
  }
  return named;
}

// Recipes of other tools list heads, routers and tables, which stay as they are in any case.
bool names_other_tensor(const ModulePattern& pattern, const LogicalCheckpoint& source) {
  return pattern.matches("lm_head") || pattern.text() == usual_name(Role::kEmbedding) ||
         std::ranges::any_of(source.tensors(), [&](const auto& each) {
           return pattern.matches(each.first) || matches_parent(pattern, each.first);
         });
}

// Release 0.2.0 split fused experts only in the families that it described, and knew fewer fused
// sets.
void keep_earlier_choice(const Job& job, const StoredModel& source,
                         std::set<std::string>& ignored) {
  if (source.was_always_described()) return;
  const auto is_ignored = [&](const LinearSpec& each) { return ignored.contains(each.module); };
  for (const FusedSet& set : source.inventory().sets) {
    const bool is_divided = job.method.quantizes() && std::ranges::any_of(set.layers, is_ignored);
    if (set.stored_in.empty() && !is_divided) continue;
    for (const LinearSpec& linear : set.layers) ignored.insert(linear.module);
  }
}

std::set<std::string> find_ignored(const Job& job, const StoredModel& source,
                                   const LayerNames& names) {
  const Inventory& model = source.inventory();
  const Layers linears = model.linears();
  std::set<std::string> ignored = find_unrequested(job, source);
  if (ignored.size() == linears.size()) {
    throw InputError(job.model, "has no linear layer in a numbered block, outside towers",
                     linears.empty()
                         ? "see its tensors with `shardpress inspect`"
                         : "ask for layers such as " + linears.front()->module + " with 'include'");
  }
  for (const ModulePattern& pattern : job.ignore) {
    if (job.matches_loaded_names) {
      for (const LinearSpec* linear : linears) {
        if (names.match(pattern, linear->module)) ignored.insert(linear->module);
      }
      continue;
    }
    const std::vector<std::string> named = layers_named_by(pattern, model, !job.is_continued);
    ignored.insert(named.begin(), named.end());
    if (!named.empty() || job.is_continued || names_other_tensor(pattern, source.logical()))
      continue;
    throw InputError(job.name,
                     "ignore entry '" + pattern.text() + "' matches no layer of the model",
                     "remove it, or give " + such_as(*linears.front()));
  }
  if (job.is_continued) keep_earlier_choice(job, source, ignored);
  if (ignored.size() == linears.size() &&
      (job.method.prunes() || job.method.quantizes() || job.method.smoothing)) {
    throw InputError(job.name, "'ignore' matches every linear layer", "narrow it");
  }
  return ignored;
}

std::set<std::string> find_unsmoothed(const Job& job, const Inventory& model,
                                      const LayerNames& names) {
  std::set<std::string> left;
  if (job.smoothing_matches.empty()) return left;
  const Layers linears = model.linears();
  for (const LinearSpec* linear : linears) {
    if (!names.match(job.smoothing_matches, linear->module)) left.insert(linear->module);
  }
  if (left.size() < linears.size()) return left;
  throw InputError(job.name, "'smooth.layers' matches no layer of the model",
                   "remove it, or give " + such_as(*linears.front()));
}

// The forward pass also runs gates that no loader takes quantized, and that no inventory lists.
void add_unlisted_layers(const Job& job, const StoredModel& source, Method& method) {
  if (!source.is_described()) return;
  std::set<std::string_view> listed;
  for (const LinearSpec* linear : source.inventory().linears()) listed.insert(linear->module);
  for (const LinearSpec* linear : source.architecture().linears()) {
    if (!listed.contains(linear->module)) method.ignored.insert(linear->module);
    if (!method.smoothing || job.is_continued || !method.ignored.contains(linear->module)) continue;
    const auto is_named = [&](const ModulePattern& pattern) {
      return pattern.matches(linear->weight()) || matches_parent(pattern, linear->weight());
    };
    if (std::ranges::none_of(job.ignore, is_named)) method.followers.insert(linear->module);
  }
}

// The recipes for mixtures would otherwise be told to change an override that the user never wrote.
void check_has_experts(const Job& job, const StoredModel& source) {
  constexpr const char* kTypicalExpert = "model.layers.0.mlp.experts.0.up_proj";
  const Layers linears = source.inventory().linears();
  const auto is_routed = [](const LinearSpec* each) { return !experts_of(each->module).empty(); };
  if (!job.is_recipe || std::ranges::any_of(linears, is_routed)) return;
  for (std::size_t i = 0; i < job.override_matches.size(); ++i) {
    if (!job.override_matches[i].matches(kTypicalExpert)) continue;
    if (std::ranges::any_of(linears, [&](const LinearSpec* each) {
          return job.override_matches[i].matches(each->module);
        }))
      continue;
    check_experts(job, source);
    const bool is_float = job.method.overrides[i].scheme.weights.grid.floating;
    throw InputError(job.model, "has no routed experts, which " + job.name + " is for",
                     fmt::format("use --job {}", is_float ? "nvfp4-best" : "w4a16-best"));
  }
}

// For each layer that takes one of a stage's overrides, its index. A section that no layer takes
// would still choose the type, and ask for data.
std::map<std::string, std::size_t> assign_overrides(const Job& job, const LayerNames& names,
                                                    const Layers& linears,
                                                    const std::vector<ModulePattern>& matches,
                                                    const std::string& stage, bool has_own) {
  std::map<std::string, std::size_t> assigned;
  std::set<std::size_t> used;
  const bool is_translated = !job.remarks.empty();
  for (const LinearSpec* linear : linears) {
    for (std::size_t i = 0; i < matches.size(); ++i) {
      if (names.match(matches[i], linear->module)) assigned[linear->module] = i;
    }
    if (assigned.contains(linear->module)) used.insert(assigned[linear->module]);
  }
  for (std::size_t i = 0; i < matches.size(); ++i) {
    if (used.contains(i) || job.is_continued) continue;
    throw InputError(
        job.name,
        fmt::format("{} '{}' matches no linear layer that is not ignored or overridden later",
                    is_translated ? "the target" : "the override for", matches[i].text()),
        "remove it, or give " + such_as(*linears.front()));
  }
  // A GGUF file takes its name from the job's mix, even if that is left no layer.
  const bool names_file = job.writes_blocks() && stage == "quantize";
  if (has_own && !names_file && assigned.size() == linears.size()) {
    if (is_translated)
      throw InputError(job.name, "its other targets leave no layer to the first for Linear",
                       "remove that group or modifier");
    throw InputError(job.name, "'overrides' leaves no layer to '" + stage + "'",
                     "move the widest override's settings into '" + stage + "'");
  }
  return assigned;
}

std::vector<ModulePattern> quantizing_matches(const Job& job, const Inventory& model) {
  std::vector<ModulePattern> matches = job.override_matches;
  for (const FusedSet& set : model.sets) {
    for (ModulePattern& each : matches) {
      if (set.role != Role::kBody && each.text() == usual_name(set.role))
        each = {set.layers.front().module, job.name};
    }
  }
  return matches;
}

void note_ends(const Job& job, const Inventory& model, Method& method) {
  for (const FusedSet& set : model.sets) {
    const std::string& module = set.layers.front().module;
    if (set.role == Role::kBody) continue;
    method.ends.insert(module);
    if (method.quantization_of(module) != nullptr) continue;
    throw InputError(
        job.name,
        "asks for " + module + ", which can only be quantized, and " +
            (method.ignored.contains(module) ? "'ignore' matches it" : "gives it no scheme"),
        "give it an override with 'quantize' and keep it out of 'ignore', or leave it dense");
  }
}

// Even where the format fuses nothing, some schemes share a scale among the layers of a set.
void check_treated_alike(const Job& job, const Layers& layers, const std::string& all,
                         const Method& method, bool are_fused) {
  const auto is_ignored = [&](const LinearSpec* each) {
    return method.ignored.contains(each->module);
  };
  const auto kept = std::ranges::find_if_not(layers, is_ignored);
  if (kept == layers.end()) return;
  const std::string& first = (*kept)->module;
  for (const LinearSpec* other : layers) {
    if (method.quantization_of(other->module) == method.quantization_of(first)) continue;
    if (!is_ignored(other)) {
      throw InputError(
          job.name,
          fmt::format("'overrides' treats {} and {} differently, and serving engines fuse them",
                      first, other->module),
          "match all of " + all + " with one override, or none");
    }
    if (!are_fused) continue;
    throw InputError(job.name,
                     fmt::format("the job ignores {} but not {}, and serving engines fuse them",
                                 other->module, first),
                     "ignore all of " + all + ", or none");
  }
}

bool is_asked_for(const Job& job, const std::string& tensor) {
  const auto is_named = [&](const std::vector<ModulePattern>& patterns) {
    return std::ranges::any_of(patterns, [&](const ModulePattern& pattern) {
      return pattern.matches(tensor) || pattern.matches(tensor.substr(0, tensor.rfind('.')));
    });
  };
  return !is_named(job.ignore) && (job.method.quantization || job.method.pruning ||
                                   is_named(job.override_matches) || is_named(job.pruning_matches));
}

// An entry for the same module in every block. Without backslashes, it is the same in JSON.
std::string ignore_entry(std::string_view tensor) {
  std::string entry = "re:.*";
  for (const std::string_view part : parts_of(tensor.substr(0, tensor.rfind('.')))) {
    if (is_number(part)) {
      entry = "re:.*";
    } else {
      entry.append(escape_regex(part)).append("[.]");
    }
  }
  return entry;
}

}  // namespace

void choose_layers(const Job& job, const StoredModel& source, const OutputFormat& format,
                   Method& method) {
  const Inventory& model = source.inventory();
  check_has_experts(job, source);
  const LayerNames names(job, source);
  method.ignored = find_ignored(job, source, names);
  method.unsmoothed = find_unsmoothed(job, model, names);
  add_unlisted_layers(job, source, method);
  Layers chosen = model.linears();
  std::erase_if(chosen,
                [&](const LinearSpec* each) { return method.ignored.contains(each->module); });
  method.overridden = assign_overrides(job, names, chosen, quantizing_matches(job, model),
                                       "quantize", method.quantization.has_value());
  note_ends(job, model, method);
  std::erase_if(chosen, [&](const LinearSpec* each) { return method.ends.contains(each->module); });
  method.pruning_overridden = assign_overrides(job, names, chosen, job.pruning_matches, "prune",
                                               method.pruning.has_value());
  if (job.writes_blocks()) return;
  std::map<std::string, Layers> mixtures;
  for (const FusedSet& set : model.sets) {
    Layers layers;
    std::vector<std::string> modules;
    for (const LinearSpec& linear : set.layers) {
      layers.push_back(&linear);
      modules.push_back(linear.module);
      if (format.fuses_layers) mixtures[experts_of(linear.module)].push_back(&linear);
    }
    check_treated_alike(job, layers, join(modules, ", "), method, format.fuses_layers);
  }
  mixtures.erase("");
  for (const auto& [experts, layers] : mixtures)
    check_treated_alike(job, layers, experts, method, true);
}

void check_experts(const Job& job, const StoredModel& model) {
  for (const std::string& name : model.inventory().unsplit_experts) {
    if (job.is_continued || !is_asked_for(job, name)) continue;
    const SourceTensor& tensor = model.checkpoint().tensor(name);
    throw InputError(
        tensor.file,
        fmt::format("tensor '{}' of shape {} holds experts in a layout that is not known for a "
                    "'{}' model, so they cannot be compressed",
                    name, format_shape(tensor.shape), model.inventory().family),
        fmt::format("save the model with a matrix for each expert and projection, or leave the "
                    "experts as they are by adding '{}' to 'ignore'",
                    ignore_entry(name)));
  }
}

}  // namespace shardpress
