#include <fmt/core.h>

#include <nlohmann/json.hpp>

#include "base/strings.h"
#include "cli/arguments.h"
#include "runtime/checks.h"
#include "runtime/evaluation.h"

namespace shardpress {
namespace {

struct Setup {
  StoredModel model;
  std::optional<StoredModel> reference;
  std::vector<Sample> samples;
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
  setup.samples =
      read_samples({.data = arguments.data,
                    .model = setup.model.checkpoint().folder(),
                    .purpose = Purpose::kEvaluation,
                    .count = arguments.samples,
                    .length = arguments.length.value_or(default_sample_length(architecture)),
                    .vocabulary = architecture.vocabulary,
                    .starts_every_window = architecture.needs_start_token})
          .rows;
  check_runnable(setup.model, setup.samples, log);
  if (setup.reference) check_runnable(*setup.reference, setup.samples, log);
  return setup;
}

std::string scores_json(const Scores& scores, Index samples) {
  Json result{{"perplexity", scores.perplexity}, {"tokens", scores.tokens}, {"samples", samples}};
  if (scores.comparison) {
    result["reference_perplexity"] = scores.comparison->reference_perplexity;
    result["kl"] = scores.comparison->kl;
    result["top1_agreement"] = scores.comparison->top1_agreement;
  }
  return pretty(result);
}

std::string scores_text(const Scores& scores, Index samples) {
  std::string text = fmt::format("tokens scored         {} in {}\nperplexity            {:.4f}\n",
                                 scores.tokens, counted(samples, "sample"), scores.perplexity);
  if (const auto& comparison = scores.comparison) {
    text += fmt::format(
        "reference perplexity  {:.4f}\nKL from reference     {:.5f}\ntop-1 agreement       "
        "{:.2f}%\n",
        comparison->reference_perplexity, comparison->kl, 100 * comparison->top1_agreement);
  }
  return text;
}

}  // namespace

void run(const EvalArguments& arguments, const Context& context) {
  const Cluster& cluster = context.worker.cluster;
  const Setup setup = cluster.agreed([&] { return prepare(arguments, context.log); });

  check_same_inputs(cluster, setup.model, setup.samples,
                    arguments.precision + (setup.reference ? " with reference" : ""));
  if (setup.reference) check_same_inputs(cluster, *setup.reference, {}, "");
  Worker worker = context.worker;
  if (arguments.precision == "auto") worker.precision = worker.device.fastest_precision();
  const Scores scores = evaluate(worker, setup.model, setup.reference ? &*setup.reference : nullptr,
                                 setup.samples, context.placement.budget, context.log);
  const Index samples = std::ssize(setup.samples);
  context.print(arguments.json ? scores_json(scores, samples) : scores_text(scores, samples));
}

}  // namespace shardpress
