#pragma once

#include <functional>
#include <string_view>

#include "base/range.h"

namespace shardpress {

/// A stretch of text on its way through the tokenizer.
struct Piece {
  std::string_view text;
  /// Whether nothing of the original text came before it, which matters to Metaspace.
  bool is_first = false;

  [[nodiscard]] Piece part(Range bytes) const {
    return {text.substr(bytes.begin, bytes.size()), is_first && bytes.begin == 0};
  }
};

/// Receives pieces in order. Each lasts only for the call.
using PieceSink = std::function<void(Piece)>;

/// Rewrites a piece, or cuts it into several: a normalizer or a pre-tokenizer.
using Stage = std::function<void(Piece, const PieceSink&)>;

}  // namespace shardpress
