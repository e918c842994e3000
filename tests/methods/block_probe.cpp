// Compresses a model's first block without reading its weights or writing the result, so that an
// emulated GPU can check every call at sizes that no test could hold. Prints the device memory that
// was foreseen, and the most that was used.
//
//   block_probe MODEL JOB IDS.jsonl

#include <fmt/format.h>

#include "calibrate/block_compressor.h"
#include "cli/command.h"
#include "plan/plan.h"
#include "run/resources.h"

namespace shardpress {
namespace {

void probe(const JobRequest& request, const Context& context) {
  const Job job = read_job(request);
  const StoredModel model(job.model);
  const Plan plan = make_plan(context.worker.cluster, job, model, context.log);
  Worker worker = context.worker;
  Backend& device = worker.device;
  const JobResources resources(job, model, plan, device);
  worker.precision = resources.precision();
  const Budget budget{stated_memory(Index{1} << 50), {}, device.memory()};
  const Ranks ranks{device, 1, worker.cluster.gather_text(Cluster::host()), 1,
                    [&](const auto& estimate_of) { return estimate_of(worker.cluster.rank()); }};
  MemoryPlan memory_plan = resources.arrange(ranks, budget).memory_plan;
  if (memory_plan.shortfall) throw InputError(*memory_plan.shortfall);

  PhaseClock clock(device);
  BlockCompressor compressor({worker, model, plan.method, clock, context.log},
                             {resources.walk()->batches}, memory_plan.pools);
  Block block = allocate_block(worker, model, model.architecture().blocks.at(0));
  const Block next = allocate_block(worker, model, model.architecture().blocks.at(1));
  TensorPieces pieces;
  compressor.compress(
      block, {[&](const BlockSpec& /*block*/, const CompressedLayer& layer) {
        const Linear& linear = *layer.linear;
        if (const auto layout = plan.layout_of(linear.spec->module)) {
          layout->store(device, *linear.spec, linear.rows.begin, *layer.quantized, 1, pieces);
        } else {
          pieces.emplace(linear.spec->weight(),
                         store_floats(device, linear.values.span(), plan.method.type));
        }
      }});
  device.mark()->wait();
  context.print(fmt::format("{} {}\n", memory_plan.peak_device_memory, device.memory()->peak));
}

}  // namespace
}  // namespace shardpress

int main(int argc, char** argv) {
  using namespace shardpress;
  const std::vector<std::string> words(argv + 1, argv + argc);
  return run_command(Cluster::join(), {"cuda"}, [&](const Context& context) {
    probe({.job = words.at(1), .calibration = words.at(2), .model = words.at(0), .output = "none"},
          context);
  });
}
