// Blocked attention with an online softmax, as in FlashAttention. A task takes one block of one
// head's queries through the blocks of keys that it can see, with a query to each SIMD lane.

#include "device/cpu/operations.h"
#include "device/cpu/parallel.h"
#include "device/kernels/lanes.h"

namespace shardpress::cpu {
namespace {

constexpr int kQueries = 64;
constexpr Index kKeys = 256;

struct Task {
  Index head;
  Range sample;
  Range queries;
};

class OnlineSoftmax {
 public:
  OnlineSoftmax(const Attention& attention, const Task& task)
      : attention_(attention), task_(task), queries_(task.queries) {
    const bool has_sink = attention.sinks != nullptr;
    std::ranges::fill(largest_, has_sink ? attention.sinks[task.head] : -INFINITY);
    std::ranges::fill(mass_, has_sink ? 1 : 0);
  }

  /// Turns scores, [keys, queries], into softmax weights, and rescales `output` to match.
  void absorb(Matrix scores, Range keys, bool are_pooled, Matrix output, bool first) {
    const int lanes = static_cast<int>(queries_.size());
    float largest[kQueries];
    std::ranges::copy(largest_, largest);
    for (Index key = keys.begin; key < keys.end; ++key) {
      float* score = scores.at(key - keys.begin);
      if (const float cap = attention_.soft_cap; cap > 0) {
        SHARDPRESS_EACH_LANE(l, lanes) { score[l] = soft_capped(score[l], cap); }
      }
      apply_mask(score, key, are_pooled);
      SHARDPRESS_EACH_LANE(l, lanes) { largest[l] = larger(score[l], largest[l]); }
    }
    float shrink[kQueries];
    float mass[kQueries];
    SHARDPRESS_EACH_LANE(l, lanes) {
      // A query that has seen no key yet must not compute infinity minus infinity.
      const float origin = larger(largest[l], -3e38F);
      shrink[l] = exponential(largest_[l] - origin);
      mass[l] = mass_[l] * shrink[l];
      largest_[l] = largest[l] = origin;
    }
    for (Index row = 0; row < scores.rows; ++row) {
      float* score = scores.at(row);
      SHARDPRESS_EACH_LANE(l, lanes) {
        score[l] = exponential(score[l] - largest[l]);
        mass[l] += score[l];
      }
    }
    std::copy_n(mass, lanes, mass_);
    if (!first) scale_columns(output, shrink);
  }

  void finish(Matrix output) {
    for (Index l = 0; l < queries_.size(); ++l) mass_[l] = 1 / mass_[l];
    scale_columns(output, mass_);
  }

 private:
  void apply_mask(float* score, Index key, bool is_pooled) const {
    const Range sample = task_.sample;
    const Index position = key - sample.begin;
    Range seeing{key, attention_.window > 0 ? key + attention_.window : sample.end};
    if (is_pooled) seeing = {sample.begin + (position + 1) * attention_.pool_rate - 1, sample.end};
    seeing = seeing.overlap(queries_).shifted(-queries_.begin);
    std::fill(score, score + seeing.begin, -INFINITY);
    std::fill(score + seeing.end, score + queries_.size(), -INFINITY);

    const KeySelection& selection = attention_.selection;
    if (selection.is_empty() || is_pooled != (attention_.pool_rate > 0)) return;
    const Index entry = is_pooled ? position : position / selection.unit;
    const float* words = selection.row_of(task_.head, entry) + queries_.begin;
    const int lanes = static_cast<int>(queries_.size());
    SHARDPRESS_EACH_LANE(l, lanes) {
      score[l] = KeySelection::has(words[l], entry) ? score[l] : -INFINITY;
    }
  }

  static void scale_columns(Matrix matrix, const float* factors) {
    const int lanes = static_cast<int>(matrix.columns);
    for (Index row = 0; row < matrix.rows; ++row) {
      float* x = matrix.at(row);
      SHARDPRESS_EACH_LANE(l, lanes) { x[l] *= factors[l]; }
    }
  }

  const Attention& attention_;
  const Task& task_;
  Range queries_;
  float largest_[kQueries];
  float mass_[kQueries];
};

void run_task(const Attention& attention, const Task& task) {
  const auto head_of = [](Matrix matrix, Index head, Index size) {
    return matrix.row_range(Range{head, head + 1}.scaled(size));
  };
  const Index kv_head = (task.head + attention.first_in_group) / attention.group_size;
  const Matrix queries =
      head_of(attention.queries, task.head, attention.head_size).column_range(task.queries);
  const Matrix output = head_of(attention.output.floats(), task.head, attention.value_size)
                            .column_range(task.queries);
  const Index window = attention.window > 0 ? attention.window : task.sample.size();
  const Range visible{std::max(task.sample.begin, task.queries.begin - window + 1),
                      task.queries.end};

  alignas(64) float score_values[kKeys * kQueries];
  OnlineSoftmax softmax(attention, task);
  bool first = true;
  const auto absorb = [&](Matrix keys, Matrix values, Range columns, bool are_pooled) {
    for_each_piece(columns, kKeys, [&](Range piece) {
      const Matrix scores{score_values, piece.size(), task.queries.size(), kQueries};
      gemm({.a = keys.column_range(piece),
            .b = queries,
            .c = scores,
            .transpose_a = true,
            .alpha = attention.score_scale});
      run_vectorized([&] { softmax.absorb(scores, piece, are_pooled, output, first); });
      gemm(
          {.a = values.column_range(piece), .b = scores, .c = output, .beta = first ? 0.0F : 1.0F});
      first = false;
    });
  };
  absorb(head_of(attention.keys, kv_head, attention.head_size),
         head_of(attention.values, kv_head, attention.value_size), visible, false);
  if (attention.pool_rate > 0) {
    const Index entries = (task.queries.end - task.sample.begin) / attention.pool_rate;
    absorb(attention.pooled, attention.pooled, Range{0, entries}.shifted(task.sample.begin), true);
  }
  run_vectorized([&] { softmax.finish(output); });
}

}  // namespace

void attend(const Attention& attention, int threads) {
  std::vector<Task> tasks;
  for (const Range sample : attention.samples) {
    for (Index head = 0; head < attention.queries.rows / attention.head_size; ++head) {
      for_each_piece(sample, kQueries,
                     [&](Range queries) { tasks.push_back({head, sample, queries}); });
    }
  }
  parallel_for(std::ssize(tasks), threads, [&](Index i) { run_task(attention, tasks[i]); });
}

}  // namespace shardpress::cpu
