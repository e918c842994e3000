#include "plan/unwalked_layers.h"

#include <fmt/format.h>
#include <algorithm>
#include <set>
#include "base/strings.h"

namespace shardpress {

namespace {

constexpr const char* kRemedy =
    "give it an override that needs no data, or remove it from 'include'";

std::vector<const LinearSpec*> unwalked_layers(const StoredModel& model, const Method& method) {
  std::set<std::string_view> walked;
  for (const LinearSpec* linear : model.architecture().linears()) walked.insert(linear->module);
  std::vector<const LinearSpec*> layers = model.inventory().linears();
  std::erase_if(layers, [&](const LinearSpec* each) {
    return walked.contains(each->module) || !method.changes(each->module);
  });
  return layers;
}

}  // namespace

std::optional<Method> streamed_method(const StoredModel& model, const Method& method) {
  if (!method.walks_blocks()) return method;
  if (unwalked_layers(model, method).empty()) return std::nullopt;
  Method rest = method;
  for (const LinearSpec* linear : model.architecture().linears())
    rest.ignored.insert(linear->module);
  return rest;
}

void check_walkable(const Job& job, const StoredModel& model, const Method& method, Log& log) {
  const Architecture& architecture = model.architecture();
  const AttentionOp* attention = architecture.attention();
  if (method.fp8_kv_cache && attention != nullptr && attention->is_latent) {
    throw InputError(job.name,
                     "'kv_cache' scales keys and values, and this model caches a latent instead",
                     "remove 'kv_cache'");
  }
  const std::vector<const LinearSpec*> layers = unwalked_layers(model, method);
  for (const LinearSpec* linear : layers) {
    const std::string& module = linear->module;
    if (std::ranges::any_of(architecture.blocks, [&](const BlockSpec& each) {
          return module.starts_with(each.prefix);
        })) {
      throw InputError(job.name,
                       fmt::format("{} is no part of a '{}' block, so it cannot be calibrated",
                                   module, architecture.family),
                       "add it to 'ignore', or use a job that needs no data");
    }
    const Pruning* pruning = method.pruning_of(module);
    const Quantization* quantization = method.quantization_of(module);
    if ((pruning != nullptr && (pruning->needs().statistics || method.keeps.masks)) ||
        (quantization != nullptr && quantization->scheme.has_static_inputs())) {
      throw InputError(job.name,
                       fmt::format("'include' names {}, which calibration does not run, so it can "
                                   "have no input scale, no pruning by data and no kept mask",
                                   module),
                       kRemedy);
    }
    if (method.strict && quantization != nullptr && quantization->needs().statistics) {
      throw InputError(job.name,
                       module +
                           " can only be rounded to nearest, since calibration does not run it, "
                           "and the job is strict",
                       kRemedy);
    }
  }
  if (layers.empty()) return;
  log.info(
      fmt::format("compressing {} without data, since calibration does not run them, such as {}",
                  counted(std::ssize(layers), "layer"), layers.front()->module));
}

}  // namespace shardpress
