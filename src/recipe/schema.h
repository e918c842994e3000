#pragma once

// Applies jobs/job.schema.json, the one place that lists the keys, their values and their defaults.

#include <string>
#include <vector>

#include "recipe/job_text.h"

namespace shardpress {

/// Checks a job, or part of one. Drops null members, and gives names the schema's letter case.
/// Throws an `InputError` that names `where`.
void check_against_schema(Json& job, const std::string& where, const JobText* text = nullptr);

void fill_defaults(Json& job);

/// All the keys of a job, dotted as `--set` takes them.
[[nodiscard]] std::vector<std::string> job_keys();

}  // namespace shardpress
