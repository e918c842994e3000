#include "data/tokenizer/rank_file.h"

#include <fmt/format.h>

#include <algorithm>
#include <charconv>

#include "base/error.h"
#include "base/remedies.h"
#include "data/tokenizer/base64.h"

namespace shardpress {
namespace {

struct RankLine {
  std::string token;
  TokenId rank = -1;
};

std::optional<RankLine> parse_rank_line(std::string_view line) {
  const std::size_t space = line.find(' ');
  if (space == std::string_view::npos) return std::nullopt;
  std::optional<std::string> token = token_from_base64(std::string(line.substr(0, space)));
  TokenId rank = -1;
  const char* end = line.data() + line.size();
  if (!token || std::from_chars(line.data() + space + 1, end, rank).ptr != end || rank < 0)
    return std::nullopt;
  return RankLine{std::move(*token), rank};
}

// Special tokens are numbered on from the count of ranks, so a gap would shift them.
void check_no_rank_missing(const Vocabulary& vocabulary, const Path& path) {
  std::vector<bool> is_used(vocabulary.size());
  for (const auto& [token, rank] : vocabulary) {
    if (rank < std::ssize(is_used)) is_used[rank] = true;
  }
  const Index missing = std::find(is_used.begin(), is_used.end(), false) - is_used.begin();
  if (missing < std::ssize(is_used))
    throw InputError(path, fmt::format("has no token of rank {}", missing), kCopyModelAgain);
}

}  // namespace

bool is_rank_file(const Path& path) {
  const std::string start = InputFile(path).first_bytes();
  return parse_rank_line(std::string_view(start).substr(0, start.find_first_of("\r\n")))
      .has_value();
}

RankBpe read_rank_file(const Path& path) {
  if (InputFile(path).size() > limits::kSettings.bytes)
    refuse_tokenizer(path, "the file", limits::kSettings.bytes, "bytes");
  const std::string text = read_file(path);
  refuse_placeholder(text, path);
  Vocabulary vocabulary;
  std::string_view rest = text;
  for (Index number = 1; !rest.empty(); ++number) {
    std::string_view line = rest.substr(0, rest.find('\n'));
    rest.remove_prefix(std::min(line.size() + 1, rest.size()));
    if (line.ends_with('\r')) line.remove_suffix(1);
    if (line.empty()) continue;
    if (std::ssize(vocabulary) == limits::kJsonKeys)
      refuse_tokenizer(path, "the file", limits::kJsonKeys, "tokens");
    std::optional<RankLine> entry = parse_rank_line(line);
    if (entry && vocabulary.try_emplace(std::move(entry->token), entry->rank).second) continue;
    const char* cause = entry ? "repeats a token" : "is not a token in base64 and its rank";
    throw InputError(path, fmt::format("line {} {}", number, cause), kCopyModelAgain);
  }
  check_no_rank_missing(vocabulary, path);
  return {std::move(vocabulary), path};
}

}  // namespace shardpress
