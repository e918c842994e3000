#include "data/samples/text_reader.h"

#include <fmt/format.h>

#include <algorithm>

#include "base/error.h"
#include "base/limits.h"
#include "base/unicode.h"

namespace shardpress {
namespace {

void check_text(std::string_view text, const Path& path, Index first_line) {
  const auto line_at = [&](std::size_t offset) {
    return first_line + std::ranges::count(text.substr(0, offset), '\n');
  };
  if (const std::size_t at = text.find('\0'); at != std::string_view::npos) {
    throw InputError(
        path,
        fmt::format(
            "line {} has a NUL byte, so this is binary data, or UTF-16 without a byte-order mark",
            line_at(at)),
        "give plain text or JSON Lines, saved as UTF-8");
  }
  if (const auto at = first_invalid_utf8(text)) {
    throw InputError(path,
                     fmt::format("line {} is not valid UTF-8 (byte 0x{:02X})", line_at(*at),
                                 static_cast<unsigned char>(text[*at])),
                     "if this is text in another encoding, convert it, for example with "
                     "`iconv -f WINDOWS-1252 -t UTF-8`");
  }
}

}  // namespace

std::optional<std::string_view> TextReader::next_line() {
  std::size_t searched = 0;
  do {
    const std::size_t end = unread().find('\n', searched);
    if (std::min(end, unread().size()) > limits::kLineBytes) {
      refuse_excess(file_.path(), fmt::format("line {}", next_line_), limits::kLineBytes, "bytes",
                    "put each row on a line of its own, and split or remove rows this long");
    }
    if (end != std::string_view::npos) return take(end + 1);
    searched = unread().size();
  } while (read_more());
  return take(unread().size());
}

std::optional<std::string_view> TextReader::next_passage(Index bytes) {
  const auto least = static_cast<std::size_t>(bytes);
  const std::size_t most = 2 * least;
  // Enough to complete the last character, and to see whether anything follows it.
  constexpr std::size_t kLookAhead = 4;
  while (unread().size() < most + kLookAhead && read_more()) {
  }
  const std::string_view text = unread().substr(0, most + kLookAhead);
  std::size_t end = std::min(text.substr(0, most).find('\n', least - 1), most - 1) + 1;
  while (end < text.size() && continues_character(text[end])) ++end;
  return take(std::min(end, text.size()));
}

bool TextReader::read_more() {
  const std::string block = decoded_.next_block();
  has_read_all_ = block.empty();
  if (has_read_all_) return false;
  std::string_view rest = block;

  buffer_.erase(0, std::exchange(taken_, 0));
  while (!rest.empty()) {
    if (std::exchange(after_carriage_return_, false) && rest[0] == '\n') rest.remove_prefix(1);
    const std::size_t end = rest.find('\r');
    buffer_ += rest.substr(0, end);
    if (end == std::string_view::npos) break;
    buffer_ += '\n';
    after_carriage_return_ = true;
    rest.remove_prefix(end + 1);
  }
  return true;
}

std::optional<std::string_view> TextReader::take(std::size_t bytes) {
  if (bytes == 0) return std::nullopt;
  const std::string_view text = unread().substr(0, bytes);
  taken_ += bytes;
  longest_ = std::max(longest_, std::ssize(text));
  line_ = next_line_;
  next_line_ += std::ranges::count(text, '\n');
  check_text(text, file_.path(), line_);
  return text;
}

}  // namespace shardpress
