#include "run/passes.h"

#include "stream/conversion.h"
#include "stream/exported_files.h"

namespace shardpress {

void decide_sparsity(const HostContext& context, const StoredModel& model,
                     const std::function<Survey()>& survey, Journal& journal, Method& method) {
  Log& log = context.log;
  if (const std::optional<AllocationRecord>& earlier = journal.earlier().allocation) {
    method.allocated = earlier->sparsities;
    for (const std::string& warning : earlier->warnings) log.recall_warning(warning);
    return;
  }
  const Index before = std::ssize(log.warnings());
  allocate_sparsity(context.cluster, model, method.needs().survey ? survey() : Survey(), method,
                    log);
  if (method.allocated.empty()) return;
  journal.add(
      AllocationRecord{method.allocated, {log.warnings().begin() + before, log.warnings().end()}});
}

StreamedResult stream_missing(const HostContext& context, Backend& device, const StreamedJob& job,
                              Journal& journal) {
  const std::map<std::string, ShardRecord>& done = journal.earlier().shards;
  StreamedResult result = stream_shards(
      context, device, job, journal.places().temp_folder,
      {.is_done = [&](const PlannedShard& shard) { return done.contains(shard.name); },
       .measured = [&] { journal.note_all_reads(); },
       .committed = std::bind_front(&Journal::keep, &journal)});
  Tallies tallies;
  for (const auto& [name, shard] : done) tallies.insert(shard.tallies.begin(), shard.tallies.end());
  for (LayerOutcome& outcome : result.outcomes) {
    const auto earlier = tallies.find(outcome.spec->module);
    if (earlier == tallies.end()) continue;
    outcome.zeros = earlier->second.zeros;
    outcome.weight_error = earlier->second.weight_error;
  }
  return result;
}

FileRecords export_missing(const HostContext& context, const Exported& exported, Journal& journal) {
  std::set<std::string> done;
  for (const auto& [name, shard] : journal.earlier().shards) done.insert(name);
  return write_exported_files(context, exported.files, journal.places().temp_folder,
                              std::bind_front(&Journal::keep_exported, &journal), done);
}

Path unmasked_folder(const Path& output) {
  return OutputFolder::staging(output) / "shardpress-unmasked";
}

FileRecords mask_output(const HostContext& context, const Job& job, const StoredModel& model,
                        Publisher& output, Plan& plan) {
  const Path folder = unmasked_folder(job.output);
  context.cluster.together([&] {
    if (!context.cluster.is_root()) return;
    write_file(folder / kIndexName, make_index(plan.shards));
    write_file(folder / kConfigName, plan.config);
  });
  const LogicalCheckpoint unmasked =
      context.cluster.agreed([&] { return LogicalCheckpoint(folder); });
  ConvertRequest request{.input = job.model, .format = std::string(job.format->name)};
  request.modules.emplace();
  for (const LinearSpec* linear : model.inventory().linears()) {
    if (plan.method.changes(linear->module)) request.modules->insert(linear->module);
  }
  Conversion conversion = plan_conversion(context, request, unmasked);

  std::map<std::string, std::vector<PlannedTensor>> by_file;
  for (const auto& [name, tensor] : conversion.tensors) {
    const Path& file = unmasked.checkpoint().tensor(tensor.logical->stored.front()).file;
    by_file[file.filename()].push_back(tensor.planned());
  }
  std::vector<ExportedFile> files;
  for (PlannedShard& shard : plan.shards | std::views::join) {
    shard.tensors = by_file[shard.name];
    std::ranges::sort(shard.tensors, is_stored_before);
    files.push_back(conversion.take_file(shard));
  }
  plan.config = conversion.config;
  return output.write(files);
}

}  // namespace shardpress
