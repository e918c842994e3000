#include "data/samples/padding.h"

#include <fmt/format.h>

#include <nlohmann/json.hpp>
#include <set>

#include "base/error.h"
#include "base/json.h"
#include "base/remedies.h"

namespace shardpress {
namespace {

// Text repeats a token now and then, and a document may end and the next begin with the same.
constexpr Index kShortestRun = 4;
// The share of all tokens at which runs of one id at the ends of rows count as padding.
constexpr double kTellingShare = 0.01;

// Many models have no padding token, and their users pad with the end token.
std::set<Index> padding_ids_of(const Path& model) {
  std::set<Index> ids;
  for (const char* name : {"config.json", "generation_config.json"}) {
    if (std::error_code ignored; model.empty() || !std::filesystem::exists(model / name, ignored))
      continue;
    const Json config = read_json_object(model / name, kCopyModelAgain);
    for (const char* key : {"pad_token_id", "eos_token_id"}) {
      // One id, or a list.
      for (const Json& id : config.value(key, Json())) {
        if (id.is_number_integer()) ids.insert(id.get<Index>());
      }
    }
  }
  return ids;
}

}  // namespace

void PaddingCheck::add(std::span<const TokenId> ids, bool ends_row, bool is_stream) {
  if (request_.purpose == Purpose::kCalibration && !is_stream)
    ids = ids.first(std::min(std::ssize(ids), request_.length - row_length_));
  for (const TokenId id : ids) {
    if (id != run_id_) end_run(false);
    run_id_ = id;
    ++run_length_;
    ++row_length_;
  }
  tokens_ += std::ssize(ids);
  if (!ends_row) return;
  end_run(true);
  row_length_ = 0;
}

void PaddingCheck::end_run(bool ends_row) {
  if (run_length_ >= kShortestRun) {
    Runs& runs = runs_[run_id_];
    runs.all += run_length_;
    // A row of nothing else shows no padding, since nothing is padded.
    const bool begins_row = run_length_ == row_length_;
    if (begins_row != ends_row) runs.at_ends += run_length_;
  }
  run_length_ = 0;
}

void PaddingCheck::finish() const {
  if (runs_.empty()) return;
  const std::set<Index> declared = padding_ids_of(request_.model);
  for (const auto& [id, runs] : runs_) {
    if (!declared.contains(id) &&
        static_cast<double>(runs.at_ends) < kTellingShare * static_cast<double>(tokens_))
      continue;
    throw InputError(
        request_.data,
        fmt::format(
            "looks padded, and has no `attention_mask`: {} of {} tokens are runs of the id {}",
            runs.all, tokens_, id),
        "save the mask with the ids, or the ids without padding; if these are real tokens, give a "
        "mask of ones");
  }
}

}  // namespace shardpress
