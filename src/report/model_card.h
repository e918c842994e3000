#pragma once

#include <string>

#include "plan/plan.h"

namespace shardpress {

/// The output's README.md. It depends on the job and its result, and not on where or how it ran.
/// `quality` is the report's entry, which may be null.
[[nodiscard]] std::string make_model_card(const Job& job, const StoredModel& model,
                                          const Plan& plan, const Json& quality);

/// What becomes of such a card when its model is converted; nothing for any other card.
[[nodiscard]] std::optional<std::string> make_converted_card(const SourceCard& card);

}  // namespace shardpress
