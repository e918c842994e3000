#include "transform/rotation.h"

#include <algorithm>
#include <cmath>
#include <cstring>
#include <future>
#include <list>
#include <mutex>
#include <nlohmann/json.hpp>
#include <numeric>

#include "base/split_mix.h"
#include "transform/model_views.h"
#include "transform/orthogonal.h"
#include "transform/turns.h"

namespace shardpress {
namespace {

// The rows or columns that are rotated side by side, and so stay in the cache.
constexpr Index kRotatedAtOnce = 32;

using SharedOrthogonal = std::shared_ptr<const Orthogonal>;

std::vector<float> all_floats(const LazyTensor& tensor) {
  return tensor.float_rows({0, tensor.rows()});
}

/// Reads a product of gains when it is needed.
using GainReader = std::function<std::vector<float>()>;

GainReader gain_reader(const ModelTensors& model, const std::vector<Gain>& gains, Index size) {
  std::vector<std::pair<LazyTensor, Gain>> parts;
  parts.reserve(gains.size());
  for (const Gain& gain : gains) parts.emplace_back(model.tensors.at(gain.weight), gain);
  return [parts, size] {
    std::vector<float> product(size, 1);
    for (const auto& [weight, gain] : parts) {
      std::vector<float> own = all_floats(weight);
      for (float& value : own) value += gain.offset;
      const double squares = std::inner_product(own.begin(), own.end(), own.begin(), 0.0);
      const double overall =
          gain.is_relative && squares > 0 ? std::sqrt(squares / static_cast<double>(size)) : 1;
      for (Index i = 0; i < size; ++i) product[i] *= own[i] / static_cast<float>(overall);
    }
    return product;
  };
}

/// The blocks of rows that were last rotated. Each serves many reads, by several threads.
class BlockCache {
 public:
  using Block = std::shared_future<Bytes>;

  void allow(Index bytes) { capacity_ = bytes; }

  [[nodiscard]] Block find(const void* tensor, Index first, Index bytes,
                           std::function<Bytes()> make) {
    const std::scoped_lock lock(mutex_);
    const auto found = std::ranges::find_if(
        entries_, [&](const Entry& each) { return each.tensor == tensor && each.first == first; });
    if (found != entries_.end()) {
      entries_.splice(entries_.end(), entries_, found);
      return found->block;
    }
    for (held_ += bytes; held_ > capacity_ && !entries_.empty(); entries_.pop_front())
      held_ -= entries_.front().bytes;
    entries_.push_back({tensor, first, bytes, std::async(std::launch::deferred, std::move(make))});
    return entries_.back().block;
  }

 private:
  struct Entry {
    const void* tensor;
    Index first;
    Index bytes;
    Block block;
  };

  std::mutex mutex_;
  std::list<Entry> entries_;
  Index held_ = 0;
  Index capacity_ = 0;
};

/// Rows that are mixed with each other, by one block of a rotation.
struct MixedRows {
  Range rows;
  SharedOrthogonal rotation;
  std::size_t block;
};

/// One tensor on its way through the rotation.
struct TurnedTensor {
  std::string name;
  LazyTensor source;
  FloatType type;
  /// Rotates each run of columns; null if they stay.
  SharedOrthogonal of_columns;
  /// For each run, or empty.
  std::vector<GainReader> gains;
  std::vector<MixedRows> mixed;
  std::shared_ptr<BlockCache> cache;

  [[nodiscard]] Index columns() const { return source.row_size(); }
  [[nodiscard]] Index row_bytes() const { return columns() * dtype_of(type).bits / 8; }
  [[nodiscard]] Bytes stored(std::span<const float> values) const {
    return narrow_checked(values, type, source.file, name);
  }

  // A few rows at a time are turned on their side, so that the arithmetic runs across them.
  void turn_columns(std::span<float> values, const std::vector<float>& factors) const {
    const Index count = std::ssize(values) / columns();
    std::vector<float> tile(values.size());
    for (Index row = 0; row < count; ++row) {
      for (Index i = 0; i < columns(); ++i)
        tile[i * count + row] = values[row * columns() + i] * factors[i];
    }
    for_each_piece({0, columns()}, of_columns->size(), [&](Range run) {
      for (std::size_t block = 0; block < of_columns->blocks().size(); ++block) {
        const Range part = of_columns->blocks()[block].shifted(run.begin).scaled(count);
        of_columns->apply(block, std::span(tile).subspan(part.begin, part.size()));
      }
    });
    for (Index row = 0; row < count; ++row) {
      for (Index i = 0; i < columns(); ++i) values[row * columns() + i] = tile[i * count + row];
    }
  }

  /// Rows with their columns rotated, and not yet mixed.
  [[nodiscard]] Bytes read_unmixed(Range rows) const {
    std::vector<float> factors;
    for (const GainReader& run : gains) std::ranges::copy(run(), std::back_inserter(factors));
    factors.resize(columns(), 1);
    Bytes bytes;
    bytes.reserve(rows.size() * row_bytes());
    for_each_piece(rows, kRotatedAtOnce, [&](Range some) {
      std::vector<float> values = source.float_rows(some);
      if (of_columns) turn_columns(values, factors);
      const Bytes part = stored(values);
      bytes.insert(bytes.end(), part.begin(), part.end());
    });
    return bytes;
  }

  // In place and in the stored type, since a block of a wide matrix is large.
  [[nodiscard]] Bytes mix(const MixedRows& block) const {
    Bytes bytes = read_unmixed(block.rows);
    Bytes strip;
    for_each_piece({0, columns()}, kRotatedAtOnce, [&](Range some) {
      const Range span = some.scaled(dtype_of(type).bits / 8);
      strip.resize(block.rows.size() * span.size());
      for (Index row = 0; row < block.rows.size(); ++row)
        std::memcpy(&strip[row * span.size()], &bytes[row * row_bytes() + span.begin], span.size());
      std::vector<float> values = widen(strip, type);
      block.rotation->apply(block.block, values);
      strip = stored(values);
      for (Index row = 0; row < block.rows.size(); ++row)
        std::memcpy(&bytes[row * row_bytes() + span.begin], &strip[row * span.size()], span.size());
    });
    return bytes;
  }

  [[nodiscard]] Bytes read(Range rows) const {
    if (mixed.empty()) return read_unmixed(rows);
    Bytes bytes;
    bytes.reserve(rows.size() * row_bytes());
    const auto add_unmixed = [&](Index end) {
      const Range own{rows.begin + std::ssize(bytes) / row_bytes(), end};
      if (!own.empty()) std::ranges::copy(read_unmixed(own), std::back_inserter(bytes));
    };
    for (const MixedRows& each : mixed) {
      const Range wanted = rows.overlap(each.rows);
      if (wanted.empty()) continue;
      add_unmixed(wanted.begin);
      const BlockCache::Block block =
          cache->find(this, each.rows.begin, each.rows.size() * row_bytes(),
                      [this, &each] { return mix(each); });
      const Range part = wanted.shifted(-each.rows.begin).scaled(row_bytes());
      bytes.insert(bytes.end(), block.get().begin() + part.begin, block.get().begin() + part.end);
    }
    add_unmixed(rows.end);
    return bytes;
  }
};

class Rotator {
 public:
  Rotator(const StoredModel& model, std::uint64_t seed)
      : model_(model), seed_(seed), turns_(find_turns(model)), result_{decoded_view(model)} {}

  Transformed run() && {
    result_.notes.emplace_back(
        "the model is rotated, so adapters and draft models that were made for the source no "
        "longer fit");
    untie(model_, result_);
    for (const auto& [name, turn] : turns_.tensors) replace(name, turned(name, turn));
    if (turns_.before_shared_head) level(*turns_.before_shared_head);
    for (const auto& [name, offset] : turns_.folded) {
      const LazyTensor& weight = result_.model.tensors.at(name);
      replace(name, filled(float_type_of(weight.dtype).value(), weight.shape, 1 - offset));
    }
    if (model_.architecture().blocks.size() > model_.main_blocks().size()) {
      result_.notes.emplace_back(
          "a prediction layer in the output is rotated too, but it shares the final norm, so its "
          "drafts differ a little");
    }
    // The experts that are read at one time each have a block.
    constexpr Index kExpertBlocks = 16;
    const Index capacity = 2 * largest_block_ + kExpertBlocks * largest_of_expert_;
    cache_->allow(capacity);
    result_.held_bytes = capacity + largest_block_;
    result_.thread_bytes = largest_of_expert_ + 4 * kRotatedAtOnce * widest_ * Index{sizeof(float)};
    return std::move(result_);
  }

 private:
  void replace(const std::string& name, LazyTensor tensor) {
    LazyTensor& place = result_.model.tensors.at(name);
    tensor.file = place.file;
    place = std::move(tensor);
    result_.rewritten.insert(name);
  }

  [[nodiscard]] SharedOrthogonal rotation_of(Index size) {
    SharedOrthogonal& rotation = rotations_[size];
    if (!rotation) rotation = std::make_shared<const Orthogonal>(size, split_mix(seed_, size));
    return rotation;
  }

  void add_mixed(Range rows, TurnedTensor& tensor) {
    const SharedOrthogonal rotation = rotation_of(rows.size());
    for (std::size_t block = 0; block < rotation->blocks().size(); ++block) {
      const Range own = rotation->blocks()[block].shifted(rows.begin);
      tensor.mixed.push_back({own, rotation, block});
      Index& largest = experts_of(tensor.name).empty() ? largest_block_ : largest_of_expert_;
      largest = std::max(largest, own.size() * tensor.row_bytes());
    }
  }

  [[nodiscard]] LazyTensor turned(const std::string& name, const Turn& turn) {
    const Index hidden = model_.architecture().hidden;
    const LazyTensor& source = result_.model.tensors.at(name);
    const FloatType stored = float_type_of(source.dtype).value();
    const FloatType type = stored == FloatType::kF32 ? stored : model_.cast().value_or(stored);
    const auto tensor = std::make_shared<TurnedTensor>(TurnedTensor{name, source, type});
    tensor->cache = cache_;
    if (!turn.reads.empty()) tensor->of_columns = rotation_of(hidden);
    if (turn.reads_heads > 0) tensor->of_columns = rotation_of(turn.reads_heads);
    for (const std::vector<Gain>& run : turn.reads)
      tensor->gains.push_back(gain_reader(result_.model, run, hidden));
    if (turn.writes) add_mixed({0, hidden}, *tensor);
    for (const Range head : turn.heads) add_mixed(head, *tensor);
    widest_ = std::max(widest_, tensor->columns());
    return source.derived_by_rows(dtype_of(type), source.shape, 1,
                                  [tensor](Range rows) { return tensor->read(rows); });
  }

  // The head has taken the final norm's gains, so this norm can only scale them, as near as it
  // gets.
  void level(const Gain& norm) {
    const NormSpec& last = model_.architecture().final_norm;
    const LazyTensor& weight = result_.model.tensors.at(norm.weight);
    const auto read =
        [own = gain_reader(result_.model, {norm}, last.size),
         taken = gain_reader(result_.model, {{last.weight(), last.gain_offset}}, last.size),
         offset = norm.offset, type = float_type_of(weight.dtype).value()](Range range) {
          const std::vector<float> gains = taken();
          const std::vector<float> wanted = own();
          const double squares = std::inner_product(gains.begin(), gains.end(), gains.begin(), 0.0);
          const double along = std::inner_product(gains.begin(), gains.end(), wanted.begin(), 0.0);
          const auto gain = static_cast<float>(squares > 0 ? along / squares : 1);
          return narrow(std::vector(range.size(), gain - offset), type);
        };
    replace(norm.weight, weight.derived(weight.dtype, weight.shape, read));
  }

  const StoredModel& model_;
  std::uint64_t seed_;
  Turns turns_;
  Transformed result_;
  std::map<Index, SharedOrthogonal> rotations_;
  std::shared_ptr<BlockCache> cache_ = std::make_shared<BlockCache>();
  Index largest_block_ = 0;
  Index largest_of_expert_ = 0;
  Index widest_ = Orthogonal::kLargestBlock;
};

}  // namespace

Transformed rotate_model(const StoredModel& model, std::uint64_t seed) {
  return Rotator(model, seed).run();
}

}  // namespace shardpress
