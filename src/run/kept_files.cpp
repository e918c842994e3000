#include "run/kept_files.h"

#include <fmt/format.h>

#include <functional>

#include "cluster/stop.h"
#include "output/output_folder.h"
#include "plan/calibration.h"
#include "plan/size_choice.h"
#include "recipe/document.h"
#include "resume/journal.h"
#include "run/imatrix.h"
#include "runtime/checks.h"

namespace shardpress {
namespace {

constexpr Index kMasksVersion = 1;

Provenance provenance_of(Worker worker, const StoredModel& model, const Plan& plan) {
  if (plan.statistics) return plan.statistics->provenance();
  return {.samples = std::ssize(plan.calibration_rows()),
          .tokens = plan.fitted_tokens(),
          .data_checksum = checksum_of(plan.samples.value().read_rows()),
          .inputs = kInputsNames.at(static_cast<std::size_t>(plan.method.inputs)),
          .smoothed = plan.method.smoothing.has_value(),
          .held_out = plan.held_out,
          .precision = precision_name(worker.precision),
          .device = worker.device.describe(),
          .distinct_tokens = count_distinct_tokens(plan, model.architecture())};
}

std::string part_name(const char* file, Index block) {
  return fmt::format("block-{}-{}", block, file);
}

}  // namespace

KeptParts::KeptParts(const Cluster& cluster, const Keeping& keeps, const Path& folder, Index block)
    : block_(block) {
  if (keeps.statistics)
    statistics_.emplace(cluster, folder / part_name(kStatisticsName, block), keeps.hessians);
  if (keeps.masks) masks_.emplace(cluster, folder / part_name(kMasksName, block));
}

void KeptParts::attach(BlockSink& sink) {
  if (statistics_) sink.statistics = &*statistics_;
  if (masks_) sink.pruned = std::bind_front(&KeptParts::write_mask, this);
}

void KeptParts::write_mask(Worker worker, const BlockSpec& block, const Linear& linear) {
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
  if (!block.is_expert) masks_.value().flush();
}

void KeptParts::flush() {
  if (statistics_) statistics_->flush();
  if (masks_) masks_->flush();
}

FileRecords KeptParts::commit() {
  FileRecords parts;
  if (statistics_) parts[part_name(kStatisticsName, block_)] = statistics_->commit();
  if (masks_) parts[part_name(kMasksName, block_)] = masks_->commit();
  return parts;
}

void merge_kept_files(Worker worker, const StoredModel& model, const Plan& plan,
                      const Path& output) {
  const Cluster& all = worker.cluster.whole();
  const auto merge = [&](const char* name, const std::function<void(Hdf5Writer*)>& describe) {
    worker.device.shed_idle_memory();
    std::optional<Hdf5Writer> file;
    all.together([&] {
      if (all.is_root()) file.emplace(OutputFolder::staged_record(output, name));
    });
    describe(file ? &*file : nullptr);
    all.together([&] {
      if (!file) return;
      for (Index block = 0; block < std::ssize(model.architecture().blocks); ++block) {
        stop_if_asked();
        append_datasets(journal_folder(output) / part_name(name, block), *file);
      }
      static_cast<void>(file->commit());
    });
  };
  if (plan.method.keeps.statistics) {
    merge(kStatisticsName, [&](Hdf5Writer* file) {
      describe_statistics(all, model, provenance_of(worker, model, plan), file);
      all.together([&] {
        if (file != nullptr && !plan.size_survey.empty())
          file->set_attribute(kSurveyAttribute, plan.size_survey);
      });
    });
  }
  if (plan.method.keeps.imatrix) {
    all.together([&] {
      if (!all.is_root()) return;
      write_imatrix(model, OutputFolder::staged_record(output, kStatisticsName),
                    provenance_of(worker, model, plan),
                    OutputFolder::staged_record(output, kImatrixName));
    });
  }
  if (!plan.method.keeps.masks) return;
  merge(kMasksName, [&](Hdf5Writer* file) {
    all.together([&] {
      if (file == nullptr) return;
      file->set_attribute("format", std::string("shardpress masks"));
      file->set_attribute("version", kMasksVersion);
    });
  });
}

Index kept_bytes(const StoredModel& model, const Method& method) {
  constexpr Index kPerDataset = 8192;
  if (!method.keeps.masks && !method.keeps.statistics) return 0;
  Index bytes = 0;
  for (const BlockSpec* block : model.architecture().blocks_and_experts()) {
    for (const Site& site : block->sites) {
      const Index columns = site.columns();
      if (method.keeps.statistics) bytes += 12 * columns + 4 * kPerDataset;
      if (method.keeps.hessians) bytes += 4 * columns * columns;
      for (const LinearSpec& linear : site.linears) {
        if (method.keeps.masks) bytes += linear.rows * ceil_div(columns, 8) + kPerDataset;
      }
    }
  }
  return 2 * bytes;
}

}  // namespace shardpress
