#include "job/carried_files.h"

namespace shardpress {

SideFiles side_files_of(const Job& job, const Checkpoint& source) {
  return find_side_files(source, {job.copy, job.name, job.input_files()});
}

}  // namespace shardpress
