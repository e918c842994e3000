#pragma once

#include <map>
#include <string>

#include "checkpoint/stored_model.h"
#include "recipe/job.h"

namespace shardpress {

/// The names by which a job's patterns know a model's layers. A pattern that matches none of
/// transformers' names takes the checkpoint's, which earlier releases of that library kept.
class LayerNames {
 public:
  LayerNames(const Job& job, const StoredModel& model);

  [[nodiscard]] bool match(const ModulePattern& pattern, const std::string& module) const;
  [[nodiscard]] bool match(const std::vector<ModulePattern>& patterns,
                           const std::string& module) const;

  /// Whether the pattern matches some layer only by its name in the checkpoint.
  [[nodiscard]] bool takes_stored_names(const ModulePattern& pattern) const;

 private:
  /// Each module's name in transformers; empty unless that counts.
  std::map<std::string, std::string> loaded_;
  /// What `takes_stored_names` has said, by the pattern's text.
  mutable std::map<std::string, bool> verdicts_;
};

}  // namespace shardpress
