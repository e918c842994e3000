#include "plan/source.h"

#include <fmt/format.h>

#include <algorithm>
#include <array>
#include <nlohmann/json.hpp>

#include "calibrate/saved_statistics.h"
#include "transform/model_views.h"
#include "transform/rotation.h"

namespace shardpress {

namespace {

void describe_whole(StoredModel& model) {
  static_cast<void>(model.architecture());
  model.describe_prediction_layer([](const std::string& /*module*/) { return true; });
}

StoredModel transformed(StoredModel model,
                        const std::function<Transformed(const StoredModel&)>& transform) {
  const auto from = std::make_shared<const StoredModel>(std::move(model));
  return {from, transform(*from)};
}

KeptExperts kept_experts_of(const Job& job, const StoredModel& model) {
  const double fraction = job.expert_pruning.value().fraction;
  check_expert_removal(model, fraction, job.name);
  KeptExperts kept = job.kept_experts;
  for (const BlockSpec& block : model.architecture().blocks) {
    if (!block.mixture) continue;
    kept.try_emplace(block.name(), best_experts(*block.mixture, fraction,
                                                std::vector<double>(block.experts().size())));
  }
  return kept;
}

void check_may_quantize(const Job& job, const StoredModel& model, const std::string& module) {
  if (!predicts_tokens(model.checkpoint().config()))
    throw InputError(job.name, "asks for " + module + ", but the model predicts no tokens",
                     "leave that layer dense");
  if (job.writes_blocks() || (job.format->storage != Storage::kNativeFp8 && !job.format->bitmask &&
                              !job.format->has_last_pass()))
    return;
  throw InputError(job.name,
                   fmt::format("the format {} has no quantized {}", job.format->name, module),
                   "leave that layer dense");
}

// GGUF's mixes take in both tables. One that serves as both stays one, and counts as the embedding.
bool mix_takes_end(const Job& job, const StoredModel& model, Role role) {
  const Architecture& architecture = model.architecture();
  const bool is_one = architecture.head == architecture.embedding;
  const auto spares = [&](const ModulePattern& each) {
    return names_end(each, architecture, role) || each.matches(end_module(architecture, role)) ||
           (is_one && names_end(each, architecture, Role::kHead));
  };
  return job.writes_blocks() && job.method.quantization && (!is_one || role != Role::kHead) &&
         std::ranges::none_of(job.ignore, spares);
}

// The head and the embedding, as far as the job quantizes them.
std::vector<Role> ends_of(const Job& job, const StoredModel& model) {
  if (!model.is_described() || job.is_continued) return {};
  const Architecture& architecture = model.architecture();
  std::vector<Role> ends;
  for (const Role role : {Role::kEmbedding, Role::kHead}) {
    const auto names = [&](const ModulePattern& each) {
      return names_end(each, architecture, role);
    };
    if (std::ranges::none_of(job.include, names) &&
        std::ranges::none_of(job.override_matches, names) && !mix_takes_end(job, model, role))
      continue;
    const std::string module = end_module(architecture, role);
    if (std::ranges::any_of(job.ignore, names)) {
      throw InputError(job.name, "asks for " + module + " to be quantized, and 'ignore' names it",
                       "remove one of the two, as with --set 'ignore=[]'");
    }
    check_may_quantize(job, model, module);
    ends.push_back(role);
  }
  return ends;
}

// Calibration runs a prediction layer that the job includes, or that its saved statistics cover.
void choose_prediction_layer(const Job& job, StoredModel& model) {
  if (!model.is_described() || !job.method.walks_blocks() || job.is_continued ||
      job.writes_blocks())
    return;
  if (job.statistics) {
    model.describe_prediction_layer(SavedStatistics::sites_in(*job.statistics));
  } else if (!job.include.empty()) {
    model.describe_prediction_layer([&](const std::string& module) {
      return std::ranges::any_of(job.include,
                                 [&](const ModulePattern& each) { return each.matches(module); });
    });
  }
}

}  // namespace

StoredModel read_source(const Job& job, Log& log) {
  StoredModel model(job.model, job.dtype);
  const FloatType type = model.cast().value_or(model.logical().model_type());
  const bool stores_codes =
      job.format->storage != Storage::kDense && !model.inventory().has_conv1d();
  const bool awaits_schemes = job.document->contains("target_size");
  for (const Quantization* each : job.method.quantizations()) {
    const FloatType decoded = each->scheme.weights.decoded_type(type);
    if (model.cast() || !stores_codes || awaits_schemes || decoded == type || job.writes_blocks())
      continue;
    log.info(fmt::format("casting the model to {}, to which loaders decode {}", torch_name(decoded),
                         each->scheme.name));
    model.cast_to(decoded);
  }
  for (const std::string& note : model.checkpoint().notes()) log.warn(note);
  model.keep_weights_only();
  if (job.rotation || job.expert_pruning) describe_whole(model);
  return model;
}

StoredModel open_source(const Job& job, Log& log) {
  StoredModel model = read_source(job, log);
  if (job.expert_pruning) {
    model = transformed(std::move(model), [&](const StoredModel& whole) {
      return remove_experts(whole, kept_experts_of(job, whole));
    });
    if (job.rotation) describe_whole(model);
  }
  if (const std::optional<std::uint64_t> seed = job.rotation) {
    model = transformed(std::move(model),
                        [&](const StoredModel& plain) { return rotate_model(plain, *seed); });
  }
  const std::vector<Role> ends = ends_of(job, model);
  const bool stays_tied = job.writes_blocks() && std::ranges::count(ends, Role::kHead) == 0;
  if (!ends.empty() && !stays_tied && model.architecture().tied) {
    model = transformed(std::move(model), [](const StoredModel& tied) {
      Transformed view{stored_view(tied)};
      untie(tied, view);
      return view;
    });
  }
  choose_prediction_layer(job, model);
  for (const Role role : ends) model.list_end(role, job.method.walks_blocks());
  return model;
}

void check_side_files(const Job& job, const SideFiles& files) {
  // All of these are made for the source's features, and an adapter for its experts too.
  constexpr std::array kBound{"adapter_config.json", "modules.json", "kv_cache_scale.json",
                              "colbert_linear.pt", "sparse_linear.pt"};
  const std::size_t count = job.rotation ? kBound.size() : job.expert_pruning ? 1 : 0;
  for (const std::string name : std::span(kBound).first(count)) {
    if (std::ranges::count(files.carried, name) == 0) continue;
    const char* key = job.rotation ? "rotate" : "prune_experts";
    throw InputError(
        Path(job.model) / name,
        fmt::format("describes a part of the model that '{}' would make wrong", key),
        fmt::format("remove '{}', or move that file away to do without the part", key));
  }
}

std::string end_module(const Architecture& model, Role role) {
  const auto [embedding, head] =
      model.tied.value_or(Architecture::Untied{model.embedding, model.head});
  return module_of(role == Role::kHead ? head : embedding);
}

std::string_view usual_name(Role role) { return role == Role::kHead ? "lm_head" : "embed_tokens"; }

bool names_end(const ModulePattern& entry, const Architecture& model, Role role) {
  const std::string module = end_module(model, role);
  if (entry.text() == usual_name(role)) return true;
  return entry.matches(module) && entry.text().find(last_part(module)) != std::string::npos;
}

}  // namespace shardpress
