// Checks of attention in all its forms.

#include <fmt/format.h>

#include "selftest/checks.h"
#include "selftest/definitions.h"

namespace shardpress::selftest {
namespace {

/// GQA groups have three heads, and the first head is the last of its group. Pairs of heads share a
/// selection, and the first head is the last of its pair.
struct AttentionCase {
  Index heads;
  Index head_size;
  std::vector<Index> lengths;
  Index window = 0;
  Index value_size = head_size;
  bool has_sinks = false;
  float soft_cap = 0;
  Index pool_rate = 0;
  /// The keys in an entry of the selection; 0 for no selection.
  Index unit = 0;
  /// A GPU takes up to four heads at once if the model has many, and fills up the last four.
  Index all_heads = 32;

  [[nodiscard]] Index words_per_set() const {
    return unit == 0 ? 0 : std::ranges::max(lengths) / unit / 32 + 1;
  }
};

// A query always has its own entry. Every third has no other, and so skips whole blocks of keys.
Table random_selection(Trial& trial, const AttentionCase& shape, std::span<const Range> samples) {
  const Index words = shape.words_per_set();
  const Table bits =
      trial.integers((shape.heads / 2 + 1) * words, samples.back().end, 0, 0xFFFFFFFF);
  return {bits.rows, bits.columns, [&](Index row, Index token) {
            const Range sample = *std::ranges::upper_bound(samples, token, {}, &Range::end);
            const Index own = (token - sample.begin) / shape.unit;
            return (token % 3 == 0 ? 0 : static_cast<Index>(bits(row, token))) |
                   (own / 32 == row % words ? Index{1} << own % 32 : 0);
          }};
}

/// The tables of queries, keys and values are [tokens, heads * size].
struct PlainAttention {
  PlainAttention(Trial& trial, const AttentionCase& chosen, Precision precision)
      : shape(chosen),
        samples(samples_of(shape.lengths)),
        tokens(samples.back().end),
        scale(static_cast<float>(6 / std::sqrt(shape.head_size))),
        queries(trial.random(tokens, shape.heads * shape.head_size).rounded(precision)),
        keys(trial.random(tokens, kv_heads() * shape.head_size).rounded(precision)),
        values(trial.random(tokens, kv_heads() * shape.value_size).rounded(precision)),
        pooled(trial.random(tokens, shape.pool_rate > 0 ? shape.head_size : 0).rounded(precision)),
        sinks(trial.random(1, shape.has_sinks ? shape.heads : 0, -2, 5)),
        words(random_selection(trial, shape, samples)) {
    // Beyond the range of exp in float32.
    if (shape.has_sinks) sinks(0, 0) = 200;
    if (shape.has_sinks) sinks(0, 1) = -200;
  }

  [[nodiscard]] Index kv_heads() const { return ceil_div(shape.heads + 2, 3); }

  [[nodiscard]] bool is_selected(Index head, Index query, Index entry) const {
    const Index row = (head + 1) / 2 * shape.words_per_set() + entry / 32;
    return (static_cast<Index>(words(row, query)) >> entry % 32) % 2 == 1;
  }

  void attend(Index head, Range sample, Index query, Table& output) const {
    const Index size = shape.head_size;
    const Index outputs = shape.value_size;
    double mass = shape.has_sinks ? std::exp(sinks(0, head)) : 0;
    const auto add = [&](const Table& k, const Table& v, Index token, Index shared) {
      double score = 0;
      for (Index i = 0; i < size; ++i)
        score += scale * queries(query, head * size + i) * k(token, shared * size + i);
      const double cap = shape.soft_cap;
      const double weight = std::exp(cap > 0 ? cap * std::tanh(score / cap) : score);
      mass += weight;
      for (Index i = 0; i < outputs; ++i)
        output(query, head * outputs + i) += weight * v(token, shared * outputs + i);
    };
    const Range seen = sample.overlap({shape.window > 0 ? query + 1 - shape.window : 0, query + 1});
    for (Index key = seen.begin; key < seen.end; ++key) {
      if (shape.unit == 0 || shape.pool_rate > 0 ||
          is_selected(head, query, (key - sample.begin) / shape.unit))
        add(keys, values, key, (head + 2) / 3);
    }
    const Index entries = shape.pool_rate > 0 ? (query + 1 - sample.begin) / shape.pool_rate : 0;
    for (Index entry = 0; entry < entries; ++entry) {
      if (shape.unit == 0 || is_selected(head, query, entry))
        add(pooled, pooled, sample.begin + entry, 0);
    }
    for (Index i = 0; i < outputs; ++i) output(query, head * outputs + i) /= mass;
  }

  [[nodiscard]] Table outputs() const {
    Table output(tokens, shape.heads * shape.value_size);
    for (const Range sample : samples) {
      for (Index query = sample.begin; query < sample.end; ++query) {
        for (Index head = 0; head < shape.heads; ++head) attend(head, sample, query, output);
      }
    }
    return output.transposed();
  }

  const AttentionCase& shape;
  std::vector<Range> samples;
  Index tokens;
  float scale;
  Table queries;
  Table keys;
  Table values;
  Table pooled;
  Table sinks;
  Table words;
};

void check_attention(Trial& trial, const AttentionCase& shape) {
  for (const Precision precision : trial.product_precisions()) {
    const PlainAttention plain(trial, shape, precision);
    const DeviceTable queries = trial.matrix(plain.queries.transposed());
    const DeviceTable keys = trial.matrix(plain.keys.transposed());
    const DeviceTable values = trial.matrix(plain.values.transposed());
    const DeviceTable pooled = trial.matrix(plain.pooled.transposed());
    const DeviceTable sinks = trial.array(plain.sinks);
    const DeviceTable words = trial.array(plain.words, Element::kUint32);
    const DeviceTable output =
        trial.matrix({shape.heads * shape.value_size, plain.tokens, kUnwritten}, precision);
    trial.device.attend({.queries = queries.matrix(),
                         .keys = keys.matrix(),
                         .values = values.matrix(),
                         .output = output.operand(),
                         .samples = plain.samples,
                         .head_size = shape.head_size,
                         .group_size = 3,
                         .first_in_group = 2,
                         .window = shape.window,
                         .score_scale = plain.scale,
                         .value_size = shape.value_size,
                         .sinks = shape.has_sinks ? sinks.as<float>() : nullptr,
                         .soft_cap = shape.soft_cap,
                         .pooled = pooled.matrix(),
                         .pool_rate = shape.pool_rate,
                         .selection = {words.matrix(), shape.words_per_set(), shape.unit, 2, 1},
                         .all_heads = shape.all_heads});
    // The softmax's weights are rounded to the precision too, and the values are at most 1.
    const Tolerance tolerance{precision == Precision::kFloat32 ? 2e-5 : 0x1p-8};
    trial.compare(fmt::format("heads of {} in {}, window {}", shape.head_size, name_of(precision),
                              shape.window),
                  plain.outputs(), output, tolerance.stored_in(precision));
  }
}

Check attention_check(const char* name, const std::vector<AttentionCase>& cases) {
  return {name, [=](Trial& trial) {
            for (const AttentionCase& shape : cases) check_attention(trial, shape);
          }};
}

void check_long_samples(Trial& trial) {
  check_attention(trial, {.heads = 1, .head_size = 8, .lengths = {531}, .all_heads = 1});
  if (!trial.quick) check_attention(trial, {2, 128, {1100, 600}});
}

}  // namespace

Checks attention_checks() {
  return {
      attention_check("attend/groups and ragged samples", {{5, 20, {33, 1, 70, 17}}}),
      attention_check(
          "attend/window",
          {{.heads = 1, .head_size = 12, .lengths = {20, 557}, .window = 37, .all_heads = 1}}),
      attention_check("attend/smaller values", {{4, 24, {33, 40}, 0, 13}}),
      // The fused kernel has a shape for each but the last.
      attention_check("attend/head sizes", {{1, 64, {70}},
                                            {1, 80, {67, 35}},
                                            {1, 192, {70}, 0, 128},
                                            {1, 256, {135}, 40},
                                            {1, 264, {20}}}),
      attention_check("attend/many samples", {{2, 16, many_lengths()}}),
      {"attend/long samples", check_long_samples},
      attention_check("attend/sinks",
                      {{.heads = 4, .head_size = 8, .lengths = {1, 70, 40}, .has_sinks = true}}),
      attention_check("attend/soft cap",
                      {{.heads = 2, .head_size = 8, .lengths = {70, 1}, .soft_cap = 1.5F},
                       {.heads = 1, .head_size = 12, .lengths = {40}, .soft_cap = 50}}),
      attention_check("attend/selected keys",
                      {{.heads = 3, .head_size = 8, .lengths = {1, 70, 50}, .unit = 1},
                       {.heads = 1, .head_size = 12, .lengths = {531}, .unit = 8, .all_heads = 1}}),
      attention_check(
          "attend/pooled keys",
          {{.heads = 3, .head_size = 8, .lengths = {1, 70, 45}, .has_sinks = true, .pool_rate = 32},
           {.heads = 2, .head_size = 10, .lengths = many_lengths(), .pool_rate = 4, .unit = 4},
           {.heads = 1,
            .head_size = 12,
            .lengths = {531},
            .window = 9,
            .pool_rate = 2,
            .unit = 2,
            .all_heads = 16}})};
}

}  // namespace shardpress::selftest
