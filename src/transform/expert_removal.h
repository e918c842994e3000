#pragma once

#include <map>
#include <string>
#include <vector>

#include "checkpoint/stored_model.h"

namespace shardpress {

/// For each block that has a mixture, by its name, the numbers of the experts that stay, in order.
using KeptExperts = std::map<std::string, std::vector<Index>>;

/// The experts with the highest scores, as many in each of the router's groups. Ties go to the
/// lower number.
[[nodiscard]] std::vector<Index> best_experts(const MixtureSpec& mixture, double dropped_share,
                                              const std::vector<double>& scores);

/// Throws an `InputError` that names `where`, unless that share of each mixture can be dropped.
void check_expert_removal(const StoredModel& model, double dropped_share, const std::string& where);

/// Numbers the kept experts from 0, and cuts the routers and the config's count to fit. `model`
/// must describe its prediction layer. Reads no weights, and throws `InputError`.
[[nodiscard]] Transformed remove_experts(const StoredModel& model, const KeptExperts& kept);

}  // namespace shardpress
