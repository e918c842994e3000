#pragma once

#include "recipe/job.h"
#include "stream/host_context.h"

namespace shardpress {

/// Collective. `read_job`, except that a job which release 0.2.0 began or finished in the output
/// folder keeps that release's meaning, so that its work is still of use. Throws `InputError`.
[[nodiscard]] Job read_job_for_output(const HostContext& context, const JobRequest& request,
                                      bool overwrite);

}  // namespace shardpress
