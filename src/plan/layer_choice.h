#pragma once

#include "checkpoint/stored_model.h"
#include "recipe/job.h"

namespace shardpress {

/// Fills in which layers the method leaves alone, and which take an override. Throws `InputError`
/// if that leaves nothing to do, or divides what serving engines treat as one. A fused set must
/// also share its `ignore` entries, and a mixture its scheme, if `format` fuses layers.
void choose_layers(const Job& job, const StoredModel& source, const OutputFormat& format,
                   Method& method);

/// Throws `InputError` if the job would compress experts that are stored in an unknown way.
void check_experts(const Job& job, const StoredModel& model);

}  // namespace shardpress
