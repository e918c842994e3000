#include "plan/calibration.h"

#include <fmt/format.h>

#include <algorithm>
#include <array>
#include <nlohmann/json.hpp>
#include <ranges>
#include <set>

#include "base/strings.h"
#include "data/samples/shared_samples.h"
#include "data/tokenizer/tokenizer.h"
#include "plan/mixed_data.h"
#include "recipe/document.h"
#include "runtime/checks.h"
#include "runtime/packing.h"

namespace shardpress {
namespace {

void check_enough_tokens(const Job& job, Index tokens, const Method& method,
                         const Architecture& model, Log& log) {
  const Path source = job.statistics.value_or(job.data_name());
  if (tokens < model.hidden && !job.is_continued) {
    throw InputError(
        source,
        fmt::format("gives only {} for a hidden size of {}, and a model fitted to so few can be "
                    "worse than one that is plainly rounded",
                    counted(tokens, "calibration token"), model.hidden),
        "check that the file holds what you meant, and give more text, or more or longer samples; "
        "or use a job that needs no data");
  }
  // Experts are left out, since they borrow tokens.
  for (const BlockSpec& block : model.blocks) {
    for (const LinearSpec& linear :
         block.sites | std::views::transform(&Site::linears) | std::views::join) {
      if (tokens >= linear.columns || !method.of(linear.module).needs().hessian) continue;
      const std::string problem =
          fmt::format("{} cannot determine the Hessian of {}, which has {} columns",
                      counted(tokens, "calibration token"), linear.module, linear.columns);
      if (method.strict)
        throw InputError(source, problem + ", and the job is strict", "calibrate on more text");
      return log.warn(problem +
                      "; such modules stay near plain rounding, and the report marks each");
    }
  }
}

void plan_held_out(const Job& job, Index samples, Plan& plan, Log& log) {
  if (job.held_out == 0) return;
  if (samples == 1) {
    throw InputError(job.data_name(), "gives only one sample, so none can be held out",
                     "give more, or use --set calibration.held_out=0");
  }
  const auto share = static_cast<Index>(job.held_out * static_cast<double>(samples));
  plan.held_out = std::max<Index>(1, share);
  log.info(fmt::format("holding {} out of every fit", counted(plan.held_out, "sample")));
  if (plan.method.needs().held_out || (job.quality_check && !job.quality_check->data)) return;
  log.warn("this job has no refinement to check, so the held-out samples are wasted");
}

// A job that is planned without data has samples without rows.
void pretend_samples(const Job& job, const StoredModel& model, Index length, Plan& plan, Log& log) {
  plan.samples.emplace();
  check_runnable(model, length, log);
  log.info(fmt::format("there is no data, so assuming {} of {}", counted(job.samples, "sample"),
                       counted(length, "token")));
  if (job.generated_share > 0)
    plan.generation = plan_generation(job, model, length, count_read_samples(job) * length);
  plan_held_out(job, job.samples, plan, log);
}

// Saved statistics may serve for static scales later.
bool adds_start_token(const Plan& plan) {
  return plan.samples && plan.samples->lack_start_token &&
         (plan.method.needs_static_scales() || plan.method.keeps.statistics);
}

void plan_samples(const Job& job, const StoredModel& model, Index length, Samples read, Plan& plan,
                  Log& log) {
  Samples& samples = plan.samples.emplace(std::move(read));
  check_runnable(model, samples.rows, log);
  log.info(fmt::format("calibrating on {} of {} with {} ({} cut to {} tokens, {} dropped as empty)",
                       samples.rows.size(), counted(samples.available, "sample"),
                       counted(plan.calibration_tokens(), "token"), samples.cut, length,
                       samples.dropped));
  if (job.generated_share > 0 && !job.known_samples) {
    const Generation& own =
        plan.generation.emplace(plan_generation(job, model, length, plan.calibration_tokens()));
    samples.generated = own.samples;
    samples.lack_start_token = false;
    samples.rows.insert(samples.rows.end(), own.samples, Sample(own.length));
    log.info(
        fmt::format("the model writes {} more, of {}", own.samples, counted(own.length, "token")));
  }
  if (adds_start_token(plan))
    log.info("putting the start token before the first sample, so that static scales see it");
  plan_held_out(job, std::ssize(samples.rows), plan, log);
}

void check_same_data(const Job& job, const Provenance& saved, const Samples& samples) {
  if (checksum_of(samples.rows) == saved.data_checksum) return;
  Index tokens = 0;
  for (const Sample& row : samples.rows) tokens += std::ssize(row);
  const auto describe = [](Index rows, Index size) {
    return counted(rows, "sample") + " with " + counted(size, "token");
  };
  const std::string here = describe(std::ssize(samples.rows), tokens);
  const std::string there = describe(saved.samples, saved.tokens);
  throw InputError(
      job.statistics.value(),
      fmt::format("is from other data: {}, and the job takes {} from {}", there,
                  here == there ? "as many, but other tokens," : here, job.data_name().string()),
      "give the data, samples, length and seed that it was saved with, or no data");
}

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

void plan_calibration(const Cluster& cluster, const Job& job, const StoredModel& model,
                      Index length, Plan& plan, Log& log) {
  std::optional<Samples> read;
  if (job.known_samples && !job.statistics) {
    read = *job.known_samples;
  } else if (!job.data.empty()) {
    read = read_on_root(cluster, [&] { return read_mixed_data(job, model, length, log); });
  }
  cluster.together([&] {
    if (job.statistics) {
      check_runnable(model, 1, log);
      plan.statistics = std::make_shared<SavedStatistics>(*job.statistics, model, plan.method);
      const Provenance& saved = plan.statistics->provenance();
      if (read) check_same_data(job, saved, *read);
      log.info(fmt::format("using the statistics of {} in {}", counted(saved.tokens, "token"),
                           job.statistics->string()));
    } else if (read) {
      plan_samples(job, model, length, std::move(*read), plan, log);
    } else {
      pretend_samples(job, model, length, plan, log);
    }
    const Index tokens =
        !job.data.empty() || job.statistics ? plan.calibration_tokens() : job.samples * length;
    check_enough_tokens(job, tokens, plan.method, model.architecture(), log);
  });
}

CalibrationBatches make_calibration_batches(const Job& job, const StoredModel& model,
                                            const Plan& plan, Index batch_tokens) {
  if (plan.samples && job.data.empty()) {
    const Index length = job.length.value_or(default_sample_length(model.architecture()));
    return lay_out_samples(job.samples, [&](Index) { return length; }, plan.held_out, batch_tokens);
  }
  CalibrationBatches batches = hold_out(plan.calibration_rows(), plan.held_out, batch_tokens);
  if (!adds_start_token(plan)) return batches;
  // The start token's activations depend on no other token, so once is enough. The sample keeps its
  // length, and the plan its rows, by whose checksum a job and its statistics are known.
  Sample shifted = Tokenizer::of_model(model.checkpoint().folder()).value().start_tokens();
  Batch& first = batches.all.front();
  shifted.insert(shifted.end(), first.tokens.begin(), first.tokens.end());
  std::copy_n(shifted.begin(), first.samples.front().size(), first.tokens.begin());
  return batches;
}

Index count_distinct_tokens(const Plan& plan, const Architecture& model) {
  if (plan.statistics) return plan.statistics->provenance().distinct_tokens;
  constexpr Index kPlentyPerInput = 4;
  const Index plenty =
      kPlentyPerInput * std::ranges::max(model.linears(), {}, &LinearSpec::columns)->columns;
  using Context = std::array<TokenId, 4>;
  std::set<Context> seen;
  const std::span rows = plan.calibration_rows();
  for (Index i = 0; i < std::ssize(rows) && std::ssize(seen) < plenty; ++i) {
    if (is_among_spread(i, std::ssize(rows), plan.held_out)) continue;
    Context context{-1, -1, -1, -1};
    for (const TokenId token : rows[i]) {
      context = {context[1], context[2], context[3], token};
      seen.insert(context);
    }
  }
  return std::ssize(seen);
}

void check_unread_data(const Job& job, Plan& plan, Log& log) {
  const std::optional<Path> unread = job.data.empty() ? job.statistics : job.data.front().path;
  if (job.generated_share > 0 && !job.target_size)
    plan.notes.emplace_back("this job needs no calibration, so the model wrote no samples");
  if (!unread) return;
  // One command line may serve several recipes, and a recipe's record runs as the recipe did.
  if (!job.is_recipe && job.remarks.empty() && !job.is_continued && !job.target_size &&
      !is_record_of_output(job.name)) {
    throw InputError(
        *unread, "would not be read, since nothing in " + job.name + " needs calibration",
        "leave out --calibration, 'calibration.data' and 'calibration.statistics'; or choose a "
        "method that uses data, as with --set quantize.method=gptq");
  }
  Json record = Json::parse(plan.resolved_job);
  for (const char* key : {"data", "statistics"}) record["calibration"].erase(key);
  plan.resolved_job = pretty(record);
  plan.notes.push_back("this job needs no calibration, so " + unread->filename().string() +
                       " was not read");
  log.info(plan.notes.back());
}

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
    if (method.strict && quantization != nullptr && quantization->needs().statistics &&
        !method.ends.contains(module)) {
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
