#include "plan/carried_files.h"

namespace shardpress {

SideFiles side_files_of(const Job& job, const Checkpoint& source) {
  SideFileChoice choice{job.copy, job.name, job.input_files()};
  // Repacking changes no code, so the source's scales still describe the weights.
  for (const char* name : {"act_scales.json", "weight_scales.json"}) {
    if (job.format_options.repack_w4a8 && std::filesystem::exists(source.folder() / name))
      choice.patterns.emplace_back(name);
  }
  return find_side_files(source, choice);
}

}  // namespace shardpress
