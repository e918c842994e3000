#include "job/kept_files.h"

#include <functional>
#include "forward/checks.h"
#include "job/output_folder.h"

namespace shardpress {
namespace {

constexpr Index kMasksVersion = 1;

Provenance provenance_of(Worker worker, const Plan& plan) {
  if (plan.statistics) return plan.statistics->provenance();
  constexpr std::array kInputs{"compressed", "block", "dense"};
  return {.samples = std::ssize(plan.calibration_rows()),
          .tokens = plan.fitted_tokens(),
          .data_checksum = checksum_of(plan.calibration_rows()),
          .inputs = kInputs.at(static_cast<std::size_t>(plan.method.inputs)),
          .smoothed = plan.method.smoothing.has_value(),
          .held_out = plan.held_out,
          .precision = precision_name(worker.precision),
          .device = worker.device.describe()};
}

}  // namespace

KeptFiles::KeptFiles(Worker worker, const Job& job, const StoredModel& model, const Plan& plan) {
  const Cluster& all = worker.cluster.whole();
  const Keeping& keeps = plan.method.keeps;
  if (keeps.statistics) {
    statistics_.emplace(all, OutputFolder::staged_record(job.output, kStatisticsName), model,
                        provenance_of(worker, plan), keeps.hessians);
  }
  if (!keeps.masks) return;
  masks_.emplace(all, OutputFolder::staged_record(job.output, kMasksName), [](Hdf5Writer& file) {
    file.set_attribute("format", std::string("shardpress masks"));
    file.set_attribute("version", kMasksVersion);
  });
}

void KeptFiles::attach(BlockSink& sink) {
  if (statistics_) sink.statistics = &*statistics_;
  if (masks_) sink.pruned = std::bind_front(&KeptFiles::write_mask, this);
}

void KeptFiles::write_mask(Worker worker, const BlockSpec& block, const Linear& linear) {
  const LinearSpec& spec = *linear.spec;
  const Index row_bytes = ceil_div(spec.columns, 8);
  const std::vector<float> weights = linear.values.download();
  std::vector<std::uint8_t> own(linear.rows.size() * row_bytes);
  for (Index row = 0; row < linear.rows.size(); ++row) {
    for (Index i = 0; i < spec.columns; ++i) {
      if (weights[row * spec.columns + i] != 0) own[row * row_bytes + i / 8] |= 0x80U >> (i % 8);
    }
  }
  std::vector<std::uint8_t> all = worker.cluster.concatenate(own);
  if (worker.cluster.whole().is_root())
    masks_.value().add(spec.module, {spec.rows, row_bytes}, std::move(all));
  if (!block.is_expert()) masks_.value().flush();
}

void KeptFiles::flush() {
  if (statistics_) statistics_->flush();
  if (masks_) masks_->flush();
}

void KeptFiles::commit() {
  if (statistics_) statistics_->commit();
  if (masks_) masks_->commit();
}

Index KeptFiles::bytes(const StoredModel& model, const Method& method) {
  constexpr Index kPerDataset = 8192;
  if (!method.keeps.masks && !method.keeps.statistics) return 0;
  Index bytes = 0;
  for (const BlockSpec* block : model.architecture().blocks_and_experts()) {
    for (const std::vector<LinearSpec>& site : block->linears) {
      if (site.empty()) continue;

      const Index columns = site.front().columns;
      if (method.keeps.statistics) bytes += 12 * columns + 4 * kPerDataset;
      if (method.keeps.hessians) bytes += 4 * columns * columns;
      for (const LinearSpec& linear : site) {
        if (method.keeps.masks) bytes += linear.rows * ceil_div(columns, 8) + kPerDataset;
      }
    }
  }
  return bytes;
}

}  // namespace shardpress
