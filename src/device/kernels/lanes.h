#pragma once

// A kernel is a functor with an `extent()` of rows and lanes, which may run in any order. A back
// end calls it with a row, a first lane and a count of at most `kMaxLanes`: a strip that vectorizes
// on the CPU, and a single lane for a GPU thread. No lane's result depends on its neighbours.

#include <cmath>
#include <cstdint>

#include "device/operand.h"
#include "quant/grid.h"

// NOLINTBEGIN(*-macro-parentheses)
#if defined(__CUDA_ARCH__) || defined(SHARDPRESS_EMULATED_GPU)
#define SHARDPRESS_ON_GPU 1
#define SHARDPRESS_UNROLL _Pragma("unroll")
#define SHARDPRESS_SHARED __shared__
#define SHARDPRESS_EACH_LANE(lane, count) \
  SHARDPRESS_UNROLL for (int lane = 0; lane < kMaxLanes; ++lane) if (lane < (count))
#else
#define SHARDPRESS_ON_GPU 0
#define SHARDPRESS_UNROLL
#define SHARDPRESS_SHARED
#define SHARDPRESS_EACH_LANE(lane, count) \
  _Pragma("omp simd") for (int lane = 0; lane < (count); ++lane)
#endif
// NOLINTEND(*-macro-parentheses)

namespace shardpress {

/// A GPU thread takes this many lanes of an `Elementwise` functor, in accesses of 16 bytes.
constexpr int kVectorLanes = 4;
constexpr int kMaxLanes = SHARDPRESS_ON_GPU ? kVectorLanes : 64;

/// A functor that reads and writes whole strips, through `load` and `store`.
template <class Functor>
concept Elementwise = Functor::kIsElementwise;

struct Extent {
  Index rows;
  Index lanes;
};

/// A float for each lane.
struct Strip {
  float values[kMaxLanes];

  SHARDPRESS_HOST_DEVICE float& operator[](int lane) { return values[lane]; }
  SHARDPRESS_HOST_DEVICE float operator[](int lane) const { return values[lane]; }
};

/// What a GPU moves in one access.
template <class T>
struct alignas(kVectorLanes * sizeof(T)) LaneVector {
  T values[kVectorLanes];

  [[nodiscard]] SHARDPRESS_HOST_DEVICE static bool fits(const T* start, int lanes) {
    return SHARDPRESS_ON_GPU && lanes == kVectorLanes &&
           reinterpret_cast<std::uintptr_t>(start) % sizeof(LaneVector) == 0;
  }
};

template <class T, class Widen>
SHARDPRESS_HOST_DEVICE Strip load_as(const T* from, int lanes, const Widen& widen) {
  Strip strip;
  if (LaneVector<T>::fits(from, lanes)) {
    const auto vector = *reinterpret_cast<const LaneVector<T>*>(from);
    SHARDPRESS_EACH_LANE(l, kVectorLanes) { strip[l] = widen(vector.values[l]); }
  } else {
    SHARDPRESS_EACH_LANE(l, lanes) { strip[l] = widen(from[l]); }
  }
  return strip;
}

template <class T, class Narrow>
SHARDPRESS_HOST_DEVICE void store_as(const Strip& strip, T* to, int lanes, const Narrow& narrow) {
  if (LaneVector<T>::fits(to, lanes)) {
    LaneVector<T> vector;
    SHARDPRESS_EACH_LANE(l, kVectorLanes) { vector.values[l] = narrow(strip[l]); }
    *reinterpret_cast<LaneVector<T>*>(to) = vector;
  } else {
    SHARDPRESS_EACH_LANE(l, lanes) { to[l] = narrow(strip[l]); }
  }
}

SHARDPRESS_HOST_DEVICE inline Strip load(const float* from, int lanes) {
  return load_as(from, lanes, [](float value) { return value; });
}

/// `load` for values that are only read, before anything is stored. The CPU needs no copy of them.
SHARDPRESS_HOST_DEVICE inline auto peek(const float* from, [[maybe_unused]] int lanes) {
#if SHARDPRESS_ON_GPU
  return load(from, lanes);
#else
  return from;
#endif
}

SHARDPRESS_HOST_DEVICE inline Strip load(const Operand& from, Index row, Index column, int lanes) {
  const std::byte* start = from.at(row, column);
  if (from.precision == Precision::kFloat32)
    return load(reinterpret_cast<const float*>(start), lanes);
  return load_as(reinterpret_cast<const std::uint16_t*>(start), lanes,
                 [](std::uint16_t bits) { return bf16_to_float(bits); });
}

SHARDPRESS_HOST_DEVICE inline void store(const Strip& strip, float* to, int lanes) {
  store_as(strip, to, lanes, [](float value) { return value; });
}

SHARDPRESS_HOST_DEVICE inline void store(const Strip& strip, const Operand& to, Index row,
                                         Index column, int lanes) {
  std::byte* start = to.at(row, column);
  if (to.precision == Precision::kFloat32)
    return store(strip, reinterpret_cast<float*>(start), lanes);
  store_as(strip, reinterpret_cast<std::uint16_t*>(start), lanes,
           [](float value) { return float_to_bf16(value); });
}

/// Calls `work(type)` with a constant, so that its loops hold one type's arithmetic and vectorize.
template <class Work>
SHARDPRESS_HOST_DEVICE void with_constant(FloatType type, const Work& work) {
  if (type == FloatType::kBF16) {
    work(FloatType::kBF16);
  } else if (type == FloatType::kF16) {
    work(FloatType::kF16);
  } else {
    work(FloatType::kF32);
  }
}

/// The same for a grid's arithmetic. Only even levels decode to a type other than float32.
template <class Work>
SHARDPRESS_HOST_DEVICE void with_constant(Decoding how, const Work& work) {
  if (how.levels == Levels::kAboveMinimum) {
    work(Decoding{FloatType::kF32, Levels::kAboveMinimum});
  } else if (how.levels == Levels::kUneven) {
    work(Decoding{FloatType::kF32, Levels::kUneven});
  } else {
    with_constant(how.type, [&](FloatType known) { work(Decoding{known}); });
  }
}

/// e^x to within 3 units in the last place; 0 below -87, and capped at e^88. Unlike the library's,
/// it vectorizes and has the same bits everywhere.
SHARDPRESS_HOST_DEVICE inline float exponential(float x) {
  constexpr float kShifter = 0x1.8p23F;  // Adding it leaves the nearest integer in the low bits.
  const float limited = clamped(x, -87.0F, 88.0F);
  const float shifted = limited * 1.44269504F + kShifter;
  const float twos = shifted - kShifter;
  // ln 2 in two parts, the first so short that its product is exact.
  const float r = (limited - twos * 0.693145752F) - twos * 1.42860677e-6F;
  const float square = r * r;
  const float tail = (1.0F / 24 + r * (1.0F / 120)) + square * (1.0F / 720);
  const float series = 1 + (r + square * ((0.5F + r * (1.0F / 6)) + square * tail));
  const float result = series * float_from((bits_of(shifted) + 127U) << 23);
  return x < -87.0F ? 0.0F : result;
}

/// The natural logarithm of a positive, normal number, with the same bits everywhere.
SHARDPRESS_HOST_DEVICE inline float logarithm(float x) {
  // x is 2^twos times a number between the roots of 1/2 and 2.
  const auto twos = static_cast<std::int32_t>(bits_of(x) - 0x3F3504F3U) >> 23;
  const float near_one = float_from(bits_of(x) - (static_cast<std::uint32_t>(twos) << 23));
  const float z = (near_one - 1) / (near_one + 1);
  const float w = z * z;
  const float series = 1 + w * (1.0F / 3 + w * (1.0F / 5 + w * (1.0F / 7 + w * (1.0F / 9))));
  return static_cast<float>(twos) * 0.693147181F + 2 * z * series;
}

SHARDPRESS_HOST_DEVICE inline float sigmoid(float x) { return 1 / (1 + exponential(-x)); }

/// log(1 + e^x), by the series log(1 + u) = 2 artanh(u / (2 + u)).
SHARDPRESS_HOST_DEVICE inline float softplus(float x) {
  const float u = exponential(-magnitude(x));
  const float z = u / (2 + u);
  const float w = z * z;
  const float tail = 1.0F / 9 + w * (1.0F / 11 + w * (1.0F / 13 + w * (1.0F / 15)));
  return larger(0, x) + 2 * z * (1 + w * (1.0F / 3 + w * (1.0F / 5 + w * (1.0F / 7 + w * tail))));
}

/// cap * tanh(x / cap). Near 0 it takes a series, since the exponential would cancel there.
SHARDPRESS_HOST_DEVICE inline float soft_capped(float x, float cap) {
  const float y = x / cap;
  const float w = y * y;
  const float near =
      1 + w * (-1.0F / 3 + w * (2.0F / 15 + w * (-17.0F / 315 + w * (62.0F / 2835))));
  return w < 0.0625F ? x * near : cap * (1 - 2 / (1 + exponential(2 * y)));
}

}  // namespace shardpress
