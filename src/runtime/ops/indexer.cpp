#include "runtime/ops/indexer.h"

#include "device/kernels/kernel.h"

namespace shardpress {
namespace {

constexpr Index kQueriesAtOnce = 256;
constexpr Index kHeadsAtOnce = 8;

/// The rows of products and of scores for the longest sample.
std::pair<Index, Index> selector_rows(const IndexerSpec& spec, Index longest) {
  const Index heads = spec.block > 0 ? 1 : std::min(kHeadsAtOnce, spec.heads);
  return {heads * (longest / spec.keys.rate), ceil_div(longest, spec.unit())};
}

/// Deals a batch's queries round the ranks.
void for_each_own_run(std::span<const Range> samples, int rank, int ranks,
                      const std::function<void(Range sample, Range queries)>& visit) {
  Index turn = 0;
  for (const Range sample : samples) {
    for_each_piece(sample, kQueriesAtOnce, [&](Range queries) {
      if (turn++ % ranks == rank) visit(sample, queries);
    });
  }
}

class Selector {
 public:
  Selector(Backend& device, const IndexerSpec& spec, const IndexerInputs& inputs, Matrix words)
      : device_(device), spec_(spec), inputs_(inputs), words_(words) {
    const Index longest = std::ranges::max(inputs.samples, {}, &Range::size).size();
    const auto [products, scores] = selector_rows(spec, longest);
    products_ = padded_buffer(device, products, kQueriesAtOnce);
    scores_ = padded_buffer(device, scores, kQueriesAtOnce);
  }

  /// `queries` are columns of the batch.
  void select(Range sample, Range queries) const {
    const Index first = queries.begin - sample.begin;
    const Index seen = queries.end - sample.begin;
    const Matrix keys =
        inputs_.keys.column_range(Range{0, seen / spec_.keys.rate}.shifted(sample.begin));
    const Index entries = spec_.block > 0 ? ceil_div(seen, spec_.block) : keys.columns;
    const Matrix scores = padded_view(scores_, entries, queries.size());
    const Index words = words_.rows / spec_.sets();
    for (Index set = 0; set < spec_.sets(); ++set) {
      if (spec_.block > 0) {
        device_.launch(ScoreKeyBlocks{multiply(keys, {set, set + 1}, queries), scores, spec_.block,
                                      spec_.local_blocks, first});
      } else if (entries > 0) {
        add_heads(keys, queries, scores);
      }
      device_.launch(SelectEntries{
          scores, words_.row_range(Range{set, set + 1}.scaled(words)).column_range(queries),
          spec_.kept, spec_.unit(), first, spec_.block > 0});
    }
  }

 private:
  /// [heads * keys, queries]
  [[nodiscard]] Matrix multiply(Matrix keys, Range heads, Range queries) const {
    const Matrix products = padded_view(products_, heads.size() * keys.columns, queries.size());
    std::vector<Gemm> gemms;
    for (Index head = heads.begin; head < heads.end; ++head) {
      const Range own{head, head + 1};
      gemms.push_back({.a = keys,
                       .b = inputs_.queries.row_range(own.scaled(keys.rows)).column_range(queries),
                       .c = products.row_range(own.shifted(-heads.begin).scaled(keys.columns)),
                       .transpose_a = true});
    }
    device_.gemm(gemms);
    return products;
  }

  void add_heads(Matrix keys, Range queries, Matrix scores) const {
    for_each_piece({0, spec_.heads}, kHeadsAtOnce, [&](Range heads) {
      const Matrix weights = inputs_.weights.data != nullptr
                                 ? inputs_.weights.row_range(heads).column_range(queries)
                                 : Matrix{};
      device_.launch(
          AddIndexScores{multiply(keys, heads, queries), weights, scores, heads.begin == 0});
    });
  }

  Backend& device_;
  const IndexerSpec& spec_;
  const IndexerInputs& inputs_;
  Matrix words_;
  Buffer<float> products_;
  Buffer<float> scores_;
};

}  // namespace

Matrix pool_keys(const OpPass& pass, const PooledKeys& spec, const Batch& batch, Matrix values,
                 Matrix gates, const Buffer<float>& spare) {
  Backend& device = pass.worker.device;
  if (spec.token_norm) pass.block.normalize(device, *spec.token_norm, values, values);
  const bool pools = spec.rate > 1 || spec.overlaps;
  const Matrix pooled = pools ? padded_view(spare, spec.size(), values.columns) : values;
  if (pools) device.launch(Fill{pooled, 0});
  for (const Range sample : batch.samples) {
    const Matrix entries =
        pooled.column_range(Range{0, sample.size() / spec.rate}.shifted(sample.begin));
    if (entries.columns == 0) continue;
    if (pools) {
      device.launch(PoolKeys{values.column_range(sample),
                             spec.gates.exists() ? gates.column_range(sample) : Matrix{},
                             pass.block.constant(spec.bias), entries, spec.rate});
    }
    if (spec.norm) pass.block.normalize(device, *spec.norm, entries, entries);
    if (spec.rope) pass.ropes.rotate(*spec.rope, entries, entries.rows, sample.size());
  }
  return pooled;
}

Index selection_rows(const IndexerSpec& spec, Index longest) {
  if (longest <= spec.kept * spec.unit()) return 0;
  return spec.sets() * ceil_div(ceil_div(longest, spec.unit()), KeySelection::kBitsPerWord);
}

void select_keys(Worker worker, const IndexerSpec& spec, const IndexerInputs& inputs,
                 Matrix words) {
  const std::span<std::byte> bytes = words.bytes();
  worker.device.launch(Fill{{words.data, words.rows, words.stride, words.stride}, 0});
  const Selector selector(worker.device, spec, inputs, words);
  for_each_own_run(inputs.samples, worker.cluster.rank(), worker.cluster.size(),
                   [&](Range sample, Range queries) { selector.select(sample, queries); });
  // Only one rank has set any bit of a word, so nothing carries.
  worker.all_reduce({reinterpret_cast<Index*>(bytes.data()), bytes.size() / sizeof(Index)},
                    Reduction::kSum);
}

Cost selection_cost(const Load& load, const IndexerSpec& spec) {
  // The search for each threshold reads the scores once for each bit.
  constexpr double kSelecting = 8;
  if (spec.sharing == Sharing::kTakes || selection_rows(spec, load.longest) == 0) return {};
  double pairs = 0;
  for (const Batch& batch : load.batches.all) {
    if (!load.is_own(batch) || selection_rows(spec, longest_sample({&batch, 1})) == 0) continue;
    for_each_own_run(
        batch.samples, load.position.rank, load.position.ranks, [&](Range sample, Range queries) {
          pairs += real(queries.size() * ((queries.end - sample.begin) / spec.keys.rate));
        });
  }
  const auto [products, scores] = selector_rows(spec, load.longest);
  return Cost{.scratch = padded_bytes(products + scores, kQueriesAtOnce)}
      .add(Phase::kForward, Unit::kSolverFlops, 2 * pairs * real(spec.queries.count))
      .add(Phase::kForward, Unit::kValues, pairs * (real(spec.heads) + kSelecting));
}

}  // namespace shardpress
