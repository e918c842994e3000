// Attention as two batched GEMMs and a softmax, for a head and a block of queries at a time. A GEMM
// is batched over samples, never over heads, whose number depends on the rank count.

#include "device/cuda/attention.h"
#include "device/cuda/attention_kernels.h"
#include "device/cuda/launch.cuh"

namespace shardpress::cuda {
namespace {

constexpr Index kQueries = SampleGroup::kQueries;
constexpr Index kLengthStep = SampleGroup::kLengthStep;

class GroupAttention {
 public:
  GroupAttention(const Attention& attention, const SampleGroup& group, Backend& device,
                 const GemmQueue& gemm_queue)
      : attention_(attention),
        group_(group),
        device_(device),
        gemm_queue_(gemm_queue),
        precision_(attention.output.precision),
        key_layout_(layout_for(attention.head_size)),
        value_layout_(layout_for(attention.value_size)),
        heads_(attention.queries.rows / attention.head_size),
        queries_(stage(attention.queries, key_layout_)),
        keys_(stage(attention.keys, key_layout_)),
        values_(stage(attention.values, value_layout_)),
        pooled_(attention.pool_rate > 0 ? stage(attention.pooled, key_layout_) : Operand()),
        output_(allocate(heads_ * value_layout_.pitch, group.columns(), Precision::kFloat32)),
        masses_(allocate(heads_, group.columns(), Precision::kFloat32).floats()) {
    const Index rows = group.count * std::min<Index>(kQueries, group.length);
    const Index columns = group.length + pooled_columns(group.length, attention.pool_rate);
    for (Index queue = 0; queue < std::min(GemmQueue::kQueues, masses_.rows); ++queue) {
      scratch_.push_back({allocate(rows, columns, Precision::kFloat32).data,
                          allocate(rows, columns, precision_).data});
    }
  }

  void run_all() const {
    gemm_queue_.spread(masses_.rows, [&](Index head, const Blas& blas) {
      for_each_piece({0, group_.length}, kQueries,
                     [&](Range queries) { run_block(head, queries, blas); });
    });
    run(UnstageHeads{output_.floats(), masses_, attention_.output, value_layout_},
        gemm_queue_.main().get());
  }

 private:
  struct Scratch {
    std::byte* scores;
    std::byte* weights;
  };

  [[nodiscard]] GroupLayout layout_for(Index head_size) const {
    return {group_, static_cast<int>(head_size),
            static_cast<int>(round_up(head_size, SampleGroup::kPitchStep))};
  }

  Operand allocate(Index rows, Index columns, Precision precision) {
    memory_.emplace_back(device_, rows * columns * bytes_per_value(precision));
    return {memory_.back().data(), rows, columns, columns, precision};
  }

  Operand stage(Matrix heads, const GroupLayout& layout) {
    const Operand staged =
        allocate(heads.rows / layout.head_size * layout.pitch, group_.columns(), precision_);
    run(StageHeads{heads, staged, layout}, gemm_queue_.main().get());
    return staged;
  }

  // A view of one head of the group's first sample, at the given positions.
  [[nodiscard]] static Operand part(Operand staged, const GroupLayout& layout, Index head,
                                    Range positions) {
    return staged.row_range(Range{0, layout.head_size}.shifted(head * layout.pitch))
        .column_range(positions);
  }

  void run_block(Index head, Range queries, const Blas& blas) const {
    const Scratch scratch = scratch_[head % GemmQueue::kQueues];
    const Index kv_head = (head + attention_.first_in_group) / attention_.group_size;
    const Index length = group_.length;
    const Index window = attention_.window > 0 ? attention_.window : length;
    const Index first_seen = std::max<Index>(0, queries.begin - window + 1);
    const Range keys{first_seen / kLengthStep * kLengthStep, queries.end};
    const Index rows = group_.count * queries.size();
    const Range entries{0, pooled_columns(queries.end, attention_.pool_rate)};
    const Index columns = keys.size() + entries.size();
    const Operand scores{scratch.scores, rows, columns, columns, Precision::kFloat32};
    const Operand weights{scratch.weights, rows, columns, columns, precision_};
    const Range one_sample{0, queries.size()};
    const Index sample_scores = queries.size() * columns;
    const auto score = [&](Operand seen, Index first) {
      blas.gemm(
          {.a = part(queries_, key_layout_, head, queries),
           .b = seen,
           .c = scores.row_range(one_sample).column_range({first, first + seen.columns}).floats(),
           .transpose_a = true,
           .alpha = attention_.score_scale},
          {group_.count, length, length, sample_scores});
    };
    const auto add_up = [&](Operand seen, Index first) {
      blas.gemm({.a = seen,
                 .b = weights.row_range(one_sample).column_range({first, first + seen.columns}),
                 .c = part(output_, value_layout_, head, queries).floats(),
                 .transpose_b = true,
                 .beta = first > 0 ? 1.0F : 0.0F},
                {group_.count, length, sample_scores, length});
    };

    score(part(keys_, key_layout_, kv_head, keys), 0);
    if (!entries.empty()) score(part(pooled_, key_layout_, 0, entries), keys.size());
    run(WeighKeys{scores.floats(), weights, Matrix{masses_.at(head), group_.count, length, length},
                  queries, keys, window, group_, head, attention_.sinks, attention_.soft_cap,
                  attention_.pool_rate, attention_.selection},
        blas.stream());
    add_up(part(values_, value_layout_, kv_head, keys), 0);
    if (!entries.empty()) add_up(part(pooled_, key_layout_, 0, entries), keys.size());
  }

  const Attention& attention_;
  const SampleGroup& group_;
  Backend& device_;
  const GemmQueue& gemm_queue_;
  Precision precision_;
  GroupLayout key_layout_;
  GroupLayout value_layout_;
  Index heads_;
  std::vector<Buffer<std::byte>> memory_;
  Operand queries_;
  Operand keys_;
  Operand values_;
  Operand pooled_;
  Operand output_;
  /// The softmax denominators, [heads, columns].
  Matrix masses_;
  /// Score and weight buffers, one pair for each CUDA stream.
  std::vector<Scratch> scratch_;
};

}  // namespace

void attend(const Attention& attention, Backend& device, const GemmQueue& gemm_queue) {
  if (attention.queries.rows == 0) return;
  for (const SampleGroup& group : group_samples(attention.samples)) {
    GroupAttention(attention, group, device, gemm_queue).run_all();
  }
}

}  // namespace shardpress::cuda
