// Checks of the pruning kernels. Thresholds and radix selections are tables of two columns.

#include <cmath>

#include "device/kernels/kernel.h"
#include "selftest/checks.h"

namespace shardpress::selftest {
namespace {

constexpr Index kPrunedRows = 19;
constexpr Index kPrunedColumns = 280;
constexpr Index kBins = RadixSelection::kBins;
constexpr int kRanks = 3;

// Even rows are full of ties, and the first is nothing else.
Table random_scores(Trial& trial) {
  const Table fine = trial.random(kPrunedRows, kPrunedColumns, 0, 4);
  return {kPrunedRows, kPrunedColumns, [&](Index row, Index column) {
            if (row == 0) return 1.5;
            return row % 2 == 0 ? std::floor(fine(row, column) * 2) / 2 : fine(row, column);
          }};
}

// The given columns of a row, in the order in which they are pruned.
std::vector<Index> pruning_order(const Table& scores, Index row, Range columns) {
  std::vector<Index> order;
  for (Index column = columns.begin; column < columns.end; ++column) order.push_back(column);
  std::ranges::stable_sort(order, {}, [&](Index column) { return scores(row, column); });
  return order;
}

Table plain_thresholds(const Table& scores, Index count) {
  Table thresholds(kPrunedRows, 2);
  for (Index row = 0; row < kPrunedRows; ++row) {
    const std::vector<Index> order = pruning_order(scores, row, {0, kPrunedColumns});
    const double first_kept = scores(row, order[count]);
    thresholds(row, 0) = kFloat32Format.bits(first_kept);
    for (Index i = 0; i < count; ++i) thresholds(row, 1) += scores(row, order[i]) == first_kept;
  }
  return thresholds;
}

Table plain_pruned(Table weights, const Table& scores, Index count, Index period) {
  for (Index row = 0; row < kPrunedRows; ++row) {
    for_each_piece({0, kPrunedColumns}, period, [&](Range columns) {
      const std::vector<Index> order = pruning_order(scores, row, columns);
      for (Index i = 0; i < count; ++i) weights(row, order[i]) = 0;
    });
  }
  return weights;
}

void check_score_weights(Trial& trial) {
  const DeviceTable w = trial.matrix(trial.random(kPrunedRows, kPrunedColumns));
  const DeviceTable norms = trial.array(trial.random(1, kPrunedColumns, 0, 9));
  const DeviceTable scores = trial.array({kPrunedRows, kPrunedColumns, kUnwritten});
  trial.device.launch(ScoreWeights{w.matrix(), norms.as<float>(), scores.matrix()});
  const auto score = [&](Index row, Index i) { return single(std::abs(w(row, i)) * norms(0, i)); };
  trial.compare("scores", {kPrunedRows, kPrunedColumns, score}, scores);
}

void check_find_row_thresholds(Trial& trial) {
  const DeviceTable x = trial.matrix(random_scores(trial));
  for (const std::int32_t count : {0, 141, 279}) {
    const DeviceTable thresholds = trial.array({kPrunedRows, 2, kUnwritten}, Element::kUint32);
    trial.device.launch(FindRowThresholds{x.matrix(), count, thresholds.as<Threshold>()});
    trial.compare("bits and ties to prune " + std::to_string(count), plain_thresholds(x, count),
                  thresholds);
  }
}

// Many threads add to one bin, so this also shows an addition that is not atomic.
void check_count_score_bytes(Trial& trial) {
  const DeviceTable x = trial.matrix(random_scores(trial));
  const Table bits = x.map([](double score) { return kFloat32Format.bits(score); });
  for (const int shift : {24, 16, 8, 0}) {
    const Index prefix = bits.index(0) >> (shift + 8);
    const DeviceTable selection =
        trial.array(row_of({std::ldexp(prefix, shift + 8), 5}), Element::kInt64);
    const DeviceTable counts = trial.array({kPrunedRows, kBins, kUnwritten}, Element::kUint32);
    trial.device.launch(CountScoreBytes{x.matrix(), selection.as<RadixSelection>(), shift,
                                        counts.as<std::int32_t>()});
    Table expected(kPrunedRows, kBins);
    for (Index i = 0; i < kPrunedRows * kPrunedColumns; ++i) {
      const Index leading = bits.index(i) >> shift;
      if (leading / kBins == prefix) ++expected(i / kPrunedColumns, leading % kBins);
    }
    trial.compare("counts at bit " + std::to_string(shift), expected, counts);
  }
}

void check_settle_byte(Trial& trial) {
  constexpr double kSettled = 0x3F000000;
  const DeviceTable counts =
      trial.array(trial.integers(kRanks, kBins, 1, Index{1} << 33), Element::kInt64);
  for (const auto& [bin, extra] : {std::pair{0, 2.0}, {130, 0.0}, {255, 1.0}}) {
    double left = extra;
    for (Index i = 0; i < kRanks * kBins; ++i) left += i % kBins < bin ? counts.values[i] : 0;
    const DeviceTable selection = trial.array(row_of({kSettled, left}), Element::kInt64);
    trial.device.launch(SettleByte{counts.as<Index>(), kRanks, 16, selection.as<RadixSelection>()});
    trial.compare("bits and rest for bin " + std::to_string(bin),
                  row_of({kSettled + std::ldexp(bin, 16), extra}), selection);
  }
}

void check_deal_ties(Trial& trial) {
  constexpr Index kBits = 0x3F8000A5;
  constexpr Index kBin = kBits % kBins;
  const DeviceTable all_counts =
      trial.array(trial.integers(kRanks * kPrunedRows, kBins, 0, 9), Element::kUint32);
  Table totals(kRanks, kBins);
  for (Index i = 0; i < std::ssize(all_counts.values); ++i) {
    totals(i / kBins / kPrunedRows, i % kBins) += all_counts.values[i];
  }
  // The ties to be pruned run out in the middle rank.
  double left = totals(0, kBin) + std::floor(totals(1, kBin) / 2);
  const DeviceTable selection = trial.array(row_of({kBits, left}), Element::kInt64);
  const DeviceTable histograms = trial.array(totals, Element::kInt64);
  for (int rank = 0; rank < kRanks; ++rank) {
    const DeviceTable thresholds = trial.array({kPrunedRows, 2, kUnwritten}, Element::kUint32);
    trial.device.launch(DealTies{selection.as<RadixSelection>(), histograms.as<Index>(), rank,
                                 all_counts.as<std::int32_t>() + rank * kPrunedRows * kBins,
                                 kPrunedRows, thresholds.as<Threshold>()});
    Table expected(kPrunedRows, 2, kBits);
    for (Index row = 0; row < kPrunedRows; ++row) {
      expected(row, 1) = std::min(left, all_counts(rank * kPrunedRows + row, kBin));
      left -= expected(row, 1);
    }
    trial.compare("bits and ties of share " + std::to_string(rank), expected, thresholds);
  }
}

void check_apply_thresholds(Trial& trial) {
  const DeviceTable x = trial.array(random_scores(trial));
  const Table w = trial.random(kPrunedRows, kPrunedColumns);
  for (const Index count : {0, 141, 279}) {
    const DeviceTable weights = trial.matrix(w);
    const DeviceTable thresholds = trial.array(plain_thresholds(x, count), Element::kUint32);
    trial.device.launch(ApplyThresholds{weights.matrix(), x.matrix(), thresholds.as<Threshold>()});
    trial.compare("pruning " + std::to_string(count), plain_pruned(w, x, count, kPrunedColumns),
                  weights);
  }
}

void check_apply_pattern(Trial& trial) {
  const DeviceTable x = trial.array(random_scores(trial));
  const Table w = trial.random(kPrunedRows, kPrunedColumns);
  for (const auto& [kept, period] : {std::pair{2, 4}, {4, 8}, {3, 7}}) {
    const DeviceTable weights = trial.matrix(w);
    trial.device.launch(ApplyPattern{weights.matrix(), x.matrix(), kept, period});
    trial.compare(std::to_string(kept) + ":" + std::to_string(period),
                  plain_pruned(w, x, period - kept, period), weights);
  }
}

}  // namespace

Checks pruning_checks() {
  return {{"kernel/ScoreWeights", check_score_weights},
          {"kernel/FindRowThresholds", check_find_row_thresholds},
          {"kernel/CountScoreBytes", check_count_score_bytes},
          {"kernel/SettleByte", check_settle_byte},
          {"kernel/DealTies", check_deal_ties},
          {"kernel/ApplyThresholds", check_apply_thresholds},
          {"kernel/ApplyPattern", check_apply_pattern}};
}

}  // namespace shardpress::selftest
