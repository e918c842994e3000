#pragma once

#include <set>
#include <string>
#include <vector>

#include "base/json.h"
#include "base/regex.h"
#include "engine/engine.h"

namespace shardpress {

/// How an engine's model class names a checkpoint's modules. Its sets write numbers as stars.
class LoaderClass {
 public:
  LoaderClass(Engine engine, const Json& description);

  struct Renamed {
    /// The class's names for the module: several if the class splits the weight.
    std::vector<std::string> modules;
    /// The class reshapes, splits or merges the weight as it loads.
    bool converted = false;
    /// A renaming rule applied, beyond adding or removing the base model's prefix.
    bool by_rule = false;
  };
  /// Maps a checkpoint's module to the class's names. `is_backbone` is what `lacks_base` returns.
  [[nodiscard]] Renamed rename(const std::string& module, bool is_backbone) const;
  /// Whether a checkpoint with these modules was saved without the prefix of its base model.
  [[nodiscard]] bool lacks_base(const std::vector<std::string>& modules) const;

  /// Adds the rules of a language model that this class wraps.
  void wrap(const LoaderClass& inner);

  [[nodiscard]] Engine engine() const { return engine_; }
  /// `name` is the class's own, from `rename`. Only an ordinary linear layer can be quantized.
  [[nodiscard]] bool is_linear(const std::string& name) const;
  [[nodiscard]] bool needs_dense(const std::string& name) const;
  /// The class's linear layers that have no tensor of their own, such as a tied head.
  [[nodiscard]] const std::set<std::string>& unstored() const { return unstored_; }

 private:
  struct Rule {
    /// The rule applies only to keys that start with one of these prefixes.
    std::vector<std::string> within;
    std::vector<Regex> from;
    std::vector<std::string> to;
    bool converts;

    /// The renamed keys; empty if the rule does not match.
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
