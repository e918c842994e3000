#include "base/regex.h"

#define PCRE2_CODE_UNIT_WIDTH 8
#include <fmt/format.h>
#include <pcre2.h>

#include <array>

#include <cctype>

#include "base/error.h"

namespace shardpress {
namespace {

std::string describe(int code) {
  std::array<PCRE2_UCHAR, 256> text{};
  pcre2_get_error_message(code, text.data(), text.size());
  return reinterpret_cast<const char*>(text.data());
}

}  // namespace

Regex::Regex(const std::string& pattern, const std::string& where) : where_(where) {
  int error = 0;
  PCRE2_SIZE offset = 0;
  code_.reset(pcre2_compile(reinterpret_cast<PCRE2_SPTR>(pattern.data()), pattern.size(),
                            PCRE2_UTF | PCRE2_UCP, &error, &offset, nullptr),
              pcre2_code_free);
  if (!code_) {
    throw InputError(where,
                     fmt::format("the regular expression '{}' is malformed at character {}: {}",
                                 pattern, offset, describe(error)),
                     "correct the expression");
  }
  // Where compiling to machine code is not possible, matching interprets, with the same results.
  pcre2_jit_compile(code_.get(), PCRE2_JIT_COMPLETE);
}

std::optional<Range> Regex::find(std::string_view text, Index from) const {
  static thread_local const std::unique_ptr<pcre2_match_data, decltype(&pcre2_match_data_free)>
      match(pcre2_match_data_create(1, nullptr), pcre2_match_data_free);
  const auto run = [&](std::uint32_t options) {
    return pcre2_match(code_.get(), reinterpret_cast<PCRE2_SPTR>(text.empty() ? "" : text.data()),
                       text.size(), from, options | PCRE2_NO_UTF_CHECK, match.get(), nullptr);
  };
  int status = run(0);
  if (status == PCRE2_ERROR_JIT_STACKLIMIT) status = run(PCRE2_NO_JIT);
  if (status == PCRE2_ERROR_NOMATCH) return std::nullopt;
  if (status < 0) {
    throw InputError(where_, "a regular expression could not be matched: " + describe(status),
                     "simplify the expression");
  }
  const PCRE2_SIZE* bounds = pcre2_get_ovector_pointer(match.get());
  return Range{static_cast<Index>(bounds[0]), static_cast<Index>(bounds[1])};
}

std::string Regex::replace(std::string_view text, const std::string& replacement) const {
  // No group is longer than the text.
  std::string result((text.size() + 1) * (replacement.size() + 1), '\0');
  PCRE2_SIZE size = result.size();
  const int status =
      pcre2_substitute(code_.get(), reinterpret_cast<PCRE2_SPTR>(text.empty() ? "" : text.data()),
                       text.size(), 0, PCRE2_SUBSTITUTE_UNSET_EMPTY, nullptr, nullptr,
                       reinterpret_cast<PCRE2_SPTR>(replacement.data()), replacement.size(),
                       reinterpret_cast<PCRE2_UCHAR*>(result.data()), &size);
  if (status < 0) {
    throw InputError(where_, "a regular expression could not be replaced: " + describe(status),
                     "simplify the expression");
  }
  result.resize(size);
  return result;
}

std::string escape_regex(std::string_view text) {
  std::string expression;
  for (const char each : text) {
    if (each != '_' && std::ispunct(static_cast<unsigned char>(each)) != 0) expression += '\\';
    expression += each;
  }
  return expression;
}

}  // namespace shardpress
