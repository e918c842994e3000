#pragma once

#include <optional>
#include <string>
#include <vector>

#include "base/error.h"
#include "base/json.h"

namespace shardpress {

/// Typed, checked access to the members of a JSON object. A null member counts as absent, and a
/// member of the wrong type throws an `InputError` that names the file and the key.
///
/// It refers to the object and does not keep it alive.
class Fields {
 public:
  /// `prefix` is the object's own dotted key, with a final dot.
  Fields(const Json& object, std::string file, std::string prefix = {});

  [[nodiscard]] bool has(const std::string& key) const;
  /// Whether the member is present, and null.
  [[nodiscard]] bool is_null(const std::string& key) const;
  /// Whether the member is present, and neither null nor an empty object or list.
  [[nodiscard]] bool has_content(const std::string& key) const;
  [[nodiscard]] bool is_text(const std::string& key) const;
  [[nodiscard]] bool is_number(const std::string& key) const;
  [[nodiscard]] bool is_list(const std::string& key) const;
  [[nodiscard]] std::vector<std::string> keys() const;

  // Without a fallback, the member is required.
  [[nodiscard]] Index integer(const std::string& key, std::optional<Index> fallback = {}) const;
  /// A member that is an integer from 1 to 2^31 - 1.
  [[nodiscard]] Index count(const std::string& key, std::optional<Index> fallback = {}) const;
  /// A member that is an integer from 1 to `limit`, one of the `limits`, which counts `unit`.
  [[nodiscard]] Index count_up_to(Index limit, std::string_view unit, const std::string& key,
                                  std::optional<Index> fallback = {}) const;
  [[nodiscard]] double number(const std::string& key, std::optional<double> fallback = {}) const;
  [[nodiscard]] double positive(const std::string& key, std::optional<double> fallback = {}) const;
  [[nodiscard]] bool flag(const std::string& key, bool fallback) const;
  [[nodiscard]] std::string text(const std::string& key,
                                 const std::optional<std::string>& fallback = {}) const;
  /// A member that is a list of strings; empty if it is absent.
  [[nodiscard]] std::vector<std::string> texts(const std::string& key) const;
  /// A member that is a list of integers that are not negative.
  [[nodiscard]] std::vector<Index> sizes(const std::string& key) const;
  /// A member that is a list of numbers, where null is 0; empty if it is absent.
  [[nodiscard]] std::vector<double> numbers(const std::string& key) const;
  /// A member that is an object; an empty one if it is absent.
  [[nodiscard]] Fields object(const std::string& key) const;

  /// The error "FILE: 'KEY' PROBLEM", for the caller to throw.
  [[nodiscard]] InputError error(const std::string& key, const std::string& problem,
                                 const std::string& remedy) const;
  /// Throws if `found`, which comes from this member, is past one of the `limits`.
  void check_limit(const std::string& key, Index found, Index limit, std::string_view unit) const;

 private:
  [[nodiscard]] const Json& require(const std::string& key) const;
  [[noreturn]] void expected(const std::string& key, const std::string& what) const;

  const Json* object_;
  std::string file_;
  std::string prefix_;
};

}  // namespace shardpress
