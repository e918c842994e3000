#include "data/samples/selection.h"

#include <fmt/format.h>

#include <algorithm>

#include "base/error.h"
#include "base/split_mix.h"
#include "base/strings.h"

namespace shardpress {
namespace {

// Evaluation predicts each token from those before it.
Index fewest_tokens(Purpose purpose) { return purpose == Purpose::kEvaluation ? 2 : 1; }

}  // namespace

bool SampleSelection::is_full() const {
  return request_.count && std::ssize(kept_) >= *request_.count;
}

std::uint64_t SampleSelection::next_ticket() const {
  const auto position = static_cast<std::uint64_t>(available_);
  return request_.purpose == Purpose::kEvaluation ? position : split_mix(request_.seed, position);
}

bool SampleSelection::wants_next() const {
  return !is_full() || next_ticket() < kept_.rbegin()->first;
}

bool SampleSelection::is_complete() const {
  return request_.purpose == Purpose::kEvaluation && is_full();
}

void SampleSelection::offer(Sample sample) {
  if (std::ssize(sample) < fewest_tokens(request_.purpose)) {
    ++dropped_;
    return;
  }
  if (wants_next()) {
    if (is_full()) kept_.erase(std::prev(kept_.end()));
    const bool cut = std::ssize(sample) > request_.length;
    if (cut) sample.resize(request_.length);
    sample.shrink_to_fit();
    kept_.emplace(next_ticket(), Kept{available_, std::move(sample), cut});
  }
  ++available_;
}

Samples SampleSelection::finish() && {
  if (kept_.empty()) {
    const std::string needed = counted(fewest_tokens(request_.purpose), "token");
    throw InputError(request_.data,
                     dropped_ == 0 ? "is empty"
                                   : fmt::format("has {}, but none with at least {}",
                                                 counted(dropped_, "sample"), needed),
                     "give a file with text or token ids in it");
  }
  std::vector<Kept> in_order;
  in_order.reserve(kept_.size());
  for (auto& [ticket, kept] : kept_) in_order.push_back(std::move(kept));
  std::ranges::sort(in_order, {}, &Kept::position);

  Samples samples{.available = available_, .dropped = dropped_};
  for (Kept& kept : in_order) {
    samples.rows.push_back(std::move(kept.sample));
    if (kept.cut) ++samples.cut;
  }
  return samples;
}

}  // namespace shardpress
