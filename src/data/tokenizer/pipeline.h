#pragma once

#include <utility>
#include <vector>

#include "base/file.h"
#include "data/tokenizer/piece.h"

namespace shardpress {

/// Throws an `InputError` that names the tokenizer's `file` if a text of `before` bytes has grown
/// past `limits::kTextGrowth`. Stages that each double it would otherwise never end.
void check_growth(Index before, Index after, const Path& file);

/// The normalizers of a tokenizer, or its pre-tokenizers.
class Pipeline {
 public:
  Pipeline(std::vector<Stage> stages, Path file)
      : stages_(std::move(stages)), file_(std::move(file)) {}

  /// Passes a piece through the stages in turn. No stage, nor the sink, is given an empty piece.
  void run(Piece piece, const PieceSink& sink) const;

 private:
  struct Pass;
  void run_from(std::size_t stage, Piece piece, Pass& pass) const;

  std::vector<Stage> stages_;
  Path file_;
};

}  // namespace shardpress
