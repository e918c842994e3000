#include "data/tokenizer/pipeline.h"

#include <algorithm>
#include <iterator>

namespace shardpress {

void check_growth(Index before, Index after, const Path& file) {
  // Leaves room for a prefix before the shortest text.
  constexpr Index kShortest = 8;
  if (after <= limits::kTextGrowth * std::max(before, kShortest)) return;
  refuse_tokenizer(file, "what its stages make of a text", limits::kTextGrowth,
                   "times the text's length");
}

struct Pipeline::Pass {
  const PieceSink& sink;
  Index bytes_given;
  /// Bytes that each stage has made, over all its pieces.
  std::vector<Index> bytes_made;
};

void Pipeline::run(Piece piece, const PieceSink& sink) const {
  Pass pass{sink, std::ssize(piece.text), std::vector<Index>(stages_.size())};
  run_from(0, piece, pass);
}

void Pipeline::run_from(std::size_t stage, Piece piece, Pass& pass) const {
  if (piece.text.empty()) return;
  if (stage == stages_.size()) {
    pass.sink(piece);
    return;
  }
  const auto rest = [&](Piece result) {
    check_growth(pass.bytes_given, pass.bytes_made[stage] += std::ssize(result.text), file_);
    run_from(stage + 1, result, pass);
  };
  stages_[stage](piece, std::cref(rest));
}

std::vector<TokenizerSetting> members_of(const std::optional<TokenizerSetting>& setting,
                                         const char* list_key) {
  if (!setting) return {};
  if (setting->at("type").text() != "Sequence") return {*setting};
  std::vector<TokenizerSetting> members;
  for (const TokenizerSetting& item : setting->at(list_key).items()) {
    std::ranges::move(members_of(item, list_key), std::back_inserter(members));
    if (std::ssize(members) <= limits::kTokenizerStages) continue;
    refuse_tokenizer(item.file(), std::string("the sequence of ") + list_key,
                     limits::kTokenizerStages, "stages");
  }
  return members;
}

std::vector<Stage> read_stages(const std::vector<TokenizerSetting>& members,
                               std::span<const StageKind> kinds) {
  std::vector<Stage> stages;
  for (const TokenizerSetting& member : members) {
    const std::string type = member.at("type").text();
    const auto kind = std::ranges::find(kinds, type, &StageKind::type);
    if (kind == kinds.end()) member.unsupported("the type " + type);
    stages.push_back(kind->read(member));
  }
  return stages;
}

}  // namespace shardpress
