#pragma once

#include <set>
#include <string>

#include "base/log.h"
#include "checkpoint/stored_model.h"
#include "methods/method.h"

namespace shardpress {

/// The modules for `Method::passed`, in whole fused sets. The method's schemes must be settled. Of
/// the source's data it reads only scales that a set has to share.
[[nodiscard]] std::set<std::string> find_passed_layers(const StoredModel& model,
                                                       const Method& method, Log& log);

}  // namespace shardpress
