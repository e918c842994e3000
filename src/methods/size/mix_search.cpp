#include "methods/size/mix_search.h"

#include <algorithm>
#include <cstdint>
#include <limits>
#include <numeric>
#include <ranges>
#include <span>
#include <tuple>

namespace shardpress {
namespace {

auto size_then_cost(const MixItem& item) { return std::pair(item.bytes, item.cost); }

MixItem sum_of(MixItem first, MixItem second) {
  return {first.bytes + second.bytes, first.cost + second.cost};
}

double slope_between(MixItem from, MixItem to) {
  return (to.cost - from.cost) / static_cast<double>(to.bytes - from.bytes);
}

/// The items that no blend of others beats, from the smallest on.
std::vector<MixItem> lower_hull(std::vector<MixItem> items) {
  std::ranges::sort(items, {}, size_then_cost);
  std::vector<MixItem> hull;
  for (const MixItem item : items) {
    if (!hull.empty() && item.cost >= hull.back().cost) continue;
    while (hull.size() > 1 &&
           slope_between(hull.back(), item) <= slope_between(hull.end()[-2], hull.back()))
      hull.pop_back();
    hull.push_back(item);
  }
  return hull;
}

/// The frontier of the groups with these hulls: each step is the one that gains most for a byte.
std::vector<MixItem> frontier_of(std::span<const std::vector<MixItem>> hulls) {
  std::vector<MixItem> points(1);
  std::vector<MixItem> steps;
  for (const std::vector<MixItem>& hull : hulls) {
    points.front() = sum_of(points.front(), hull.front());
    for (std::size_t i = 1; i < hull.size(); ++i)
      steps.push_back({hull[i].bytes - hull[i - 1].bytes, hull[i].cost - hull[i - 1].cost});
  }
  std::ranges::stable_sort(steps, {}, [](MixItem step) { return slope_between({}, step); });
  for (const MixItem step : steps) points.push_back(sum_of(points.back(), step));
  return points;
}

/// A choice for the groups so far.
struct PartialMix {
  MixItem total;
  /// No way of completing it costs less.
  double bound;
  std::uint32_t parent;
  std::uint32_t item;
};

/// Dynamic programming over the groups. A partial mix is dropped if another is no larger and no
/// dearer, or if its linear relaxation is dearer than a mix that is known to fit.
class MixSearch {
 public:
  MixSearch(Index budget, MixItem smallest)
      : budget_(std::max(budget, smallest.bytes)), slack_(1e-12 * smallest.cost) {}

  void add(const std::vector<MixItem>& group, const std::vector<MixItem>& rest) {
    std::vector<PartialMix> next;
    for (std::uint32_t parent = 0; parent < mixes_.size(); ++parent) {
      for (std::uint32_t item = 0; item < group.size(); ++item) {
        const MixItem total = sum_of(mixes_[parent].total, group[item]);
        const Index room = budget_ - total.bytes;
        const auto beyond = std::ranges::upper_bound(rest, room, {}, &MixItem::bytes);
        if (beyond == rest.begin()) continue;
        const MixItem fitting = beyond[-1];
        double bound = total.cost + fitting.cost;
        known_ = std::min(known_, bound);
        if (beyond != rest.end())
          bound += slope_between(fitting, *beyond) * static_cast<double>(room - fitting.bytes);
        if (may_win(bound)) next.push_back({total, bound, parent, item});
      }
    }
    std::ranges::stable_sort(next, {},
                             [](const PartialMix& each) { return size_then_cost(each.total); });
    mixes_.clear();
    links_.emplace_back();
    for (const PartialMix& mix : next) {
      if (!may_win(mix.bound) || (!mixes_.empty() && mix.total.cost >= mixes_.back().total.cost))
        continue;
      mixes_.push_back(mix);
      links_.back().emplace_back(mix.parent, mix.item);
    }
  }

  /// The items of the best mix, in the order in which their groups were added.
  [[nodiscard]] std::vector<std::size_t> finish() const {
    std::vector<std::size_t> items(links_.size());
    std::size_t place = mixes_.size() - 1;
    for (std::size_t group = links_.size(); group-- > 0;)
      std::tie(place, items[group]) = links_[group].at(place);
    return items;
  }

 private:
  [[nodiscard]] bool may_win(double bound) const { return bound <= known_ + slack_; }

  Index budget_;
  /// Sums in another order differ in their last bits.
  double slack_;
  double known_ = std::numeric_limits<double>::infinity();
  std::vector<PartialMix> mixes_{{}};
  std::vector<std::vector<std::pair<std::uint32_t, std::uint32_t>>> links_;
};

}  // namespace

std::vector<std::size_t> best_mix(const MixGroups& groups, Index budget) {
  // The bounds are tight once the groups with the largest steps are settled.
  std::vector<std::size_t> order(groups.size());
  std::iota(order.begin(), order.end(), 0);
  std::ranges::stable_sort(order, std::greater(), [&](std::size_t group) {
    return std::ranges::max(groups[group], {}, &MixItem::bytes).bytes;
  });
  MixGroups hulls;
  for (const std::size_t group : order) hulls.push_back(lower_hull(groups[group]));

  MixSearch search(budget, frontier_of(hulls).front());
  for (std::size_t i = 0; i < order.size(); ++i)
    search.add(groups[order[i]], frontier_of(std::span(hulls).subspan(i + 1)));
  const std::vector<std::size_t> in_order = search.finish();
  std::vector<std::size_t> items(groups.size());
  for (std::size_t i = 0; i < order.size(); ++i) items[order[i]] = in_order[i];
  return items;
}

std::vector<MixItem> mix_frontier(const MixGroups& groups) {
  MixGroups hulls;
  for (const std::vector<MixItem>& group : groups) hulls.push_back(lower_hull(group));
  return frontier_of(hulls);
}

}  // namespace shardpress
