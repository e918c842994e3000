#include "runtime/routing.h"

#include <algorithm>
#include <numeric>
#include "device/kernels/kernel.h"

namespace shardpress {
namespace {

// The groups' values, one after the other.
template <class T>
std::vector<T> from_all_groups(Worker worker, const std::vector<T>& own) {
  return worker.groups() > 1 ? worker.data_parallel->concatenate(own) : own;
}

Input router_input(const Sharding& sharding, const MixtureSpec& mixture) {
  return {kResidual, &mixture.norm, sharding.residual()};
}

// For each batch, its top-k choices as [tokens, k]. One rank decides each, so that even ranks on
// unlike processors agree on where the tokens go.
std::vector<std::vector<Choice>> choose(Worker worker, BlockExecutor& executor, const Block& block,
                                        ActivationStore& residual, ActivationStore& inputs,
                                        Range features) {
  Backend& device = worker.device;
  const Cluster& cluster = worker.cluster;
  const Batches batches = residual.batches();
  const RouterRule& rule = block.spec->mixture.value().rule;
  const Index experts = block.router.weights.rows;
  const Buffer<float> scores = padded_buffer(device, experts, widest(batches));
  const Buffer<float> biased_scores = padded_buffer(device, experts + rule.groups, widest(batches));
  Index own_tokens = 0;
  for (Index i = cluster.rank(); i < std::ssize(batches); i += cluster.size())
    own_tokens += batches[i].size();
  const Buffer<Choice> choices(device, own_tokens * rule.top_k);

  Choice* next = choices.data();
  executor.for_each_input(
      block, router_input(executor.sharding(), *block.spec->mixture), residual,
      {0, std::ssize(batches)}, [&](Index batch, Operand input) {
        device.copy(input.row_range(features).bytes(), inputs.write(batch, features.size()).data);
        if (batch % cluster.size() != cluster.rank()) return;
        const Matrix logits = padded_view(scores, experts, input.columns);
        device.gemm(std::array{Gemm{block.router.weights, input, logits}});
        device.launch(ChooseExperts{
            logits, padded_view(biased_scores, experts + rule.groups, input.columns),
            block.router.bias.size() > 0 ? block.router.bias.data() : nullptr, rule, next});
        next += input.columns * rule.top_k;
      });

  const std::vector<Choice> all = cluster.concatenate(choices.download());
  std::vector<std::vector<Choice>> by_batch(batches.size());
  auto first = all.begin();
  for (int rank = 0; rank < cluster.size(); ++rank) {
    for (Index i = rank; i < std::ssize(batches); i += cluster.size()) {
      by_batch[i].assign(first, first + batches[i].size() * rule.top_k);
      first += std::ssize(by_batch[i]);
    }
  }
  return by_batch;
}

// Each expert's count, summed over all groups.
std::vector<Index> add_up(Worker worker, const std::vector<Index>& own) {
  return worker.groups() > 1 ? worker.data_parallel->sum(own) : own;
}

struct Counts {
  std::vector<Index> routed;
  std::vector<Index> borrowed;
};

// Lays out this group's tokens of these batches, with those that are lent.
Counts fill_routes(Worker worker, Batches all, Range batches,
                   const std::vector<std::vector<Choice>>& choices, Lending lending,
                   std::vector<Route>& routes) {
  const std::vector<Index> sizes = from_all_groups(
      worker, std::vector{count_tokens(all.subspan(batches.begin, batches.size()))});
  const Index total = std::reduce(sizes.begin(), sizes.end());
  std::vector<Index> counts(routes.size());
  for (Index batch = batches.begin; batch < batches.end; ++batch) {
    for (const Choice choice : choices[batch]) ++counts[choice.expert];
  }
  const std::vector<Index> routed = add_up(worker, counts);
  std::vector<Index> starved;
  for (Index expert = 0; expert < std::ssize(routes); ++expert) {
    if (routed[expert] < lending.least) starved.push_back(expert);
  }

  std::vector<Index> borrowed(routes.size());
  Index token = std::reduce(sizes.begin(), sizes.begin() + worker.group());
  for (Index batch = batches.begin; batch < batches.end; ++batch) {
    for (Route& route : routes) route.segments.push_back({{std::ssize(route.columns), 0}});
    const Index top_k = std::ssize(choices[batch]) / all[batch].size();
    for (std::int32_t column = 0; column < all[batch].size(); ++column, ++token) {
      const auto add = [&](Choice choice) {
        routes[choice.expert].columns.push_back(column);
        routes[choice.expert].weights.push_back(choice.weight);
      };
      const std::span own = std::span(choices[batch]).subspan(column * top_k, top_k);
      std::ranges::for_each(own, add);
      if (!is_among_spread(token, total, std::min(lending.count, total))) continue;
      for (const Index expert : starved) {
        if (std::ranges::count(own, expert, &Choice::expert) > 0) continue;
        add({static_cast<std::int32_t>(expert), 0});
        ++borrowed[expert];
      }
    }
    for (Route& route : routes) route.segments.back().entries.end = std::ssize(route.columns);
  }
  return {routed, add_up(worker, borrowed)};
}

// No chunk spans two parts, so the chunks are the same for any number of groups.
std::vector<Route::Chunk> cut_chunks(int group, const CalibrationBatches& batches, Index most,
                                     Route& route) {
  std::vector<Route::Chunk> chunks;
  for (Index batch = 0; batch < std::ssize(batches.all); ++batch) {
    Route::Segment& segment = route.segments[batch];
    if (segment.entries.empty()) continue;
    const bool held_out = batch >= batches.fitted_count;
    if (chunks.empty() || chunks.back().held_out != held_out ||
        chunks.back().tokens + segment.entries.size() > most ||
        batches.all[chunks.back().batches.begin].part != batches.all[batch].part) {
      chunks.push_back({group, held_out, {batch, batch}, 0});
    }
    segment.offset = chunks.back().tokens;
    chunks.back().tokens += segment.entries.size();
    chunks.back().batches.end = batch + 1;
  }
  for (const Route::Chunk& chunk : chunks) {
    for (Index batch = chunk.batches.begin; batch < chunk.batches.end; ++batch)
      route.segments[batch].chunk_tokens = chunk.tokens;
  }
  return chunks;
}

}  // namespace

Lending Lending::of(const Architecture& model) {
  // With fewer tokens than a quarter of its inputs, a solver would learn little but those tokens.
  constexpr Index kLeastShare = 4;
  if (model.mixture() == nullptr) return {};
  const Index inputs = model.mixture()->experts.front().widest_input();
  return {ceil_div(inputs, kLeastShare), inputs};
}

Track::Track(Worker worker, const Architecture& model, ActivationStore samples,
             ActivationPool& pool, bool reaches_experts)
    : residual(std::move(samples)),
      expert_inputs(worker.device, residual.batches(),
                    reaches_experts && model.mixture() != nullptr ? residual.features() : 0,
                    worker.precision, pool) {}

void Track::route(Worker worker, BlockExecutor& executor, const Block& block,
                  const CalibrationBatches& batches, Lending lending) {
  routing = {std::vector<Route>(block.spec->experts().size()),
             std::ranges::max(from_all_groups(worker, std::vector{widest(batches.all)})),
             std::ranges::max(from_all_groups(worker, std::vector{std::ssize(batches.all)}))};
  const std::vector choices = choose(worker, executor, block, residual, expert_inputs,
                                     executor.sharding().residual().of(worker.cluster.rank()));
  const Counts counts =
      fill_routes(worker, batches.all, batches.fitted(), choices, lending, routing.routes);
  for (std::size_t i = 0; i < routing.routes.size(); ++i) {
    routing.routes[i].routed = counts.routed[i];
    routing.routes[i].borrowed = counts.borrowed[i];
  }
  if (batches.any_held_out) {
    const Lending checks =
        lending.count > 0 ? Lending{Lending::kLeastHeldOut, Lending::kHeldOutCount} : Lending();
    fill_routes(worker, batches.all, batches.held_out(), choices, checks, routing.routes);
  }
  for (Route& each : routing.routes) {
    each.chunks =
        from_all_groups(worker, cut_chunks(worker.group(), batches, routing.widest, each));
    std::ranges::stable_sort(each.chunks, {}, &Route::Chunk::held_out);
  }
}

StoreBytes Track::store_bytes(const Load& load, bool reaches_experts) {
  const Index features = load.own(load.sharding.residual());
  StoreBytes bytes = load.store(features, Precision::kFloat32);
  if (!reaches_experts || load.model.mixture() == nullptr) return bytes;
  return bytes += load.store(features, load.position.precision);
}

Cost Track::route_cost(const Load& load, const MixtureSpec& mixture) {
  const Index experts = std::ssize(mixture.experts);
  const Index choices = load.tokens * mixture.rule.top_k * static_cast<Index>(sizeof(Choice));
  // A softmax, and a search of all scores for each of the top k.
  const double choosing = load.values(experts) * (4 + mixture.rule.top_k);
  return Cost{.held = load.floats(2 * experts + mixture.rule.groups) + choices}
      .then(router_input(load.sharding, mixture).cost(load, Phase::kForward))
      .add(Phase::kForward, Unit::kGemmFlops,
           2 * load.values(experts * load.model.hidden) / load.position.ranks)
      .add(Phase::kForward, Unit::kValues, choosing / load.position.ranks)
      .keeping(0);
}

Index Track::routing_bytes(const Load& load) {
  const MixtureSpec* mixture = load.model.mixture();
  if (mixture == nullptr) return 0;
  // The choices, as they are gathered and then sorted into lists that grow by doubling.
  constexpr Index kCopies = 3;
  const Index experts = std::ssize(mixture->experts);
  const Index choices = load.tokens * mixture->rule.top_k +
                        experts * std::min(load.tokens, Lending::of(load.model).most());
  return kCopies * choices * static_cast<Index>(sizeof(Choice)) +
         experts * std::ssize(load.batches.all) * 2 *
             static_cast<Index>(sizeof(Route::Segment) + sizeof(Route::Chunk));
}

}  // namespace shardpress
