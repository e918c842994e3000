// A job. Sections: its file, which is YAML if it starts with "---", and a line for each --set.

#include "recipe/job.h"

#include "base/strings.h"
#include "fuzz/fuzz.h"

namespace shardpress {

void fuzz(std::string_view input) {
  const std::vector<std::string> sections = sections_of(input, 2);
  const std::vector<std::string> settings = lines_of(sections[1]);
  // As --memory and the like would read it.
  for (const std::string& setting : settings) {
    const std::optional<Index> size = parse_size(setting.substr(setting.find('=') + 1));
    require(size.value_or(1) >= 1, "a size is positive");
  }

  const char* name = sections[0].starts_with("---") ? "job.yaml" : "job.json";
  const Job job =
      read_job({.job = put_file(name, sections[0]), .settings = settings, .is_dry_run = true});
  for (const auto* patterns :
       {&job.ignore, &job.include, &job.override_matches, &job.pruning_matches}) {
    for (const ModulePattern& pattern : *patterns) {
      static_cast<void>(pattern.matches("model.layers.10.mlp.experts.3.down_proj"));
    }
  }
  require(job.samples >= 1 && job.max_shard_bytes >= 1 && job.serve_tp >= 1, "counts are positive");
  require(write_resolved_job(job, job.method, job.length).starts_with('{'),
          "it can be written out");
}

}  // namespace shardpress
