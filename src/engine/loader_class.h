#pragma once

#include <set>
#include <string>
#include <vector>

#include "base/json.h"
#include "base/regex.h"
#include "engine/engine.h"

namespace shardpress {

/// How one model class of an engine sees a checkpoint. In its sets, numbers in names are stars.
class LoaderClass {
 public:
  LoaderClass(Engine engine, const Json& description);

  struct Renamed {
    /// Several if the class splits the weight.
    std::vector<std::string> modules;
    /// It reshapes, splits or merges the weight as it loads.
    bool converted = false;
    /// A rule applied, and not only the base model's prefix.
    bool by_rule = false;
  };
  /// With `is_backbone`, the checkpoint was saved without the prefix of its base model.
  [[nodiscard]] Renamed rename(const std::string& module, bool is_backbone) const;
  /// Whether the checkpoint with these modules is such a backbone.
  [[nodiscard]] bool lacks_base(const std::vector<std::string>& modules) const;

  /// Adds the rules of a language model that this class wraps.
  void wrap(const LoaderClass& inner);

  [[nodiscard]] Engine engine() const { return engine_; }
  /// These three take the class's own names. Only an ordinary linear layer can be quantized.
  [[nodiscard]] bool is_linear(const std::string& name) const;
  [[nodiscard]] bool needs_dense(const std::string& name) const;
  /// Its linear layers that have no tensor of their own, such as a tied head.
  [[nodiscard]] const std::set<std::string>& unstored() const { return unstored_; }

 private:
  struct Rule {
    /// It applies only after one of these prefixes.
    std::vector<std::string> within;
    std::vector<Regex> from;
    std::vector<std::string> to;
    bool converts;

    /// Empty if it does not match.
    [[nodiscard]] std::vector<std::string> apply(const std::string& key) const;
  };

  Engine engine_;
  std::vector<Rule> rules_;
  std::string base_;
  std::set<std::string> roots_;
  std::set<std::string> not_linear_;
  std::set<std::string> dense_;
  std::set<std::string> unstored_;
};

}  // namespace shardpress
