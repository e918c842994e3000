#pragma once

#include "recipe/job.h"
#include "tensors/side_files.h"

namespace shardpress {

/// The source's other files, sorted into those that this job copies and those that it leaves.
[[nodiscard]] SideFiles side_files_of(const Job& job, const Checkpoint& source);

}  // namespace shardpress
