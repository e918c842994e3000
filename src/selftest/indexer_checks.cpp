// Checks of pooling keys and of choosing among them. Scores are small integers, so they are exact
// and often tie.

#include <fmt/format.h>

#include <bit>

#include "device/kernels/kernel.h"
#include "runtime/ops/indexer.h"
#include "selftest/checks.h"
#include "selftest/definitions.h"

namespace shardpress::selftest {
namespace {

void check_pooling(Trial& trial, Index rate, bool is_gated, bool overlaps) {
  constexpr Index kSize = 6;
  constexpr Index kWindows = 70;
  const Index rows = overlaps ? 2 * kSize : kSize;
  const DeviceTable values = trial.matrix(trial.random(rows, kWindows * rate + rate - 1));
  Table logits = trial.random(rows, values.columns, -4, 4);
  logits(0, 1) = 200;  // Beyond the range of exp in float32.
  const DeviceTable gates = trial.matrix(logits);
  const DeviceTable bias = trial.array(trial.random(rate, rows));
  const DeviceTable output = trial.matrix({kSize, kWindows, kUnwritten});
  trial.device.launch(PoolKeys{values.matrix(), is_gated ? gates.matrix() : Matrix{},
                               is_gated ? bias.as<float>() : nullptr, output.matrix(), rate});
  const Table expected(kSize, kWindows, [&](Index feature, Index window) {
    double mass = 0;
    double sum = 0;
    const auto add = [&](Index row, Index first) {
      for (Index place = 0; place < rate; ++place) {
        const double weight = is_gated ? std::exp(gates(row, first + place) + bias(place, row)) : 1;
        mass += weight;
        sum += weight * values(row, first + place);
      }
    };
    add(overlaps ? kSize + feature : feature, window * rate);
    if (overlaps && window > 0) add(feature, (window - 1) * rate);
    return sum / mass;
  });
  trial.compare(fmt::format("{}windows of {}", overlaps ? "overlapping " : "", rate), expected,
                output, {3e-6});
}

void check_pool_keys(Trial& trial) {
  check_pooling(trial, 3, false, false);
  check_pooling(trial, 4, true, true);
  check_pooling(trial, 9, true, false);
}

void check_add_index_scores(Trial& trial) {
  constexpr Index kHeads = 3;
  constexpr Index kEntries = 11;
  const DeviceTable products = trial.matrix(trial.integers(kHeads * kEntries, 75, -9, 9));
  const DeviceTable weights = trial.matrix(trial.integers(kHeads, 75, -3, 3));
  for (const bool is_first : {true, false}) {
    const DeviceTable scores = trial.matrix(trial.integers(kEntries, 75, -9, 9));
    trial.device.launch(AddIndexScores{products.matrix(), is_first ? weights.matrix() : Matrix{},
                                       scores.matrix(), is_first});
    const Table expected(kEntries, scores.columns, [&](Index entry, Index query) {
      double sum = is_first ? 0 : scores(entry, query);
      for (Index head = 0; head < kHeads; ++head) {
        sum += std::max(products(head * kEntries + entry, query), 0.0) *
               (is_first ? weights(head, query) : 1);
      }
      return sum;
    });
    trial.compare(is_first ? "weighted" : "added to earlier heads", expected, scores);
  }
}

double plain_block_score(Index block, Index size, Index local, Index position,
                         const std::function<double(Index)>& product) {
  if (block > position / size - local) return HUGE_VAL;
  double best = -HUGE_VAL;
  for (Index key = block * size; key < (block + 1) * size && key <= position; ++key)
    best = std::max(best, product(key));
  return best;
}

void check_score_key_blocks(Trial& trial) {
  constexpr Index kSize = 8;
  constexpr Index kFirst = 30;
  const DeviceTable products = trial.matrix(trial.random(kFirst + 75, 75));
  for (const Index local : {0, 2}) {
    const DeviceTable scores = trial.matrix({ceil_div(products.rows, kSize), 75, kUnwritten});
    trial.device.launch(ScoreKeyBlocks{products.matrix(), scores.matrix(), kSize, local, kFirst});
    const Table expected(scores.rows, scores.columns, [&](Index block, Index query) {
      return plain_block_score(block, kSize, local, kFirst + query,
                               [&](Index key) { return products(key, query); });
    });
    trial.compare(fmt::format("with {} local blocks", local), expected, scores);
  }
}

/// The words of one query's selection, up to that of its own entry.
std::vector<double> plain_selection_words(Index position, Index kept, Index unit, bool scores_tail,
                                          const std::function<double(Index)>& score) {
  const Index own = position / unit;
  const bool competes = scores_tail || (position + 1) % unit == 0;
  std::vector<double> scores(competes ? own + 1 : own);
  for (Index entry = 0; entry < std::ssize(scores); ++entry) scores[entry] = score(entry);
  std::vector<Index> chosen = top_k_of(scores, kept);
  if (!competes) chosen.push_back(own);
  std::vector<double> words(own / 32 + 1);
  for (const Index entry : chosen) words[entry / 32] += std::ldexp(1, static_cast<int>(entry % 32));
  return words;
}

void check_selection(Trial& trial, Index kept, Index unit, Index first, bool scores_tail) {
  constexpr Index kQueries = 45;
  const Index entries = scores_tail ? ceil_div(first + kQueries, unit) : (first + kQueries) / unit;
  Table x = trial.integers(entries, kQueries, -2, 2);
  for (Index query = 0; query < kQueries; ++query) {
    x(0, query) = -0.0;
    x(1 + query % 5, query) = query % 2 == 0 ? HUGE_VAL : -HUGE_VAL;
  }
  const DeviceTable scores = trial.matrix(x);
  Table expected(entries / 32 + 1, kQueries, kUnwritten);
  const DeviceTable words = trial.array(expected, Element::kUint32);
  trial.device.launch(
      SelectEntries{scores.matrix(), words.matrix(), kept, unit, first, scores_tail});
  for (Index query = 0; query < kQueries; ++query) {
    const std::vector<double> own = plain_selection_words(
        first + query, kept, unit, scores_tail, [&](Index entry) { return x(entry, query); });
    for (Index i = 0; i < std::ssize(own); ++i) expected(i, query) = own[i];
  }
  trial.compare(fmt::format("the best {} entries of {} keys", kept, unit), expected, words);
}

void check_select_entries(Trial& trial) {
  check_selection(trial, 7, 1, 0, false);
  check_selection(trial, 20, 4, 110, false);
  check_selection(trial, 3, 8, 250, true);
}

constexpr Index kIndexHead = 4;

double plain_index_score(const IndexerSpec& spec, const std::array<DeviceTable, 3>& inputs,
                         Index set, Range sample, Index query, Index entry) {
  const auto product = [&](Index head, Index key) {
    double sum = 0;
    for (Index i = 0; i < kIndexHead; ++i)
      sum += inputs[0](head * kIndexHead + i, query) * inputs[1](i, sample.begin + key);
    return sum;
  };
  if (spec.block > 0) {
    return plain_block_score(entry, spec.block, spec.local_blocks, query - sample.begin,
                             [&](Index key) { return product(set, key); });
  }
  double sum = 0;
  for (Index head = 0; head < spec.heads; ++head) {
    sum +=
        std::max(product(head, entry), 0.0) * (spec.weights.exists() ? inputs[2](head, query) : 1);
  }
  return sum;
}

// The long sample's queries go in two runs, and so to two ranks if there are two.
void check_indexer(Trial& trial, const IndexerSpec& spec) {
  const std::vector<Range> samples = samples_of({1, 275, 30});
  const Index tokens = samples.back().end;
  const std::array inputs{trial.matrix(trial.integers(spec.heads * kIndexHead, tokens, -2, 2)),
                          trial.matrix(trial.integers(kIndexHead, tokens, -2, 2)),
                          trial.matrix(trial.integers(spec.heads, tokens, -1, 2))};
  Table expected(selection_rows(spec, samples[1].size()), tokens);
  const Buffer<float> memory = padded_buffer(trial.device, expected.rows, tokens);
  const Matrix words = padded_view(memory, expected.rows, tokens);
  select_keys({trial.cluster, trial.device}, spec,
              {inputs[0].matrix(), inputs[1].matrix(),
               spec.weights.exists() ? inputs[2].matrix() : Matrix{}, samples},
              words);
  for (Index set = 0; set < spec.sets(); ++set) {
    for (const Range sample : samples) {
      for (Index query = sample.begin; query < sample.end; ++query) {
        const std::vector<double> own = plain_selection_words(
            query - sample.begin, spec.kept, spec.unit(), spec.block > 0, [&](Index entry) {
              return plain_index_score(spec, inputs, set, sample, query, entry);
            });
        for (Index i = 0; i < std::ssize(own); ++i)
          expected(set * expected.rows / spec.sets() + i, query) = own[i];
      }
    }
  }
  const std::vector<float> found = memory.download();
  trial.compare("words", expected, Table(expected.rows, tokens, [&](Index row, Index query) {
                  return std::bit_cast<std::uint32_t>(found[row * words.stride + query]);
                }));
}

Check indexer_check(const char* name, const IndexerSpec& spec) {
  return {name, [=](Trial& trial) { check_indexer(trial, spec); }, true};
}

}  // namespace

Checks indexer_kernel_checks() {
  return {{"kernel/PoolKeys", check_pool_keys},
          {"kernel/AddIndexScores", check_add_index_scores},
          {"kernel/ScoreKeyBlocks", check_score_key_blocks},
          {"kernel/SelectEntries", check_select_entries}};
}

Checks indexer_checks() {
  return {indexer_check("select/keys", {.heads = 9, .kept = 24, .weights = {9}}),
          indexer_check("select/pooled keys", {.heads = 2, .kept = 6, .keys = {.rate = 4}}),
          indexer_check("select/blocks", {.heads = 2, .kept = 4, .block = 8, .local_blocks = 2})};
}

}  // namespace shardpress::selftest
