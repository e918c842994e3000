#include "runtime/observers.h"

#include <fmt/format.h>
#include <algorithm>
#include "base/strings.h"
#include "device/kernels/kernel.h"
#include "runtime/sharding.h"

namespace shardpress {
namespace {

// Collective.
template <class Allocate>
auto allocate_for_hessian(Worker worker, Index features, const Allocate& allocate) {
  return worker.cluster.agreed([&] {
    try {
      return allocate();
    } catch (const std::bad_alloc&) {
      throw RunError(
          "memory",
          fmt::format("the Hessian of a layer of {} inputs needs two matrices of {} on every rank",
                      features, format_bytes(features * features * 4)),
          "give each rank more memory, as with fewer ranks and more threads per node");
    }
  });
}

Matrix view_of(const Strips::Strip& strip, const Buffer<float>& own) {
  return {own.data() + strip.offset, strip.rows.size(), strip.rows.end,
          padded_stride(strip.rows.end)};
}

}  // namespace

FeatureObserver::FeatureObserver(Worker worker, Index features)
    : worker_(worker),
      statistics_(worker.device, std::vector<FeatureStatistic>(kParts * features)) {}

void FeatureObserver::add(Operand own_features, int part) {
  worker_.device.launch(
      ObserveFeatures{own_features, statistics_.data() + part * own_features.rows});
}

std::vector<FeatureStatistic> FeatureObserver::finish() const {
  return worker_.cluster.concatenate(add_parts(
      worker_, statistics_.download(), [](FeatureStatistic& total, FeatureStatistic part) {
        total = {total.squares + part.squares, std::max(total.largest, part.largest)};
      }));
}

Cost FeatureObserver::cost(const Load& load, Index features) {
  constexpr double kObserving = 3;
  return Cost{.held = kParts * features * static_cast<Index>(sizeof(FeatureStatistic))}
      .add(Phase::kStatistics, Unit::kValues, kObserving * load.values(features))
      .add(Phase::kStatistics, Unit::kKernels, real(load.batch_count));
}

float largest_of(const std::vector<FeatureStatistic>& features) {
  return std::ranges::max(features, {}, &FeatureStatistic::largest).largest;
}

Buffer<float> allocate_square(Worker worker, Index features) {
  return allocate_for_hessian(worker, features,
                              [&] { return padded_buffer(worker.device, features, features); });
}

Strips::Strips(Index features, Index strip_rows, int ranks) : floats_(ranks) {
  for_each_piece({0, features}, strip_rows, [&](Range rows) { strips_.push_back({rows, 0, 0}); });
  // The longest goes to the least loaded rank.
  std::ranges::reverse(strips_);
  for (Strip& strip : strips_) {
    strip.owner = static_cast<int>(std::ranges::min_element(floats_) - floats_.begin());
    strip.offset = floats_[strip.owner];
    floats_[strip.owner] +=
        round_up(strip.rows.size(), kRowAlignment) * padded_stride(strip.rows.end);
  }
}

void StripShape::add_gemms(Operand all_features, Range strip, Matrix sums,
                           std::vector<Gemm>& gemms) const {
  const auto add = [&](Range own, Range columns) {
    gemms.push_back({.a = all_features.row_range(own),
                     .b = all_features.row_range(columns),
                     .c = sums.row_range(own.shifted(-strip.begin)).column_range(columns),
                     .transpose_b = true,
                     .beta = 1});
  };
  const Range last{strip.end - corner(strip.size()), strip.end};
  add(strip, {0, last.begin});
  if (!last.empty()) add(last, last);
}

HessianObserver::HessianObserver(Worker worker, Index features, StripShape shape, Batches batches)
    : worker_(worker),
      features_(features),
      shape_(shape),
      strips_(features, shape.rows, worker.cluster.size()),
      sums_(allocate_for_hessian(worker, features, [&] {
        return PartSum(worker, strips_.floats_of(worker.cluster.rank()), batches);
      })) {}

void HessianObserver::add(Operand all_features, int part) {
  const Buffer<float>& sums = sums_.of(part);
  std::vector<Gemm> gemms;
  for (const Strips::Strip& strip : strips_.all()) {
    if (strip.owner == worker_.cluster.rank())
      shape_.add_gemms(all_features, strip.rows, view_of(strip, sums), gemms);
  }
  worker_.device.gemm(gemms);
}

Buffer<float> HessianObserver::finish() && {
  const int rank = worker_.cluster.rank();
  const Buffer<float> own = std::move(sums_).finish();
  Buffer<float> values = allocate_square(worker_, features_);
  const Matrix whole = padded_view(values, features_, features_);
  std::vector<Kernel> copies;
  std::vector<Broadcast> shares;
  for (const Strips::Strip& strip : strips_.all()) {
    const Matrix rows = whole.row_range(strip.rows);
    if (strip.owner == rank) copies.emplace_back(Convert{view_of(strip, own), rows});
    shares.push_back({strip.owner, rows.bytes()});
  }
  worker_.device.launch_all(copies);
  worker_.broadcast(std::move(shares))();
  worker_.device.launch(Symmetrize{whole});
  return values;
}

Cost HessianObserver::cost(const Load& load, Index features, const BlockSpec& block,
                           const Cost& reading) {
  // Copying the strips, and mirroring the triangle across its diagonal.
  constexpr double kAssembling = 12;
  const RankPosition& position = load.position;
  const StripShape shape(load.sharding.tile_sizes(), block.is_expert);
  const Strips all(features, shape.rows, position.ranks);
  const Index strips = all.floats_of(position.rank);
  Index count = 0;
  Index sums = 0;
  for (const auto& [rows, owner, offset] : all.all()) {
    if (owner != position.rank) continue;
    const Index corner = shape.corner(rows.size());
    sums += rows.size() * (rows.end - corner) + corner * corner;
    ++count;
  }
  const Index square = padded_bytes(features, features);
  return PartSum::cost(load, strips, block.is_expert, reading)
      .then({.held = square})
      .keeping(square)
      .add(Phase::kStatistics, Unit::kGemmFlops,
           2 * real(sums) * real(load.tokens - load.held_out_tokens))
      .add(Phase::kStatistics, Unit::kLibraryCalls,
           real(count * load.gemm_calls) * (1 - load.held_out_share()))
      .add(Phase::kStatistics, Unit::kValues, kAssembling * real(features * features))
      .add(Phase::kStatistics, Unit::kAwaitedBytes, load.gathered(real(square)));
}

}  // namespace shardpress
