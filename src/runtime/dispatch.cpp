#include "runtime/dispatch.h"

#include <algorithm>
#include <numeric>
#include "device/kernels/kernel.h"

namespace shardpress {
namespace {

/// The most tokens in one of this group's chunks.
Index widest_chunk(const Route& route) {
  Index tokens = 0;
  for (const Route::Segment& segment : route.segments)
    tokens = std::max(tokens, segment.chunk_tokens);
  return tokens;
}

// The fullest expert first, each to the rank that has least.
std::optional<Wave> deal(const std::vector<Index>& tokens, Range experts, Index hidden, int ranks,
                         WaveShape shape, WaveLoad load) {
  std::vector<Index> order(experts.size());
  std::iota(order.begin(), order.end(), experts.begin);
  std::ranges::stable_sort(order, std::greater{}, [&](Index expert) { return tokens[expert]; });
  Wave wave{experts, std::vector<int>(experts.size())};
  std::vector<Index> costs(ranks);
  std::vector<Index> counts(ranks);
  std::vector<Index> bytes(ranks);
  for (const Index expert : order) {
    const auto owner = std::ranges::min_element(costs) - costs.begin();
    wave.owners[expert - experts.begin] = static_cast<int>(owner);
    bytes[owner] += tokens[expert] *
                    (load.per_token + (counts[owner] < shape.lanes ? load.per_working_token : 0));
    if (++counts[owner] > 1 && bytes[owner] > load.most) return std::nullopt;
    // Reading and solving an expert take about as long as `hidden` tokens do.
    costs[owner] = counts[owner] == shape.experts ? std::numeric_limits<Index>::max()
                                                  : costs[owner] + hidden + tokens[expert];
  }
  return wave;
}

}  // namespace

std::vector<Wave> plan_waves(const Routing& routing, Index hidden, int ranks, WaveShape shape,
                             WaveLoad load) {
  std::vector<Index> tokens;
  for (const Route& route : routing.routes) {
    Index& padded = tokens.emplace_back(0);
    for (const Route::Chunk& chunk : route.chunks) padded += padded_stride(chunk.tokens);
  }
  std::vector<Wave> waves;
  for (Index first = 0; first < std::ssize(tokens); first = waves.back().experts.end) {
    std::optional<Wave> wave;
    for (Index end = std::min(first + ranks * shape.experts, std::ssize(tokens)); !wave; --end) {
      wave = deal(tokens, {first, end}, hidden, ranks, shape, load);
    }
    waves.push_back(std::move(*wave));
  }
  return waves;
}

Dispatch::Dispatch(Worker worker, const Architecture& model, const Routing& routing,
                   const Wave& wave, ActivationPool& pool)
    : worker_(worker),
      routing_(routing),
      wave_(wave),
      features_(Sharding(worker, model).features(model.mixture()->features())),
      weighs_input_(model.mixture()->weighs_input) {
  for (Index expert = wave.experts.begin; expert < wave.experts.end; ++expert) {
    if (wave.owner_of(expert) != worker.cluster.whole().rank()) continue;
    auto& [batches, values] = arrived_[expert];
    for (const Route::Chunk& chunk : routing.routes[expert].chunks) {
      batches.all.push_back({.samples = {{0, chunk.tokens}}});
      batches.fitted_count += chunk.held_out ? 0 : 1;
      batches.any_held_out = chunk.held_out;
    }
    values.emplace(worker.device, batches.all, features_.rows(), worker.precision, pool, 1);
  }
}

Operand Dispatch::staged(Index expert, Index tokens) const {
  return padded_view(staging_[expert - wave_.experts.begin],
                     features_.of(worker_.cluster.rank()).size(), tokens, worker_.precision);
}

// A chunk leaves after its last batch, and comes back before its first. In each turn an expert
// deals with one group, so it has one chunk at hand, and all groups are busy.
Dispatch::Schedule Dispatch::schedule(Way way) const {
  Schedule schedule;
  for (Index expert = wave_.experts.begin; expert < wave_.experts.end; ++expert) {
    const std::vector<Route::Chunk>& chunks = routing_.routes[expert].chunks;
    const int home = wave_.owner_of(expert) / worker_.cluster.size();
    for (Index i = 0; i < std::ssize(chunks); ++i) {
      const Index step = way == Way::kOut ? chunks[i].batches.end : chunks[i].batches.begin;
      schedule[{step, (chunks[i].group + worker_.groups() - home) % worker_.groups()}].emplace_back(
          expert, i);
    }
  }
  return schedule;
}

void Dispatch::exchange(Way way, const std::vector<Parcel>& parcels) {
  const Worker all = worker_.among_all();
  const int members = worker_.cluster.size();
  Messages messages;
  std::vector<Message>& with_experts = way == Way::kOut ? messages.sends : messages.receives;
  std::vector<Message>& with_groups = way == Way::kOut ? messages.receives : messages.sends;
  for (const auto& [expert, number] : parcels) {
    const Route::Chunk& chunk = routing_.routes[expert].chunks[number];
    const int owner = wave_.owner_of(expert);
    const std::span<std::byte> own = staged(expert, chunk.tokens).bytes();
    if (owner != all.cluster.rank()) {
      if (chunk.group == worker_.group() && !own.empty()) with_experts.push_back({owner, own});
      continue;
    }
    ActivationStore& values = tokens_of(expert).values.value();
    const Operand whole =
        way == Way::kOut ? values.write(number, features_.rows()) : values.read(number);
    for (int member = 0; member < members; ++member) {
      const int peer = chunk.group * members + member;
      const std::span<std::byte> rows = whole.row_range(features_.of(member)).bytes();
      if (peer == owner) {
        all.device.copy(way == Way::kOut ? own : rows, (way == Way::kOut ? rows : own).data());
      } else if (!rows.empty()) {
        with_groups.push_back({peer, rows});
      }
    }
  }
  all.exchange(messages)();
}

std::vector<float> Dispatch::factors(Way way, const Route& route) const {
  if (!weighs_input_) return way == Way::kBack ? route.weights : std::vector<float>();
  // A borrowed token goes out as the router would send one that it had no view of.
  constexpr float kNeutral = 0.5F;
  std::vector<float> weights = route.weights;
  for (float& weight : weights) {
    if (way == Way::kBack) {
      weight = weight == 0 ? 0 : 1;
    } else if (weight == 0) {
      weight = kNeutral;
    }
  }
  return weights;
}

void Dispatch::travel(Way way, ActivationStore& store) {
  Backend& device = worker_.device;
  const Range experts = wave_.experts;
  std::vector<Buffer<std::int32_t>> columns;
  std::vector<Buffer<float>> weights;
  for (const Route& route : std::span(routing_.routes).subspan(experts.begin, experts.size())) {
    staging_.push_back(padded_buffer(device, features_.of(worker_.cluster.rank()).size(),
                                     widest_chunk(route), worker_.precision));
    columns.emplace_back(device, route.columns);
    const std::vector<float> own = factors(way, route);
    weights.push_back(own.empty() ? Buffer<float>() : Buffer(device, own));
  }
  const Schedule parcels = schedule(way);
  auto next = parcels.begin();
  for (Index step = 0; step <= routing_.steps; ++step) {
    for (; next != parcels.end() && next->first.first == step; ++next) exchange(way, next->second);
    if (step >= std::ssize(store.batches())) continue;
    const Operand batch = way == Way::kOut ? store.read(step) : store.update(step);
    for (Index i = 0; i < experts.size(); ++i) {
      const auto& [entries, offset, tokens] = routing_.routes[experts.begin + i].segments[step];
      if (entries.empty()) continue;
      const Operand piece =
          staged(experts.begin + i, tokens).column_range({offset, offset + entries.size()});
      const std::int32_t* places = columns[i].data() + entries.begin;
      if (way == Way::kOut) {
        device.launch(GatherColumns{batch, places, piece,
                                    weighs_input_ ? weights[i].data() + entries.begin : nullptr});
      } else {
        device.launch(AddColumns{piece, places, weights[i].data() + entries.begin, batch.floats()});
      }
    }
  }
  staging_.clear();
}

void Dispatch::send(ActivationStore& inputs) { travel(Way::kOut, inputs); }

void Dispatch::bring_back(ActivationStore& residual) { travel(Way::kBack, residual); }

Cost Dispatch::cost(const Load& load, WaveShape wave) {
  // Gathering or scattering columns uses a cache line for each value.
  constexpr double kScattering = 8;
  const MixtureSpec& mixture = *load.model.mixture();
  const Index ranks = Index{load.position.ranks} * load.position.groups;
  const Index features = load.sharding.own(mixture.features()).size();
  const Index experts = std::min(std::ssize(mixture.experts), wave.experts * ranks);
  const Index choices = load.tokens * std::min<Index>(experts, mixture.rule.top_k) +
                        experts * std::min(load.tokens, Lending::of(load.model).most());
  const double values = load.values(features * mixture.rule.top_k);
  const double bytes = values * real(bytes_per_value(load.position.precision));
  return Cost{.scratch =
                  experts * load.operands(features) + choices * static_cast<Index>(sizeof(Choice))}
      .add(Phase::kExchange, Unit::kValues, kScattering * values)
      .add(Phase::kExchange, Unit::kExchangedBytes, bytes * real(ranks - 1) / real(ranks));
}

}  // namespace shardpress
