// Calibrates a model's last block, and its first expert if it has any. For each site, rank 0 prints
// a line for each rank: the first layer, the bytes that `site_cost` states, and the most that were
// allocated.
//
//   cost_probe MODEL JOB IDS.jsonl

#include <fmt/core.h>

#include <map>

#include "calibrate/site_calibration.h"
#include "cli/command.h"
#include "run/block_walk.h"
#include "run/resources.h"
#include "runtime/block_reader.h"
#include "runtime/embedding.h"
#include "support/relay.h"

namespace shardpress {
namespace {

/// Counts what is allocated, and adds the scratch memory that the back end states for its own use.
class Meter : public Relay {
 public:
  using Relay::Relay;

  void* allocate(Index bytes) override {
    void* memory = Relay::allocate(bytes);
    if (memory != nullptr) used_ += sizes_[memory] = bytes;
    note(0);
    return memory;
  }
  void release(void* memory) noexcept override {
    if (const auto entry = sizes_.extract(memory)) used_ -= entry.mapped();
    Relay::release(memory);
  }
  void attend(const Attention& attention) override {
    note(attention_bytes(attention));
    Relay::attend(attention);
  }
  void cholesky(Matrix matrix, std::int32_t* failed) override {
    note(cholesky_bytes(matrix.rows));
    Relay::cholesky(matrix, failed);
  }

  /// The most that `work` adds to what is allocated.
  Index peak_of(const std::function<void()>& work) {
    const Index before = peak_ = used_;
    work();
    return peak_ - before;
  }

 private:
  void note(Index scratch) { peak_ = std::max(peak_, used_ + scratch); }

  std::map<void*, Index> sizes_;
  Index used_ = 0;
  Index peak_ = 0;
};

// The samples come straight from the embedding, since memory does not depend on their values.
std::string measure(const CompressContext& context, Meter& meter, const Plan& plan,
                    const WalkShape& shape, const BlockSpec& spec) {
  const Worker worker = context.worker;
  const Architecture& model = context.model.architecture();
  const Block block = BlockReader(worker, context.model, {&spec}).next();
  CalibrationBatches batches = shape.batches;
  for (Batch& batch : batches.all) batch.part = spec.is_expert ? 0 : batch.part;
  ActivationPool pool;
  ActivationStore residual = embed(worker, context.model, batches.all, pool);
  ActivationStore dense = embed(worker, context.model, batches.all, pool);
  BlockExecutor executor(worker, model, {&spec, 1}, batches.all, pool);
  ReferenceModel reference(worker, model, {&spec, 1}, dense, pool);

  TensorPieces pieces;
  const BlockEncoder encoder(worker, context.model, plan);
  const BlockSink sink{[&](const BlockSpec& /*block*/, const CompressedLayer& layer) {
    encoder.add(layer, pieces);
  }};
  const Calibration calibration{batches};
  const Smoothed smoothed;
  SiteCalibration job{context,
                      calibration,
                      block,
                      {&executor, &residual},
                      plan.method.correction ? &reference : nullptr,
                      smoothed,
                      sink};
  const Load load(RankPosition::of(worker), model, batches);
  std::string lines;
  walk_block(block, job.walk, [&](const Site& site, const std::function<void()>& advance) {
    lines += fmt::format("{} {} {}\n", site.linears.front().module,
                         site_cost(load, plan.method, spec, site, shape.stored_bytes).peak(),
                         meter.peak_of([&] { job.calibrate(site, advance); }));
  });
  return lines;
}

void probe_costs(const JobRequest& request, const Context& context) {
  const Job job = read_job(request);
  const StoredModel model(job.model);
  const Plan plan = make_plan(job, model, context.log);
  const Cluster& cluster = context.worker.cluster;
  Meter meter(cluster);
  const JobResources resources(job, model, plan, meter);
  const Architecture& architecture = model.architecture();
  const BlockSpec& block = architecture.blocks.back();
  PhaseClock clock(meter, false);
  const Index panel_rows = meter.tile_sizes(architecture.hidden).panel_rows;
  std::string lines =
      measure({{cluster, meter}, model, plan.method, clock, context.log, panel_rows}, meter, plan,
              *resources.walk(), block);
  if (block.mixture) {
    const Cluster lone;
    lines += measure({{lone, meter}, model, plan.method, clock, context.log}, meter, plan,
                     *resources.walk(), block.experts().front());
  }
  for (const std::string& each : cluster.gather_text(lines)) context.print(each);
}

}  // namespace
}  // namespace shardpress

int main(int argc, char** argv) {
  using namespace shardpress;
  const std::vector<std::string> words(argv + 1, argv + argc);
  return run_command(Cluster::join(), {"cpu"}, [&](const Context& context) {
    probe_costs(
        {.job = words.at(1), .calibration = words.at(2), .model = words.at(0), .output = "none"},
        context);
  });
}
