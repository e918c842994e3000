// Calibrates a model's blocks from FIRST_BLOCK on, by default only the last, and the last one's
// first expert. For each site, router, and block's ops outside its sites, rank 0 prints
// a line for each rank: the kind, a name, the bytes that its cost states, the most that were
// allocated, and the operations in the forward pass's matrix products, as stated and as counted.
//
//   cost_probe MODEL JOB IDS.jsonl [FIRST_BLOCK]
//
// SHARDPRESS_TEST_DEVICE chooses the device.

#include <fmt/format.h>

#include <cstdlib>

#include "calibrate/site_calibration.h"
#include "cli/command.h"
#include "device/kernels/kernel.h"
#include "run/block_walk.h"
#include "run/resources.h"
#include "runtime/block_reader.h"
#include "runtime/embedding.h"
#include "runtime/mixture.h"
#include "support/meter.h"

namespace shardpress {
namespace {

struct Usage {
  Index bytes = 0;
  Index flops = 0;
};

/// Takes samples straight from the embedding, since costs do not depend on their values.
class Gauger {
 public:
  Gauger(const CompressContext& context, Meter& meter, const Plan& plan, const WalkShape& shape,
         std::span<const BlockSpec> blocks, Index features)
      : context_(context),
        worker_(context.worker),
        model_(context.model.architecture()),
        meter_(meter),
        plan_(plan),
        shape_(shape),
        batches_(batches_for(shape, blocks.front())),
        load_(RankPosition::of(worker_), model_, batches_),
        real_(worker_, model_, samples(features), pools_.samples),
        dense_(worker_, model_, samples(features), pools_.samples),
        executor_(worker_, model_, blocks, batches_.all, pools_.samples),
        reference_(worker_, model_, blocks, dense_.stores(), batches_.fitted_count,
                   pools_.samples) {
    for (const BlockSpec& spec : blocks)
      measure(BlockReader(worker_, context.model, {&spec}).next());
  }

  [[nodiscard]] const std::string& lines() const { return lines_; }

 private:
  static CalibrationBatches batches_for(const WalkShape& shape, const BlockSpec& spec) {
    CalibrationBatches batches = shape.batches;
    for (Batch& batch : batches.all) batch.part = spec.is_expert ? 0 : batch.part;
    return batches;
  }

  /// The embedding; or with `features`, that many of its rows as an expert gets them.
  ActivationStore samples(Index features) {
    ActivationStore embedded = embed(worker_, context_.model, batches_.all, pools_.samples);
    if (features == 0) return embedded;
    ActivationStore tokens(meter_, batches_.all, features, worker_.precision, pools_.samples);
    for (Index i = 0; i < std::ssize(batches_.all); ++i) {
      meter_.launch(
          Convert{embedded.read(i).floats().row_range({0, features}), tokens.write(i, features)});
    }
    return tokens;
  }

  Usage usage_of(const std::function<void()>& work) {
    meter_.take_peak();
    const Index before = meter_.flops();
    work();
    return {meter_.take_peak(), meter_.flops() - before};
  }

  void report(const char* kind, const std::string& name, Index stated_bytes, const Cost& forward,
              Usage used) {
    double flops = 0;
    for (const auto& phase : forward.work) {
      for (const Unit unit : {Unit::kGemmFlops, Unit::kSolverFlops, Unit::kAttentionFlops})
        flops += phase.at(static_cast<std::size_t>(unit));
    }
    lines_ += fmt::format("{} {} {} {} {:.0f} {}\n", kind, name, stated_bytes, used.bytes, flops,
                          used.flops);
  }

  void measure_site(SiteCalibration& job, const Site& site, const std::function<void()>& advance) {
    const BlockSpec& spec = *job.block.spec;
    Index flops = 0;
    const Usage used = usage_of([&] {
      job.calibrate(site, [&] {
        flops -= meter_.flops();
        advance();
        flops += meter_.flops();
      });
    });
    report("site", site.linears.front().module,
           site_cost(load_, plan_.method, spec, site, shape_.stored_bytes).peak(),
           BlockExecutor::advance_cost(load_, spec, site), {used.bytes, flops});
  }

  void measure_router(const Block& block) {
    const Cost cost = Track::route_cost(load_, block.spec->mixture.value());
    report("router", block.spec->name(), cost.peak(), cost,
           usage_of([&] { real_.route(worker_, executor_, block, batches_); }));
    if (plan_.method.correction) dense_.route(worker_, executor_, block, batches_);
  }

  /// Returns the usage of the stage's opening ops, which run before the walk first calls back.
  Usage measure_stage(SiteCalibration& job, Stage stage) {
    if (job.reference != nullptr) reference_.begin(job.block, stage);
    meter_.take_peak();
    const Index before = meter_.flops();
    std::optional<Usage> opening;
    const auto end_opening = [&] {
      if (!opening) opening = {meter_.take_peak(), meter_.flops() - before};
      return *opening;
    };
    Walk walk = stage == Stage::kBeforeExperts ? job.walk : job.walk.after_experts();
    if (stage == Stage::kBeforeExperts) {
      walk.route = [&] {
        end_opening();
        measure_router(job.block);
      };
    }
    walk_block(job.block, walk, [&](const Site& site, const std::function<void()>& advance) {
      end_opening();
      measure_site(job, site, advance);
    });
    return end_opening();
  }

  void measure(Block block) {
    const BlockSpec& spec = *block.spec;
    TensorPieces pieces;
    const BlockEncoder encoder(worker_, context_.model, plan_);
    const BlockSink sink{[&](const BlockSpec& /*block*/, const CompressedLayer& layer) {
      encoder.add(layer, pieces);
    }};
    const Calibration calibration{batches_};
    const Smoothed smoothed;
    SiteCalibration job{context_,
                        calibration,
                        block,
                        {&executor_, real_.stores()},
                        plan_.method.correction ? &reference_ : nullptr,
                        smoothed,
                        sink};
    Usage ops = measure_stage(job, Stage::kBeforeExperts);
    if (spec.mixture) {
      for (Track* track : {&real_, &dense_}) {
        if (track->routing.routes.empty()) continue;
        run_mixture(worker_, context_.model, spec, track->routing,
                    {Flow::of(*track, *spec.mixture, true)}, pools_,
                    {[&](const ExpertJob& expert) { expert.run(model_, 0); }});
      }
      const Usage late = measure_stage(job, Stage::kAfterExperts);
      ops = {std::max(ops.bytes, late.bytes), ops.flops + late.flops};
    }
    const Cost outside = BlockExecutor::outside_cost(load_, spec);
    report("ops", spec.name(), outside.peak(), outside, ops);
  }

  const CompressContext& context_;
  Worker worker_;
  const Architecture& model_;
  Meter& meter_;
  const Plan& plan_;
  const WalkShape& shape_;
  CalibrationBatches batches_;
  Load load_;
  MemoryPools pools_{.wave = {.experts = 8}};
  Track real_;
  Track dense_;
  BlockExecutor executor_;
  ReferenceModel reference_;
  std::string lines_;
};

void probe_costs(const std::vector<std::string>& words, const Context& context) {
  const Job job = read_job(
      {.job = words.at(1), .calibration = words.at(2), .model = words.at(0), .output = "none"});
  const StoredModel model(job.model);
  const Plan plan = make_plan(context.worker.cluster, job, model, context.log);
  const Cluster& cluster = context.worker.cluster;
  Meter meter(context.worker.device);
  const Precision precision = meter.fastest_precision();
  const JobResources resources(job, model, plan, meter);
  const Architecture& architecture = model.architecture();
  const std::span blocks =
      std::span(architecture.blocks)
          .subspan(words.size() > 3 ? std::stoul(words[3]) : architecture.blocks.size() - 1);
  PhaseClock clock(meter, false);
  const Index panel_rows = meter.tile_sizes(architecture.hidden).panel_rows;
  const CompressContext shared{
      {cluster, meter, precision}, model, plan.method, clock, context.log, panel_rows};
  std::string lines = Gauger(shared, meter, plan, *resources.walk(), blocks, 0).lines();
  if (const std::optional<MixtureSpec>& mixture = blocks.back().mixture) {
    const Cluster lone;
    const CompressContext alone{{lone, meter, precision}, model, plan.method, clock, context.log};
    lines += Gauger(alone, meter, plan, *resources.walk(), blocks.back().experts().first(1),
                    mixture->features())
                 .lines();
  }
  for (const std::string& each : cluster.gather_text(lines)) context.print(each);
}

}  // namespace
}  // namespace shardpress

int main(int argc, char** argv) {
  using namespace shardpress;
  const std::vector<std::string> words(argv + 1, argv + argc);
  const char* device = std::getenv("SHARDPRESS_TEST_DEVICE");
  return run_command(Cluster::join(), {device == nullptr ? "cpu" : device, 1},
                     [&](const Context& context) { probe_costs(words, context); });
}
