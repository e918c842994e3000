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

Index MixtureSpec::features() const { return experts.front().sites.front().columns(); }

void BlockSpec::append(ValueOp op) {
  if (mixture && mixture->end == sites.size()) return mixture->after.push_back(std::move(op));
  (sites.empty() ? opening : sites.back().after).push_back(std::move(op));
}

void BlockSpec::await_experts() {
  if (mixture) mixture->end = early_sites();
}

std::vector<const ValueOp*> BlockSpec::value_ops() const {
  std::vector<const ValueOp*> all;
  const auto add = [&](const std::vector<ValueOp>& ops) {
    for (const ValueOp& op : ops) all.push_back(&op);
  };
  add(opening);
  for (const Site& site : sites) add(site.after);
  if (mixture) add(mixture->after);
  return all;
}

OpParts BlockSpec::parts() const {
  OpParts parts;
  for (const Site& site : sites) {
    if (site.norm) parts.add(*site.norm);
    parts.add(site.then);
  }
  for (const ValueOp* op : value_ops()) parts.add(*op);
  if (!mixture) return parts;
  for (const auto* norm : {&mixture->norm, &mixture->router_norm}) {
    if (*norm) parts.add(**norm);
  }
  for (const auto* vector : {&mixture->bias, &mixture->logit_bias, &mixture->expert_scales}) {
    if (*vector) parts.constants.push_back(**vector);
  }
  if (mixture->hash_table) parts.integers.push_back(*mixture->hash_table);
  return parts;
}

Index BlockSpec::widest_input() const {
  return std::ranges::max_element(sites, {}, &Site::columns)->columns();
}

}  // namespace shardpress
