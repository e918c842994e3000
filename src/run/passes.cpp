#include "run/passes.h"

#include "stream/exported_files.h"

namespace shardpress {

void allocate_once(Journal& journal, Method& method, Log& log,
                   const std::function<void()>& allocate) {
  if (const std::optional<AllocationRecord>& earlier = journal.earlier().allocation) {
    method.allocated = earlier->sparsities;
    for (const std::string& warning : earlier->warnings) log.recall_warning(warning);
    return;
  }
  const Index before = std::ssize(log.warnings());
  allocate();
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
  std::vector<const ExportedFile*> missing;
  for (const ExportedFile& file : exported.files) {
    if (!journal.earlier().shards.contains(file.name)) missing.push_back(&file);
  }
  return write_exported_files(context, missing, journal.places().temp_folder,
                              std::bind_front(&Journal::keep_exported, &journal));
}

}  // namespace shardpress
