#pragma once

// A job as JSON: put together from its file and flags, read, and written out again.

#include <array>

#include "recipe/job.h"

namespace shardpress {

/// The job as JSON, checked against the schema and with its defaults. See `Job::remarks`. Throws
/// `InputError`.
[[nodiscard]] Json assemble_document(const JobRequest& request, std::vector<std::string>& remarks);

/// Gives the keys that a job of an earlier release lacks the values that keep its behaviour.
void complete_stored_job(Json& stored);

/// The keys of a resolved job that decide its weights, without the names of its files.
[[nodiscard]] Json settings_of(const std::string& resolved_job);

/// Whether `--job` means a built-in recipe, and not a file.
[[nodiscard]] bool names_recipe(const std::string& job);

/// Whether the file is the job that a finished output keeps.
[[nodiscard]] bool is_record_of_output(const Path& job);

/// Sets a dotted KEY=VALUE. Throws an `InputError` that names `where` unless the schema allows it.
void apply_setting(Json& document, const std::string& setting, const std::string& where);

/// As a job spells `Pruning::Scope` and `Inputs`, in their order.
inline constexpr std::array kScopeNames{"row", "matrix", "model"};
inline constexpr std::array kInputsNames{"compressed", "block", "dense"};

/// Reads the keys of a job that decide its method, and its overrides' patterns. Throws
/// `InputError`.
void read_method(const Json& document, Job& job);

}  // namespace shardpress
