#include "models/block_spec.h"

#include <algorithm>

namespace shardpress {

std::span<const BlockSpec> BlockSpec::experts() const {
  return mixture ? mixture->experts : std::span<const BlockSpec>();
}

const AttentionOp* BlockSpec::attention() const {
  for (const Site& site : sites) {
    if (const auto* op = std::get_if<AttentionOp>(&site.then)) return op;
  }
  return nullptr;
}

std::vector<const NormSpec*> BlockSpec::norms() const {
  std::vector<const NormSpec*> all;
  const auto add = [&](const std::optional<NormSpec>& norm) {
    if (norm) all.push_back(&*norm);
  };
  for (const Site& site : sites) {
    add(site.norm);
    if (const auto* op = std::get_if<ResidualOp>(&site.then)) add(op->norm);
    if (const auto* op = std::get_if<AttentionOp>(&site.then)) {
      add(op->query_norm);
      add(op->key_norm);
    }
  }
  if (mixture && std::ranges::count(all, mixture->norm.module, &NormSpec::module) == 0)
    all.push_back(&mixture->norm);
  return all;
}

Index BlockSpec::widest_input() const {
  return std::ranges::max_element(sites, {}, &Site::columns)->columns();
}

}  // namespace shardpress
