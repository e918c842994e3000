#include "run/decisions.h"

namespace shardpress {

void make_decisions(const HostContext& context, const StoredModel& model,
                    const std::function<Survey()>& survey, Journal& journal, Method& method) {
  Log& log = context.log;
  if (const std::optional<AllocationRecord>& earlier = journal.earlier().allocation) {
    method.allocated = earlier->sparsities;
    for (const std::string& warning : earlier->warnings) log.recall_warning(warning);
    return;
  }
  const Index before = std::ssize(log.warnings());
  allocate_sparsity(context.cluster, model, method.needs().survey ? survey() : Survey(), method, log);
  if (method.allocated.empty()) return;
  journal.add(
      AllocationRecord{method.allocated, {log.warnings().begin() + before, log.warnings().end()}});
}

}  // namespace shardpress
