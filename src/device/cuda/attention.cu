// Attention as two batched GEMMs and a softmax, for a few heads of a group of samples and a block
// of queries at a time. It serves where the fused kernel does not.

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
        key_layout_(GroupLayout::of(group, attention.head_size)),
        value_layout_(GroupLayout::of(group, attention.value_size)),
        heads_(attention.queries.rows / attention.head_size),
        at_once_(heads_in_batch(attention)),
        staged_heads_(round_up(heads_, at_once_)),
        queries_(allocate_heads(staged_heads_, key_layout_, precision_)),
        keys_(allocate_heads(staged_heads_, key_layout_, precision_)),
        values_(allocate_heads(staged_heads_, value_layout_, precision_)),
        pooled_(allocate_heads(attention.pool_rate > 0 ? at_once_ : 0, key_layout_, precision_)),
        output_(allocate_heads(staged_heads_, value_layout_, Precision::kFloat32)),
        masses_(allocate(staged_heads_ * group.count, group.length, Precision::kFloat32).floats()) {
    const Index rows = at_once_ * group.count * std::min<Index>(kQueries, group.length);
    const Index columns = group.length + pooled_columns(group.length, attention.pool_rate);
    for (Index queue = 0; queue < std::min(gemm_queue.size(), staged_heads_ / at_once_); ++queue) {
      scratch_.push_back({allocate(rows, columns, Precision::kFloat32).data,
                          allocate(rows, columns, precision_).data});
    }
  }

  void run_all() const {
    stage();
    gemm_queue_.spread(staged_heads_ / at_once_, [&](Index turn, const Blas& blas) {
      for_each_piece({0, group_.length}, kQueries,
                     [&](Range queries) { run_block(turn, queries, blas); });
    });
    run(UnstageHeads{output_.floats(), masses_, attention_.output, value_layout_},
        gemm_queue_.main().get());
  }

 private:
  struct Scratch {
    std::byte* scores;
    std::byte* weights;
  };

  Operand allocate(Index rows, Index columns, Precision precision) {
    memory_.emplace_back(device_, rows * columns * bytes_per_value(precision));
    return {memory_.back().data(), rows, columns, columns, precision};
  }

  Operand allocate_heads(Index heads, const GroupLayout& layout, Precision precision) {
    return allocate(heads * group_.count * layout.pitch, group_.length, precision);
  }

  void stage() const {
    const auto group_size = static_cast<int>(attention_.group_size);
    const auto first = static_cast<int>(attention_.first_in_group);
    const Several<StageHeads> inputs{
        .functors = {{attention_.queries, queries_, key_layout_, 1, 0},
                     {attention_.keys, keys_, key_layout_, group_size, first},
                     {attention_.values, values_, value_layout_, group_size, first},
                     {attention_.pooled, pooled_, key_layout_, static_cast<int>(at_once_), 0}}};
    run(inputs, attention_.pool_rate > 0 ? 4 : 3, gemm_queue_.main().get());
  }

  // A view of one head of the group's first sample, at the given positions.
  [[nodiscard]] static Operand part(Operand staged, const GroupLayout& layout, Index head,
                                    Range positions) {
    const Index top = head * layout.group.count * layout.pitch;
    return staged.row_range({top, top + layout.head_size}).column_range(positions);
  }

  void run_block(Index turn, Range queries, const Blas& blas) const {
    const Scratch scratch = scratch_[turn % gemm_queue_.size()];
    const Index head = turn * at_once_;
    const Index count = at_once_ * group_.count;
    const Index length = group_.length;
    const Index window = attention_.window > 0 ? attention_.window : length;
    const Index first_seen = std::max<Index>(0, queries.begin - window + 1);
    const Range keys{first_seen / kLengthStep * kLengthStep, queries.end};
    const Index rows = count * queries.size();
    const Range entries{0, pooled_columns(queries.end, attention_.pool_rate)};
    const Index columns = keys.size() + entries.size();
    const Operand scores{scratch.scores, rows, columns, columns, Precision::kFloat32};
    const Operand weights{scratch.weights, rows, columns, columns, precision_};
    const Range one_matrix{0, queries.size()};
    const Index score_step = queries.size() * columns;
    const Index key_step = key_layout_.pitch * length;
    const Index value_step = value_layout_.pitch * length;
    const auto score = [&](Operand seen, Index first) {
      blas.gemm(
          {.a = part(queries_, key_layout_, head, queries),
           .b = seen,
           .c = scores.row_range(one_matrix).column_range({first, first + seen.columns}).floats(),
           .transpose_a = true,
           .alpha = attention_.score_scale},
          Repeats{count, key_step, key_step, score_step});
    };
    const auto add_up = [&](Operand seen, Index first) {
      blas.gemm({.a = seen,
                 .b = weights.row_range(one_matrix).column_range({first, first + seen.columns}),
                 .c = part(output_, value_layout_, head, queries).floats(),
                 .transpose_b = true,
                 .beta = first > 0 ? 1.0F : 0.0F},
                Repeats{count, value_step, score_step, value_step});
    };

    score(part(keys_, key_layout_, head, keys), 0);
    if (!entries.empty()) score(part(pooled_, key_layout_, 0, entries), keys.size());
    run(WeighKeys{scores.floats(), weights,
                  masses_.row_range(Range{0, count}.shifted(head * group_.count)), queries, keys,
                  window, group_, Range{head, std::min(head + at_once_, heads_)}, attention_.sinks,
                  attention_.soft_cap, attention_.pool_rate, attention_.selection},
        blas.stream());
    add_up(part(values_, value_layout_, head, keys), 0);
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
  Index at_once_;
  Index staged_heads_;
  std::vector<Buffer<std::byte>> memory_;
  Operand queries_;
  Operand keys_;
  Operand values_;
  Operand pooled_;
  Operand output_;
  /// The softmax denominators, [heads * samples, positions].
  Matrix masses_;
  /// Score and weight buffers, one pair for each CUDA stream.
  std::vector<Scratch> scratch_;
};

}  // namespace

void attend(const Attention& attention, Backend& device, const GemmQueue& gemm_queue) {
  if (attention.queries.rows == 0) return;
  for (const SampleGroup& group : group_samples(attention.samples)) {
    if (is_fused_on_gpu(attention)) {
      attend_fused(attention, group, device, gemm_queue.main().get());
    } else {
      GroupAttention(attention, group, device, gemm_queue).run_all();
    }
  }
}

}  // namespace shardpress::cuda
