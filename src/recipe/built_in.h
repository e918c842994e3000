#pragma once

// What the build compiles in.

#include <map>
#include <string>
#include <string_view>

namespace shardpress {

[[nodiscard]] std::string_view program_version();

/// The text of jobs/job.schema.json.
[[nodiscard]] std::string_view job_schema();

/// The text of report.css.
[[nodiscard]] std::string_view report_style();

/// The text of slurm/launch.sh.
[[nodiscard]] std::string_view slurm_launcher();

/// The text of each recipe in jobs/, by name.
[[nodiscard]] std::map<std::string, std::string> recipes();

}  // namespace shardpress
