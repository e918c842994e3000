#include <fmt/format.h>

#include <nlohmann/json.hpp>

#include "base/strings.h"
#include "cli/arguments.h"
#include "data/samples/shared_samples.h"
#include "report/quality.h"
#include "runtime/checks.h"
#include "runtime/evaluation.h"

namespace shardpress {
namespace {

struct Setup {
  StoredModel model;
  std::optional<StoredModel> reference;
};

StoredModel open_language_model(const std::string& name, Log& log) {
  StoredModel model(name);
  if (const auto reason = why_undescribed(model.checkpoint().config())) throw InputError(*reason);
  const QuantizationConfig* quantization = model.logical().quantization();
  if (quantization != nullptr && quantization->modelopt() &&
      !quantization->modelopt()->unsimulated().empty()) {
    log.warn(fmt::format("the scores of {} leave out {}, so an engine will lose more", name,
                         quantization->modelopt()->unsimulated()));
  }
  return model;
}

Setup prepare(const EvalArguments& arguments, Log& log) {
  Setup setup{open_language_model(arguments.model, log)};
  const Architecture& architecture = setup.model.architecture();
  if (arguments.reference) {
    const Index vocabulary = setup.reference.emplace(open_language_model(*arguments.reference, log))
                                 .architecture()
                                 .vocabulary;
    if (vocabulary != architecture.vocabulary) {
      throw InputError(*arguments.reference,
                       fmt::format("has a vocabulary of {}, and {} one of {}", vocabulary,
                                   arguments.model, architecture.vocabulary),
                       "give the model that this one was made from as the reference");
    }
  }
  return setup;
}

Samples read_data(const EvalArguments& arguments, const StoredModel& model, Log& log) {
  const Architecture& architecture = model.architecture();
  return read_samples({.data = arguments.data,
                       .model = model.checkpoint().folder(),
                       .purpose = Purpose::kEvaluation,
                       .count = arguments.samples,
                       .length = arguments.length.value_or(default_sample_length(architecture)),
                       .vocabulary = architecture.vocabulary,
                       .starts_every_window = architecture.needs_start_token,
                       .log = &log});
}

std::string scores_text(const Scores& scores) {
  std::string text;
  const auto add = [&](const char* label, const std::string& value) {
    text += fmt::format("{:<22}{}\n", label, value);
  };
  add("tokens scored", fmt::format("{} in {}", scores.tokens, counted(scores.samples, "sample")));
  add("perplexity", format_perplexity(scores.perplexity));
  add("  standard error", format_perplexity(scores.perplexity_error));
  if (const auto& comparison = scores.comparison) {
    add("reference perplexity", format_perplexity(comparison->reference_perplexity));
    add("KL from reference", fmt::format("{:.5f}", comparison->kl));
    add("  standard error", fmt::format("{:.5f}", comparison->kl_error));
    add("  99th percentile", fmt::format("{:.5f}", comparison->kl_p99));
    add("top-1 agreement", fmt::format("{:.2f}%", 100 * comparison->top1_agreement));
  }
  return text;
}

}  // namespace

void run(const EvalArguments& arguments, const Context& context) {
  const Cluster& cluster = context.worker.cluster;
  const Setup setup = cluster.agreed([&] { return prepare(arguments, context.log); });
  const std::vector<Sample> samples =
      read_on_root(cluster, [&] { return read_data(arguments, setup.model, context.log); }).rows;
  ScoredModels models{&setup.model};
  if (setup.reference) models.push_back(&*setup.reference);
  cluster.together([&] {
    for (const StoredModel* model : models) check_runnable(*model, samples, context.log);
  });

  check_same_inputs(cluster, setup.model, samples,
                    arguments.precision + (setup.reference ? " with reference" : ""));
  if (setup.reference) check_same_inputs(cluster, *setup.reference, {}, "");
  Worker worker = context.worker;
  if (arguments.precision == "auto") worker.precision = worker.device.fastest_precision();
  const Scores scores = evaluate(
      worker, models, samples,
      plan_evaluation(worker, models, samples, context.placement.budget, context.log), context.log);
  context.print(arguments.json ? pretty(scores_as_json(scores)) : scores_text(scores));
  if (!arguments.max_kl || scores.comparison.value().kl <= *arguments.max_kl) return;
  context.log.info(fmt::format("the KL of {:g} is above --max-kl {:g}",
                               scores.comparison.value().kl, *arguments.max_kl));
  throw FoundDifference();
}

}  // namespace shardpress
