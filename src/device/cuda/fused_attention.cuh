#pragma once

// Attention in one kernel, whose scores never leave the registers (Dao, FlashAttention-2, 2023).
// A block takes a run of one head's queries through one sample's keys, a tile at a time.

#include "device/cuda/staged_heads.h"
#include "device/cuda/teams.cuh"
#include "device/cuda/tensor_cores.cuh"

namespace shardpress::cuda {

struct FusedAttention {
  Matrix queries;
  /// In bfloat16, as `StageHeads` leaves them, with each key-value head once.
  Operand keys;
  Operand values;
  GroupLayout key_layout;
  GroupLayout value_layout;
  // See `Attention`.
  Operand output;
  int group_size;
  int first_in_group;
  int window;
  float score_scale;
  const float* sinks;
  float soft_cap;
  KeySelection selection;
};

/// Smaller heads are filled up with zeros. `kResident` blocks share a multiprocessor's registers.
template <int kKeyFeatures, int kValueFeatures, int kKeysInTile, int kWarps, int kResident>
struct FusedShape {
  static constexpr int kKeySize = kKeyFeatures;
  static constexpr int kValueSize = kValueFeatures;
  static constexpr int kKeys = kKeysInTile;
  static constexpr int kBlocks = kResident;
  static constexpr int kThreads = kWarps * kWarpSize;
  static constexpr int kWarpQueries = 16;
  static constexpr int kQueries = kWarps * kWarpQueries;
};

/// Some tokens of one staged head, in shared memory.
template <class Shape, int kFeatures>
struct alignas(16) HeadTile {
  static constexpr int kPiece = 8;

  /// The padding puts eight neighbouring rows in different banks.
  std::uint16_t rows[kFeatures][Shape::kKeys + kPiece];

  /// Called by the whole block. What the head lacks becomes zeros.
  __device__ void start_copy(const Operand& staged, const GroupLayout& layout, int head, int slot,
                             int first_token) {
    constexpr int kPieces = Shape::kKeys / kPiece;
    constexpr int kRowStep = Shape::kThreads / kPieces;
    static_assert(kFeatures % kRowStep == 0);
    const int top = static_cast<int>(threadIdx.x) / kPieces;
    const int column = static_cast<int>(threadIdx.x) % kPieces * kPiece;
    const auto* start = reinterpret_cast<const std::uint16_t*>(staged.data);
    const Index offset =
        layout.staged_row({head, slot, top}) * staged.stride + first_token + column;
    SHARDPRESS_UNROLL for (int row = 0; row < kFeatures; row += kRowStep) {
      const bool is_real = top + row < layout.head_size && first_token + column < staged.columns;
      ptx::copy_async(&rows[top + row][column],
                      start + (is_real ? offset + row * staged.stride : 0), is_real);
    }
  }
};

/// One warp's queries. Of each 16 x 8 fragment, a lane holds two neighbouring columns in two rows,
/// which are 8 apart. Scores are in units of ln 2.
template <class Shape>
class WarpQueries {
 public:
  using KeyTile = HeadTile<Shape, Shape::kKeySize>;
  using ValueTile = HeadTile<Shape, Shape::kValueSize>;

  /// `first` is the position of the first query in its sample.
  __device__ WarpQueries(const FusedAttention& problem, int head, int slot, int first)
      : problem_(problem),
        head_(head),
        first_(first),
        begin_(problem.key_layout.group.begins[slot]),
        length_(problem.key_layout.group.ends[slot] - begin_) {
    const bool has_sink = problem.sinks != nullptr;
    for_each_row([&](int row) {
      largest_[row] = has_sink ? problem.sinks[head] * kLog2E : -3e38F;
      mass_[row] = has_sink && pair() == 0 ? 1 : 0;
      SHARDPRESS_UNROLL for (int i = 0; i < Shape::kKeySize / 8; ++i) {
        const int position = position_of(row);
        queries_[i / 2][i % 2 * 2 + row] =
            ptx::pack(query(8 * i + pair(), position), query(8 * i + pair() + 1, position));
      }
    });
  }

  [[nodiscard]] __device__ bool sees_tile(int first_key) const {
    return first_ < length_ && first_key < first_ + Shape::kWarpQueries &&
           first_ - (first_key + Shape::kKeys - 1) < problem_.window;
  }

  __device__ void score(const KeyTile& keys) {
    for_each_score([](float& score, int, int) { score = 0; });
    SHARDPRESS_UNROLL for (int step = 0; step < Shape::kKeySize / 16; ++step) {
      SHARDPRESS_UNROLL for (int i = 0; i < kScoreFragments; i += 2) {
        std::uint32_t b[4];
        ptx::load_transposed(b, &keys.rows[16 * step + lane() % 16][8 * (i + lane() / 16)]);
        ptx::multiply_add(scores_[i], queries_[step], b[0], b[1]);
        ptx::multiply_add(scores_[i + 1], queries_[step], b[2], b[3]);
      }
    }
  }

  /// Turns the scores into weights, and rescales the earlier sums to each query's largest score.
  __device__ void weigh(int first_key) {
    scale_and_mask(first_key);
    for_each_row([&](int row) {
      float largest = largest_[row];
      for_each_in_row(scores_, row, [&](float& score) { largest = fmaxf(largest, score); });
      SHARDPRESS_UNROLL for (int step = 1; step <= 2; ++step) {
        largest = fmaxf(largest, __shfl_xor_sync(RowTeam::kAll, largest, step));
      }
      const float decay = ptx::power_of_two(largest_[row] - largest);
      largest_[row] = largest;
      mass_[row] *= decay;
      for_each_in_row(sums_, row, [&](float& sum) { sum *= decay; });
      for_each_in_row(scores_, row, [&](float& score) {
        score = ptx::power_of_two(score - largest);
        mass_[row] += score;
      });
    });
  }

  __device__ void add_up(const ValueTile& values) {
    SHARDPRESS_UNROLL for (int step = 0; step < Shape::kKeys / 16; ++step) {
      std::uint32_t weights[4];
      SHARDPRESS_UNROLL for (int i = 0; i < 4; ++i) {
        const float* two = &scores_[2 * step + i / 2][i % 2 * 2];
        weights[i] = ptx::pack(two[0], two[1]);
      }
      SHARDPRESS_UNROLL for (int i = 0; i < kSumFragments; i += 2) {
        std::uint32_t b[4];
        ptx::load_matrices(
            b, &values.rows[8 * (i + lane() / 16) + lane() % 8][16 * step + lane() / 8 % 2 * 8]);
        ptx::multiply_add(sums_[i], weights, b[0], b[1]);
        ptx::multiply_add(sums_[i + 1], weights, b[2], b[3]);
      }
    }
  }

  __device__ void store() {
    const int size = problem_.value_layout.head_size;
    for_each_row([&](int row) {
      float mass = mass_[row];
      SHARDPRESS_UNROLL for (int step = 1; step <= 2; ++step) {
        mass += __shfl_xor_sync(RowTeam::kAll, mass, step);
      }
      const int position = position_of(row);
      if (position >= length_) return;
      const float share = 1 / mass;
      const Index stride = problem_.output.stride;
      auto* output = reinterpret_cast<std::uint16_t*>(problem_.output.data) +
                     Index{head_} * size * stride + begin_ + position;
      SHARDPRESS_UNROLL for (int i = 0; i < kSumFragments; ++i) {
        const int feature = 8 * i + pair();
        const std::uint32_t both =
            ptx::pack(sums_[i][2 * row] * share, sums_[i][2 * row + 1] * share);
        if (feature < size) output[feature * stride] = both & 0xFFFFU;
        if (feature + 1 < size) output[(feature + 1) * stride] = both >> 16U;
      }
    });
  }

 private:
  static constexpr float kLog2E = 1.44269504F;
  static constexpr int kScoreFragments = Shape::kKeys / 8;
  static constexpr int kSumFragments = Shape::kValueSize / 8;

  [[nodiscard]] __device__ static int lane() { return static_cast<int>(threadIdx.x % kWarpSize); }
  /// The first of this lane's two columns.
  [[nodiscard]] __device__ static int pair() { return lane() % 4 * 2; }
  [[nodiscard]] __device__ int position_of(int row) const { return first_ + 8 * row + lane() / 4; }

  template <class Visit>
  __device__ static void for_each_row(const Visit& visit) {
    SHARDPRESS_UNROLL for (int row = 0; row < 2; ++row) { visit(row); }
  }
  template <int kCount, class Visit>
  __device__ static void for_each_in_row(float (&fragments)[kCount][4], int row,
                                         const Visit& visit) {
    SHARDPRESS_UNROLL for (int i = 0; i < 2 * kCount; ++i) {
      visit(fragments[i / 2][2 * row + i % 2]);
    }
  }
  /// `visit` gets each score, its query's position and its key's place in the tile.
  template <class Visit>
  __device__ void for_each_score(const Visit& visit) {
    for_each_row([&](int row) {
      SHARDPRESS_UNROLL for (int i = 0; i < 2 * kScoreFragments; ++i) {
        visit(scores_[i / 2][2 * row + i % 2], position_of(row), i / 2 * 8 + pair() + i % 2);
      }
    });
  }

  [[nodiscard]] __device__ float query(int feature, int position) const {
    const int size = problem_.key_layout.head_size;
    if (feature >= size || position >= length_) return 0;
    return *problem_.queries.at(Index{head_} * size + feature, begin_ + position);
  }

  __device__ void scale_and_mask(int first_key) {
    const float scale = problem_.score_scale;
    const float cap = problem_.soft_cap;
    if (cap > 0) {
      for_each_score([&](float& x, int, int) { x = soft_capped(x * scale, cap) * kLog2E; });
    } else {
      for_each_score([&](float& x, int, int) { x *= scale * kLog2E; });
    }
    const int window = problem_.window;
    if (first_key + Shape::kKeys > first_ + 1 ||
        first_ + Shape::kWarpQueries - first_key > window) {
      for_each_score([&](float& x, int position, int key) {
        const int distance = position - (first_key + key);
        if (distance < 0 || distance >= window) x = -INFINITY;
      });
    }
    const KeySelection& selection = problem_.selection;
    if (selection.is_empty()) return;
    const float* words = selection.row_of(head_, 0) + begin_;
    for_each_score([&](float& x, int position, int key) {
      if (position >= length_ || first_key + key > position) return;
      // A GPU divides 64-bit integers in software, which would cost more than the softmax.
      const int entry = (first_key + key) / static_cast<int>(selection.unit);
      const float word =
          words[entry / KeySelection::kBitsPerWord * selection.words.stride + position];
      if (!KeySelection::has(word, entry)) x = -INFINITY;
    });
  }

  const FusedAttention& problem_;
  int head_;
  int first_;
  /// The sample's first column in the batch, and its length.
  int begin_;
  int length_;
  std::uint32_t queries_[Shape::kKeySize / 16][4] = {};
  float scores_[kScoreFragments][4] = {};
  float sums_[kSumFragments][4] = {};
  float largest_[2] = {};
  /// This lane's part of each softmax denominator.
  float mass_[2] = {};
};

/// The grid is [runs of queries, heads, samples].
template <class Shape>
__global__ void __launch_bounds__(Shape::kThreads, Shape::kBlocks)
    run_fused(const __grid_constant__ FusedAttention problem) {
  using Warp = WarpQueries<Shape>;
  __shared__ typename Warp::KeyTile keys;
  __shared__ typename Warp::ValueTile values;
  const int head = static_cast<int>(blockIdx.y);
  const int slot = static_cast<int>(blockIdx.z);
  const int key_head = (head + problem.first_in_group) / problem.group_size;
  const int length = problem.key_layout.group.ends[slot] - problem.key_layout.group.begins[slot];
  // The last queries see the most keys, so they start first.
  const int first = static_cast<int>(gridDim.x - 1 - blockIdx.x) * Shape::kQueries;
  if (first >= length) return;
  const int end = first + Shape::kQueries < length ? first + Shape::kQueries : length;
  int key = first < problem.window ? 0 : (first - problem.window + 1) / Shape::kKeys * Shape::kKeys;

  keys.start_copy(problem.keys, problem.key_layout, key_head, slot, key);
  Warp warp(problem, head, slot,
            first + static_cast<int>(threadIdx.x) / kWarpSize * Shape::kWarpQueries);
  // The values arrive while the keys are used, and the next keys while the values are.
  for (; key < end; key += Shape::kKeys) {
    ptx::await_copies();
    __syncthreads();
    values.start_copy(problem.values, problem.value_layout, key_head, slot, key);
    if (warp.sees_tile(key)) warp.score(keys);
    ptx::await_copies();
    __syncthreads();
    if (key + Shape::kKeys < end)
      keys.start_copy(problem.keys, problem.key_layout, key_head, slot, key + Shape::kKeys);
    if (!warp.sees_tile(key)) continue;
    warp.weigh(key);
    warp.add_up(values);
  }
  warp.store();
}

}  // namespace shardpress::cuda
