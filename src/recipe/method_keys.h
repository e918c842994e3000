#pragma once

#include <array>

#include "base/fields.h"
#include "recipe/job.h"

namespace shardpress {

/// As a job spells `Pruning::Scope` and `Inputs`, in their order.
inline constexpr std::array kScopeNames{"row", "matrix", "model"};
inline constexpr std::array kInputsNames{"compressed", "block", "dense"};

/// Reads the keys of a job that decide its method, and its overrides' patterns. Throws
/// `InputError`.
void read_method(const Json& document, Job& job);

}  // namespace shardpress
