// Whole jobs on a tiny model, through the code that `compress` and `eval` run.

#include <fmt/format.h>

#include <cmath>

#include "device/cpu/cpu_backend.h"
#include "run/run.h"
#include "runtime/evaluation.h"
#include "selftest/checks.h"
#include "selftest/tiny_model.h"

namespace shardpress::selftest {
namespace {

using Settings = std::vector<std::string>;

Settings four_bits(const std::string& method) {
  return {"quantize.scheme=W4A16", "quantize.group_size=32", "quantize.method=" + method};
}

// Runs jobs on a check's own tiny model, and holds their outputs. All methods are collective.
class TinyJobs {
 public:
  enum class RunOn : std::uint8_t { kAllRanks, kOneRank, kOneCpu };

  TinyJobs(Trial& trial, const char* name, Index experts = 0)
      : trial_(trial), folder_(trial.folder / name), cpu_(make_cpu_backend(lone_, 1)) {
    inspect([&] {
      std::filesystem::create_directory(folder_);
      write_tiny_model(trial, source(), experts);
      write_tiny_samples(trial, data());
    });
  }

  [[nodiscard]] Path source() const { return folder_ / "model"; }

  Path compress(const Settings& settings, RunOn where) {
    Path output = folder_ / fmt::format("output-{}", ++outputs_);
    as(where, [&](Worker worker) {
      Log quiet(false);
      const Path calibration = settings == four_bits("rtn") ? Path() : data();
      static_cast<void>(run_job(
          worker,
          {.settings = settings, .calibration = calibration, .model = source(), .output = output},
          {}, quiet));
    });
    return output;
  }

  // Compresses on all ranks and again on `other`, and requires the same bytes from both.
  Path compress_twice(const Settings& settings, RunOn other = RunOn::kOneRank) {
    Path output = compress(settings, RunOn::kAllRanks);
    const Path expected = compress(settings, other);
    const std::string against =
        std::string(other == RunOn::kOneCpu ? "the CPU's" : "one rank's") +
        (trial_.cluster.all_equal(trial_.device.describe()) ? ""
                                                            : " (the ranks differ in processor)");
    inspect([&] {
      for (const auto& entry : std::filesystem::directory_iterator(expected)) {
        if (!entry.is_regular_file()) continue;
        const Path name = entry.path().filename();
        const std::string left = read_file(expected / name);
        const std::string right = read_file(output / name);
        trial_.compare_bytes(name.string() + " against " + against, std::as_bytes(std::span(left)),
                             std::as_bytes(std::span(right)));
      }
    });
    return output;
  }

  // Scores `output` against the source. A run on one rank returns the scores on rank 0 only.
  Scores::Comparison score(const Path& output, RunOn where, Precision precision) {
    Scores::Comparison scores{};
    as(where, [&](Worker worker) {
      const StoredModel model = worker.cluster.agreed([&] { return StoredModel(output); });
      const StoredModel reference = worker.cluster.agreed([&] { return StoredModel(source()); });
      const Samples samples = worker.cluster.agreed([&] {
        return read_samples({.data = data(),
                             .purpose = Purpose::kEvaluation,
                             .count = trial_.quick ? 3 : 20,
                             .length = 128,
                             .vocabulary = model.architecture().vocabulary});
      });
      Log quiet(false);
      worker.precision = precision;
      const ScoredModels models{&model, &reference};
      const MemoryPools pools = plan_evaluation(worker, models, samples.rows, {}, quiet);
      scores = *evaluate(worker, models, samples.rows, pools, quiet).comparison;
    });
    return scores;
  }

  double kl(const Path& output) {
    return score(output, RunOn::kAllRanks, trial_.device.fastest_precision()).kl;
  }

  // Runs `work` on rank 0, and votes on the outcome.
  void inspect(const std::function<void()>& work) const {
    trial_.cluster.together([&] {
      if (trial_.cluster.is_root()) work();
    });
  }

 private:
  [[nodiscard]] Path data() const { return folder_ / "samples.jsonl"; }

  void as(RunOn where, const std::function<void(Worker)>& work) const {
    if (where == RunOn::kAllRanks) {
      work({trial_.cluster, trial_.device});
    } else {
      inspect([&] { work({lone_, where == RunOn::kOneCpu ? *cpu_ : trial_.device}); });
    }
  }

  Trial& trial_;
  Path folder_;
  Cluster lone_;
  std::unique_ptr<Backend> cpu_;
  int outputs_ = 0;
};

using RunOn = TinyJobs::RunOn;

void check_rounding_job(Trial& trial) {
  TinyJobs(trial, "rtn").compress_twice(four_bits("rtn"), RunOn::kOneCpu);
}

void check_evaluation(Trial& trial) {
  TinyJobs jobs(trial, "eval");
  const Path output = jobs.compress(four_bits("rtn"), RunOn::kOneCpu);
  const Scores::Comparison expected = jobs.score(output, RunOn::kOneCpu, Precision::kFloat32);
  for (const Precision precision : trial.product_precisions()) {
    const Scores::Comparison found = jobs.score(output, RunOn::kAllRanks, precision);
    const bool full = precision == Precision::kFloat32;
    jobs.inspect([&] {
      const std::string what = " in " + name_of(precision) + " against the CPU's";
      trial.compare("perplexity" + what, row_of({expected.reference_perplexity}),
                    row_of({found.reference_perplexity}), {0, full ? 1e-5 : 5e-3});
      trial.compare("KL" + what, row_of({expected.kl}), row_of({found.kl}),
                    {0, full ? 1e-3 : 5e-2});
    });
  }
}

void check_gptq_job(Trial& trial) {
  TinyJobs jobs(trial, "gptq");
  const double solved = jobs.kl(jobs.compress_twice(four_bits("gptq")));
  const double rounded = jobs.kl(jobs.compress(four_bits("rtn"), RunOn::kOneCpu));
  const std::string scores = fmt::format("KL {:.3g} against {:.3g} for rounding", solved, rounded);
  if (!(solved < rounded / 2))
    trial.fail("expected at most half the KL of rounding, found " + scores);
  trial.note(scores);
}

void check_mixture_job(Trial& trial) {
  TinyJobs jobs(trial, "mixture", 3);
  const Path output = jobs.compress_twice(four_bits("gptq"));
  const double solved = jobs.score(output, RunOn::kOneCpu, Precision::kFloat32).kl;
  const double rounded = jobs.score(jobs.compress(four_bits("rtn"), RunOn::kOneCpu), RunOn::kOneCpu,
                                    Precision::kFloat32)
                             .kl;
  jobs.inspect([&] {
    const std::string scores =
        fmt::format("KL {:.3g} against {:.3g} for rounding", solved, rounded);
    if (!(solved < rounded)) trial.fail("expected less KL than from rounding, found " + scores);
    trial.note(scores);
  });
}

void check_refined_job(Trial& trial) {
  TinyJobs jobs(trial, "refined");
  Settings settings = four_bits("gptq");
  settings.insert(settings.end(), {"quantize.scales=hessian", "quantize.passes=1", "correct={}",
                                   "smooth.method=awq", "calibration.held_out=0.125",
                                   "prune.method=sparsegpt", "prune.sparsity=0.2"});
  const double kl = jobs.kl(jobs.compress_twice(settings));
  const double peer = jobs.kl(jobs.compress(settings, RunOn::kOneCpu));
  trial.compare("KL against the CPU's", row_of({peer}), row_of({kl}), {0, 0.3});
}

// The scope is whole matrices, so that thresholds need an all-reduce. Dense inputs keep one layer's
// near ties from changing the next layer's scores.
void check_wanda_job(Trial& trial) {
  const Settings settings{"prune.method=wanda", "prune.sparsity=0.5", "prune.scope=matrix",
                          "calibration.inputs=dense"};
  TinyJobs jobs(trial, "wanda");
  const Path output = jobs.compress_twice(settings);
  const Path on_cpu = jobs.compress(settings, RunOn::kOneCpu);
  jobs.inspect([&] {
    const StoredModel source(jobs.source());
    const StoredModel pruned(output);
    const StoredModel peer(on_cpu);
    for (const LinearSpec* linear : source.architecture().linears()) {
      const std::vector<float> before = source.read_weights(*linear, {0, linear->rows});
      const std::vector<float> after = pruned.read_weights(*linear, {0, linear->rows});
      const std::vector<float> other = peer.read_weights(*linear, {0, linear->rows});
      const auto count = static_cast<double>(before.size());
      Table found(1, 2);
      double unlike = 0;
      for (std::size_t i = 0; i < before.size(); ++i) {
        found(0, 0) += after[i] == 0 ? 1 : 0;
        found(0, 1) += after[i] == before[i] && after[i] != 0 ? 1 : 0;
        unlike += after[i] == other[i] ? 0 : 1;
      }
      trial.compare("weights pruned and kept in " + linear->module, {1, 2, count / 2}, found);
      trial.compare("the share of " + linear->module + " that differs from the CPU's", row_of({0}),
                    row_of({unlike / count}), {0.02});
    }
  });
}

void check_static_job(Trial& trial) {
  const Settings settings{"quantize.scheme=FP8", "quantize.method=rtn", "kv_cache.scheme=FP8"};
  TinyJobs jobs(trial, "fp8");
  const Path output = jobs.compress_twice(settings);
  const Path on_cpu = jobs.compress(settings, RunOn::kOneCpu);
  jobs.inspect([&] {
    const StoredModel found(output);
    const StoredModel expected(on_cpu);
    // An input that rounds the other way moves by an eighth, and the largest output with it.
    for (const LinearSpec* linear : found.architecture().linears()) {
      trial.compare("the input scale of " + linear->module + " against the CPU's",
                    row_of({expected.input_quantizer(*linear)->static_scale}),
                    row_of({found.input_quantizer(*linear)->static_scale}), {0, 0.25});
    }
  });
  const double kl = jobs.kl(output);
  const double peer = jobs.score(on_cpu, RunOn::kOneCpu, Precision::kFloat32).kl;
  jobs.inspect(
      [&] { trial.compare("KL against the CPU's", row_of({peer}), row_of({kl}), {0, 0.5}); });
}

}  // namespace

Checks job_checks() {
  return {{"job/round to nearest", check_rounding_job, true},
          {"job/evaluation", check_evaluation, true},
          {"job/GPTQ", check_gptq_job, true},
          {"job/experts", check_mixture_job, true},
          {"job/every refinement", check_refined_job, true},
          {"job/Wanda", check_wanda_job, true},
          {"job/static FP8", check_static_job, true}};
}

}  // namespace shardpress::selftest
