#include "base/unicode.h"
#include "data/tokenizer/pattern.h"
#include "data/tokenizer/rank_tokenizer.h"

namespace shardpress {
namespace {

// Python's `isspace` adds the four ASCII separators to Unicode's White_Space.
bool is_python_space(Character character) {
  return (U'\x1C' <= character.code && character.code <= U'\x1F') ||
         without_leading_space(character.bytes).empty();
}

}  // namespace

Stage split_as_tiktoken(std::string_view pattern, const TokenizerSetting& owner) {
  return [words = TextPattern(compile_fancy_regex(pattern, owner))](Piece piece,
                                                                    const PieceSink& sink) {
    words.scan(piece.text, [&](Range bytes, bool is_match) {
      if (is_match) sink(piece.part(bytes));
    });
  };
}

void cut_long_text(Piece piece, const PieceSink& sink) {
  constexpr Index kLongestText = 400'000;
  constexpr Index kLongestRun = 25'000;
  Range part;
  Index run = 0;
  bool run_is_space = false;
  for (Index characters = 0; part.end < std::ssize(piece.text); ++characters, ++run) {
    const Character character = first_character(piece.text.substr(part.end));
    const bool is_space = is_python_space(character);
    if (is_space != std::exchange(run_is_space, is_space)) run = 0;
    if (run == kLongestRun || characters % kLongestText == 0) {
      sink(piece.part(part));
      part.begin = part.end;
      run = 0;
    }
    part.end += std::ssize(character.bytes);
  }
  sink(piece.part(part));
}

}  // namespace shardpress
