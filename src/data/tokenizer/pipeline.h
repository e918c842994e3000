#pragma once

#include <functional>
#include <optional>
#include <span>
#include <string_view>
#include <utility>
#include <vector>

#include "data/tokenizer/tokenizer_file.h"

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

/// The stages that a `normalizer` setting describes. Each gives one piece for one.
[[nodiscard]] std::vector<Stage> read_normalizers(const std::optional<TokenizerSetting>& setting);

/// The stages that a `pre_tokenizer` setting describes.
[[nodiscard]] std::vector<Stage> read_pre_tokenizers(
    const std::optional<TokenizerSetting>& setting);

/// The members of a setting of type `Sequence`, which are under `list_key`, with nested sequences
/// spelled out. Any other setting is its own only member.
[[nodiscard]] std::vector<TokenizerSetting> members_of(
    const std::optional<TokenizerSetting>& setting, const char* list_key);

struct StageKind {
  std::string_view type;
  Stage (*read)(const TokenizerSetting&);
};

/// Reads each member with the kind of its type, and refuses other types by name.
[[nodiscard]] std::vector<Stage> read_stages(const std::vector<TokenizerSetting>& members,
                                             std::span<const StageKind> kinds);

}  // namespace shardpress
