#pragma once

#include <initializer_list>
#include <set>
#include <string>
#include <vector>

#include "base/fields.h"
#include "recipe/job_text.h"

namespace shardpress {

/// A recipe that is being read.
struct RecipeFile {
  const JobText& text;
  std::string name;
  /// What the log must say of it, a line each.
  std::vector<std::string> remarks;
};

/// The arguments of a modifier, or a mapping within them. It notes which have been read, so that
/// none is dropped. A null counts as absent, and a misfit throws `InputError`.
class RecipeSection {
 public:
  /// `label` is its dotted name in messages.
  RecipeSection(const Json& values, RecipeFile& file, JsonPath path, std::string label);

  [[nodiscard]] const Json& values() const { return values_; }
  [[nodiscard]] bool has(const std::string& key) const { return fields().has(key); }
  [[nodiscard]] Fields fields() const { return {values_, file_.name, label_ + "."}; }
  [[nodiscard]] RecipeFile& file() const { return file_; }

  /// The value, which is null if it is absent.
  const Json& take(const std::string& key);
  [[nodiscard]] RecipeSection section(const std::string& key);
  [[nodiscard]] double number(const std::string& key, std::optional<double> fallback = {});
  /// In lower case; empty if it is absent.
  [[nodiscard]] std::string word(const std::string& key);
  /// One name, or a list of them.
  [[nodiscard]] std::vector<std::string> names(const std::string& key);

  /// For arguments that change no result, whatever their values.
  void pass_over(std::initializer_list<const char*> keys);
  /// For an argument of which shardpress has only the default.
  void require_default(const std::string& key, const Json& usual);
  /// Refuses any argument that has not been read, and remarks on those that were passed over.
  void finish();

  [[noreturn]] void refuse(const std::string& key, const std::string& problem,
                           const std::string& remedy) const;
  /// Refuses the value that the key has.
  [[noreturn]] void lack(const std::string& key, const std::string& remedy) const;

 private:
  const Json& values_;
  RecipeFile& file_;
  JsonPath path_;
  std::string label_;
  std::set<std::string> read_;
  std::vector<std::string> passed_;
};

}  // namespace shardpress
