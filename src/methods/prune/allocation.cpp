#include "methods/prune/allocation.h"

#include <fmt/format.h>

#include <bit>
#include <numeric>

#include "base/strings.h"
#include "methods/prune/pruning.h"
#include "runtime/block.h"

namespace shardpress {
namespace {

using Layers = std::vector<const LinearSpec*>;

// The scores of some layers, in pieces that depend on their shapes alone and are dealt to the
// ranks.
class Scores {
 public:
  struct Piece {
    Index number;
    /// Its place among the layers.
    Index layer;
    Range rows;
  };

  /// Magnitudes, if `survey` is null.
  Scores(const Cluster& cluster, const StoredModel& model, const Layers& layers,
         const Survey* survey, bool squared)
      : cluster_(cluster), model_(model), layers_(layers), survey_(survey), squared_(squared) {
    for (Index layer = 0; layer < std::ssize(layers); ++layer) {
      const LinearSpec& spec = *layers[layer];
      for_each_piece({0, spec.rows}, rows_per_read(spec.columns),
                     [&](Range rows) { pieces_.push_back({std::ssize(pieces_), layer, rows}); });
    }
  }

  [[nodiscard]] const std::vector<Piece>& pieces() const { return pieces_; }

  /// Collective. The ranks' sum of `size` counters, after each has visited its pieces.
  template <class Count>
  [[nodiscard]] std::vector<Index> tally(Index size, const Count& count) const {
    std::vector<Index> counters(size);
    cluster_.together([&] {
      for (Index i = cluster_.rank(); i < std::ssize(pieces_); i += cluster_.size()) {
        count(pieces_[i], read(pieces_[i]), counters);
      }
    });
    return cluster_.sum(counters);
  }

 private:
  [[nodiscard]] std::vector<float> read(const Piece& piece) const {
    const LinearSpec& spec = *layers_[piece.layer];
    const std::vector<float> importance = survey_ != nullptr
                                              ? importance_of(*survey_->at(&spec), squared_)
                                              : std::vector<float>(spec.columns, 1);
    std::vector<float> scores = model_.read_weights(spec, piece.rows);
    for (auto row = scores.begin(); row != scores.end(); row += spec.columns) {
      for (Index i = 0; i < spec.columns; ++i) row[i] = magnitude(row[i]) * importance[i];
    }
    return scores;
  }

  const Cluster& cluster_;
  const StoredModel& model_;
  const Layers& layers_;
  const Survey* survey_;
  bool squared_;
  std::vector<Piece> pieces_;
};

Index size_of(const LinearSpec& linear) { return linear.rows * linear.columns; }

// A radix selection, 16 bits at a time. Ties are pruned from the first layer on.
std::vector<double> share_by_threshold(const Scores& scores, const Layers& layers,
                                       double sparsity) {
  constexpr Index kBins = Index{1} << 16;
  Index size = 0;
  for (const LinearSpec* linear : layers) size += size_of(*linear);
  Index left = share_of(size, sparsity);
  std::uint32_t threshold = 0;
  for (const int shift : {16, 0}) {
    const std::vector<Index> bins =
        scores.tally(kBins, [&](const auto& /*piece*/, const auto& values, auto& counters) {
          for (const float value : values) {
            const Index bin = (bits_of(value) ^ threshold) >> shift;
            if (bin < kBins) ++counters[bin];
          }
        });
    std::uint32_t bin = 0;
    for (; bin + 1 < kBins && bins[bin] <= left; ++bin) left -= bins[bin];
    threshold |= bin << shift;
  }
  const std::vector<Index> counts = scores.tally(
      2 * std::ssize(layers), [&](const auto& piece, const auto& values, auto& counters) {
        for (const float value : values) {
          counters[2 * piece.layer] += bits_of(value) < threshold ? 1 : 0;
          counters[2 * piece.layer + 1] += bits_of(value) == threshold ? 1 : 0;
        }
      });
  std::vector<double> shares;
  for (std::size_t i = 0; i < layers.size(); ++i) {
    const Index ties = std::min(left, counts[2 * i + 1]);
    left -= ties;
    // The half makes `share_of` give exactly this count.
    shares.push_back((static_cast<double>(counts[2 * i] + ties) + 0.5) /
                     static_cast<double>(size_of(*layers[i])));
  }
  return shares;
}

// For each layer, its block's place among the blocks that have any of the layers.
std::vector<Index> number_blocks(const Architecture& model, const Layers& layers) {
  std::vector<Index> numbers;
  Index number = 0;
  for (const BlockSpec& block : model.blocks) {
    const std::size_t before = numbers.size();
    while (numbers.size() < layers.size() &&
           layers[numbers.size()]->module.starts_with(block.prefix)) {
      numbers.push_back(number);
    }
    if (numbers.size() > before) ++number;
  }
  return numbers;
}

std::vector<double> share_by_outliers(const Scores& scores, const Layers& layers,
                                      const std::vector<Index>& blocks, double sparsity,
                                      const OutlierAllocation& settings) {
  // Only one rank has a piece's sum, so the integer sum of its bits is exact.
  const std::vector<Index> piece_sums = scores.tally(
      std::ssize(scores.pieces()), [&](const auto& piece, const auto& values, auto& counters) {
        counters[piece.number] =
            std::bit_cast<Index>(std::accumulate(values.begin(), values.end(), 0.0));
      });
  std::vector<double> sums(blocks.back() + 1);
  std::vector<double> sizes(sums.size());
  for (const Scores::Piece& piece : scores.pieces()) {
    sums[blocks[piece.layer]] += std::bit_cast<double>(piece_sums[piece.number]);
    sizes[blocks[piece.layer]] +=
        static_cast<double>(piece.rows.size() * layers[piece.layer]->columns);
  }
  const std::vector<Index> outliers =
      scores.tally(std::ssize(sums), [&](const auto& piece, const auto& values, auto& counters) {
        const Index block = blocks[piece.layer];
        const double limit = settings.multiple * sums[block] / sizes[block];
        counters[block] += std::ranges::count_if(values, [&](float each) { return each > limit; });
      });

  std::vector<double> ratios(sums.size());
  for (std::size_t i = 0; i < ratios.size(); ++i)
    ratios[i] = static_cast<double>(outliers[i]) / sizes[i];
  const double mean = std::accumulate(outliers.begin(), outliers.end(), 0.0) /
                      std::accumulate(sizes.begin(), sizes.end(), 0.0);
  const double range = std::ranges::max(ratios) - std::ranges::min(ratios);
  std::vector<double> shares;
  for (const Index block : blocks) {
    const double relief = range > 0 ? 2 * settings.spread * (ratios[block] - mean) / range : 0;
    shares.push_back(std::clamp(sparsity - relief, 0.0, 1.0));
  }
  return shares;
}

void check_none_erased(const Cluster& cluster, const StoredModel& model, const Layers& layers,
                       const std::vector<double>& shares, const Method& method, Log& log) {
  constexpr double kErased = 0.99;
  const auto worst = std::ranges::max_element(shares);
  if (*worst < kErased) return;
  const std::string problem = fmt::format(
      "sharing the sparsity out takes {:g}% or more of the weights of {}, such as {}",
      100 * kErased,
      counted(std::ranges::count_if(shares, [](double each) { return each >= kErased; }), "layer"),
      layers[worst - shares.begin()]->module);
  const std::string remedy = "lower the sparsity or its spread, or give those layers an override";
  cluster.together([&] {
    if (method.strict)
      throw RunError(model.checkpoint().folder(), problem + ", and the job is strict", remedy);
  });
  log.warn(problem + "; " + remedy);
}

}  // namespace

void allocate_sparsity(const Cluster& cluster, const StoredModel& model, const Survey& survey,
                       Method& method, Log& log) {
  for (const Pruning* pruning : method.prunings()) {
    if (!pruning->outliers && pruning->scope != Pruning::Scope::kModel) continue;
    Layers layers =
        pruning->needs().survey ? model.architecture().linears() : model.inventory().linears();
    std::erase_if(
        layers, [&](const LinearSpec* each) { return method.pruning_of(each->module) != pruning; });
    log.info("reading all scores, to share the sparsity out among the layers");
    const Scores scores(cluster, model, layers, pruning->needs().survey ? &survey : nullptr,
                        pruning->squared_norms && !pruning->outliers);
    const std::vector<double> shares =
        pruning->outliers
            ? share_by_outliers(scores, layers, number_blocks(model.architecture(), layers),
                                pruning->sparsity, *pruning->outliers)
            : share_by_threshold(scores, layers, pruning->sparsity);
    for (std::size_t i = 0; i < layers.size(); ++i) method.allocated[layers[i]->module] = shares[i];
    check_none_erased(cluster, model, layers, shares, method, log);
  }
}

}  // namespace shardpress
