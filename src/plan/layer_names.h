#pragma once

#include <map>
#include <string>

#include "checkpoint/stored_model.h"
#include "recipe/job.h"

namespace shardpress {

/// The names by which a job's patterns know a model's layers.
class LayerNames {
 public:
  LayerNames(const Job& job, const StoredModel& model);

  [[nodiscard]] bool match(const ModulePattern& pattern, const std::string& module) const;
  [[nodiscard]] bool match(const std::vector<ModulePattern>& patterns,
                           const std::string& module) const;

 private:
  /// By module, where transformers' name counts and differs.
  std::map<std::string, std::string> renamed_;
};

}  // namespace shardpress
