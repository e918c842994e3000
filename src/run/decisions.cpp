#include "run/decisions.h"

#include <fmt/format.h>

#include <nlohmann/json.hpp>

#include "base/strings.h"
#include "calibrate/expert_scores.h"
#include "cluster/stop.h"
#include "plan/size_choice.h"
#include "plan/source.h"

namespace shardpress {

namespace {

class Decider {
 public:
  Decider(Worker grouped, const Job& asked, const Plan& draft,
          std::map<WholePass, MemoryPools> pools, Journal& journal, Log& log)
      : worker_(grouped),
        all_(grouped.cluster.whole()),
        draft_(draft),
        pools_(std::move(pools)),
        journal_(journal),
        log_(log),
        result_{asked} {}

  Decided run() && {
    Job& job = result_.job;
    if (draft_.samples) {
      Samples samples = *draft_.samples;
      if (draft_.generation) add_generated(*draft_.generation, samples);
      job.known_samples = std::make_shared<const Samples>(std::move(samples));
    }
    job.known_scored = std::make_shared<const std::vector<Sample>>(draft_.scored);
    if (job.expert_pruning) choose_experts(*job.expert_pruning);
    if (job.target_size) choose_schemes();
    result_.findings["deciding_seconds"] = seconds_.dump();
    return std::move(result_);
  }

 private:
  /// What an earlier run decided, or else what `make` now does.
  [[nodiscard]] Json decision(WholePass pass, const std::function<Json()>& make) {
    const std::string name(kWholePassNames.at(static_cast<std::size_t>(pass)));
    const std::map<std::string, std::string>& earlier = journal_.earlier().decisions;
    if (earlier.contains(name)) {
      log_.info("an earlier run has finished the pass '" + name + "'");
      return Json::parse(earlier.at(name));
    }
    const Stopwatch watch;
    Json made = make();
    worker_.device.shed_idle_memory();
    journal_.add(DecisionRecord{name, made.dump()});
    seconds_[name] = watch.seconds();
    return made;
  }

  [[nodiscard]] Index batch_tokens(const StoredModel& model) const {
    return worker_.device.tile_sizes(model.architecture().hidden).batch_tokens;
  }

  void add_generated(const Generation& generation, Samples& samples) {
    const Json written = decision(WholePass::kGeneration, [&] {
      // A prediction layer takes no part.
      Job plain = result_.job;
      plain.rotation.reset();
      plain.expert_pruning.reset();
      const StoredModel model = all_.agreed([&] { return read_source(plain, silent_); });
      journal_.follow(model);
      Progress progress(log_, generation.length - 1);
      const auto step_done = [&](Index position) {
        // Every step reads the same weights.
        model.checkpoint().note_reads_in(nullptr);
        all_.together([] { stop_if_asked(); });
        progress.step_done(fmt::format("wrote token {}/{}", position + 2, generation.length));
      };
      return Json(generate(worker_.among_all(), model, generation,
                           pools_.at(WholePass::kGeneration), step_done));
    });
    std::ranges::copy(written.get<std::vector<Sample>>(), samples.rows.end() - samples.generated);
  }

  void choose_experts(const ExpertPruning& pruning) {
    const Json chosen = decision(WholePass::kExpertScores, [&] {
      const StoredModel model = all_.agreed([&] { return read_source(result_.job, silent_); });
      journal_.follow(model);
      const auto uses = measure_experts(
          worker_, model,
          hold_out(result_.job.known_samples->rows, draft_.held_out, batch_tokens(model)),
          pools_.at(WholePass::kExpertScores), log_);
      Json blocks = Json::object();
      for (const BlockSpec& block : model.architecture().blocks) {
        if (!block.mixture) continue;
        std::vector<double> scores;
        for (const auto [sum, tokens] : uses.at(block.name()))
          scores.push_back(pruning.by_mean && tokens > 0 ? sum / real(tokens) : sum);
        blocks[block.name()] = {{"kept", best_experts(*block.mixture, pruning.fraction, scores)},
                                {"scores", scores}};
      }
      return blocks;
    });
    for (const auto& block : chosen.items())
      result_.job.kept_experts[block.key()] = block.value().at("kept").get<std::vector<Index>>();
    result_.findings["pruned_experts"] = chosen.dump();
  }

  [[nodiscard]] Json take_kept_survey(const Path& file, const StoredModel& model) {
    Json kept = all_.agreed([&] { return read_kept_survey(file); });
    const std::string own = fingerprint_of(all_, model);
    all_.together([&] {
      if (kept.at("model") == own) return;
      throw InputError(file, "its survey is of another model, or of one that was changed otherwise",
                       "give both jobs the same source, 'dtype', 'rotate' and experts to keep, or "
                       "leave out 'calibration.statistics'");
    });
    log_.info("taking the survey in " + file.string());
    return kept;
  }

  [[nodiscard]] Json survey(const SizeOptions& sizes) {
    const Job& job = result_.job;
    const StoredModel& model = *sizes.survey().model;
    journal_.follow(model);
    if (job.survey_file) return take_kept_survey(*job.survey_file, model);
    const SurveySamples samples(sizes.survey(), job.known_samples->rows, 0, 0, batch_tokens(model));
    log_.info(fmt::format("surveying {} in {}", counted(std::ssize(sizes.survey().sets), "set"),
                          counted(std::ssize(sizes.survey().options), "scheme")));
    const SetCosts costs =
        run_size_survey(worker_, sizes.survey(), samples, pools_.at(WholePass::kSizeSurvey), log_);
    return {{"model", job.method.keeps.statistics ? Json(fingerprint_of(all_, model)) : Json()},
            {"costs", write_costs(sizes, costs)}};
  }

  void choose_schemes() {
    const Job& job = result_.job;
    const auto sizes = all_.agreed([&] { return std::make_unique<SizeOptions>(job); });
    const Json surveyed = decision(WholePass::kSizeSurvey, [&] { return survey(*sizes); });
    SizeChoice choice = all_.agreed([&] {
      return choose_size(job, *sizes, read_costs(*sizes, surveyed.at("costs"), job.output));
    });
    result_.size_survey = surveyed.dump();
    result_.findings["target_size"] = choice.report;
    if (choice.note) result_.notes.push_back(*choice.note);
    if (const Scheme& replaced = job.method.quantization.value().scheme; replaced.inputs) {
      result_.notes.push_back(
          fmt::format("'target_size' has replaced {} by schemes that leave activations unquantized",
                      replaced.name));
    }
    result_.job = std::move(choice.job);
  }

  Worker worker_;
  const Cluster& all_;
  const Plan& draft_;
  std::map<WholePass, MemoryPools> pools_;
  Journal& journal_;
  Log& log_;
  /// The draft has said all that there is to say of the source.
  Log silent_{false};
  Json seconds_ = Json::object();
  Decided result_;
};

}  // namespace

Decided decide(Worker grouped, const Job& asked, const Plan& draft,
               std::map<WholePass, MemoryPools> pools, Journal& journal, Log& log) {
  return Decider(grouped, asked, draft, std::move(pools), journal, log).run();
}

}  // namespace shardpress
