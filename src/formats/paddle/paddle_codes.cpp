#include "formats/paddle/paddle_codes.h"

#include <array>

#include "base/error.h"
#include "base/remedies.h"

namespace shardpress {
namespace {

constexpr Index kBlock = 128;
constexpr float kFp8Largest = 448;
constexpr float kLeastRange = 1e-4F;

// Rows are taken a few at a time, so that their floats stay in the cache.
Index rows_in_cache(Index columns) { return std::max<Index>((Index{1} << 16) / columns, 1); }

using Codes = std::vector<std::uint8_t>;

/// A few rows are interleaved by runs of 64 columns, and each run is permuted.
class Interleave {
 public:
  explicit Interleave(PaddleType type)
      : bits_(type == PaddleType::kInt8 ? 8 : 4), rows_(16 / bits_) {
    for (Index k = 0; k < kRun; ++k) {
      const Index u = k % (128 / bits_);
      places_[k] = k - u +
                   (type == PaddleType::kW4A8 ? u % 16 / 4 * 8 + u % 4 * 2 + u / 16
                                              : u % 8 / 2 * 2 * rows_ + u % 2 * rows_ + u / 8);
    }
  }

  [[nodiscard]] int bits() const { return bits_; }
  [[nodiscard]] Index rows() const { return rows_; }

  [[nodiscard]] Bytes pack(const Codes& codes, Index columns) const {
    Bytes slots(codes.size());
    for_each_run(std::ssize(codes), columns, [&](Index code, Index slot) {
      std::byte* const run = &slots[slot];
      const std::uint8_t* const own = &codes[code];
      for (Index k = 0; k < kRun; ++k) run[places_[k]] = std::byte{own[k]};
    });
    if (bits_ == 8) return slots;
    Bytes bytes(slots.size() / 2);
    const std::byte* const from = slots.data();
    std::byte* const to = bytes.data();
    for (std::size_t i = 0, count = bytes.size(); i < count; ++i)
      to[i] = from[2 * i] | from[2 * i + 1] << 4;
    return bytes;
  }

  [[nodiscard]] Codes unpack(const Bytes& bytes, Index columns) const {
    Codes codes(bytes.size() * 8 / bits_);
    for_each_run(std::ssize(codes), columns, [&](Index code, Index slot) {
      for (Index k = 0; k < kRun; ++k) {
        const Index bit = (slot + places_[k]) * bits_;
        codes[code + k] =
            static_cast<std::uint8_t>(bytes[bit / 8] >> bit % 8) & ((1U << bits_) - 1);
      }
    });
    return codes;
  }

 private:
  static constexpr Index kRun = kPaddleColumnStep;

  template <class Visit>
  void for_each_run(Index count, Index columns, const Visit& visit) const {
    for (Index row = 0; row * columns < count; ++row) {
      for (Index k = 0; k < columns; k += kRun)
        visit(row * columns + k, (row - row % rows_) * columns + k * rows_ + row % rows_ * kRun);
    }
  }

  int bits_;
  Index rows_;
  std::array<Index, kRun> places_{};
};

// Each column's largest magnitude. A weight that is stored transposed then needs no transposing.
std::vector<float> column_ranges(const LazyTensor& matrix) {
  const Index columns = matrix.row_size();
  std::vector<std::int32_t> largest(columns);
  for_each_piece({0, matrix.rows()}, rows_in_cache(columns), [&](Range some) {
    const std::vector<float> values = matrix.float_rows(some);
    for (Index start = 0; start < std::ssize(values); start += columns) {
      for (Index i = 0; i < columns; ++i)
        largest[i] =
            std::max(largest[i], static_cast<std::int32_t>(bits_of(magnitude(values[start + i]))));
    }
  });
  std::vector<float> ranges(columns);
  std::ranges::transform(largest, ranges.begin(), float_from);
  return ranges;
}

float checked_range(std::span<const float> values, const LazyTensor& weight,
                    const std::string& name) {
  // By their bits, NaN and infinity are the largest magnitudes.
  const float range = largest_magnitude(values);
  if (is_finite(range)) return range;
  throw InputError(weight.file, "tensor '" + name + "' holds NaN or infinity", kDamaged);
}

// Halves go away from zero. A row of zeros has the scale 0, and gets the code of 0.
void round_row(std::span<const float> row, float scale, int bound, std::uint8_t* codes) {
  const auto limit = static_cast<float>(bound);
  const float divisor = larger(scale, std::numeric_limits<float>::denorm_min());
  const float* const values = row.data();
  for (std::size_t i = 0, count = row.size(); i < count; ++i) {
    const float exact = clamped(values[i] / divisor, -limit, limit);
    const auto whole = static_cast<int>(exact);
    codes[i] = static_cast<std::uint8_t>(
        whole + static_cast<int>(2 * (exact - static_cast<float>(whole))) + bound + 1);
  }
}

PaddleCodes quantize_rows(const LazyTensor& weight, const Interleave& order,
                          const std::string& name) {
  const FloatType type = float_type_of(weight.dtype).value();
  const Index columns = weight.row_size();
  const int bound = (1 << (order.bits() - 1)) - 1;
  const auto scale_of = [=](std::span<const float> row) {
    return round_to(type, checked_range(row, weight, name) / static_cast<float>(bound));
  };
  const auto for_each_row = [=](Range rows, const auto& visit) {
    for_each_piece(rows, rows_in_cache(columns), [&](Range some) {
      const std::vector<float> values = weight.float_rows(some);
      for (Index i = 0; i < some.size(); ++i) {
        const std::span row = std::span(values).subspan(i * columns, columns);
        visit(some.begin + i - rows.begin, row, scale_of(row));
      }
    });
  };
  const LazyTensor codes = weight.derived_by_rows(
      kI8, {weight.rows(), columns * order.bits() / 8}, order.rows(), [=](Range rows) {
        Codes own(rows.size() * columns);
        for_each_row(rows, [&](Index i, std::span<const float> row, float scale) {
          round_row(row, scale, bound, &own[i * columns]);
        });
        return order.pack(own, columns);
      });
  return {reshaped(codes, {weight.rows() * order.bits() / 8, columns}),
          weight.derived(weight.dtype, {weight.rows()}, [=](Range rows) {
            if (weight.turned) {
              std::vector<float> scales = column_ranges(columns_of(*weight.turned, rows));
              for (float& each : scales) each = scale_of({&each, 1});
              return narrow(scales, type);
            }
            std::vector<float> scales(rows.size());
            for_each_row(rows, [&](Index i, std::span<const float> /*row*/, float scale) {
              scales[i] = scale;
            });
            return narrow(scales, type);
          })};
}

PaddleCodes quantize_blocks(const LazyTensor& weight, const std::string& name) {
  const Index columns = weight.row_size();
  // Calls `visit(first row, values, ranges)` for each row of blocks.
  const auto for_each_band = [=](Range rows, const auto& visit) {
    for_each_piece(rows, kBlock, [&](Range band) {
      const std::vector<float> values = weight.float_rows(band);
      std::vector<float> ranges(ceil_div(columns, kBlock), kLeastRange);
      for (Index row = 0; row < band.size(); ++row) {
        for_each_piece({0, columns}, kBlock, [&](Range run) {
          float& range = ranges[run.begin / kBlock];
          range = larger(
              range, checked_range(std::span(values).subspan(row * columns + run.begin, run.size()),
                                   weight, name));
        });
      }
      visit(band.begin - rows.begin, values, ranges);
    });
  };
  const auto make_codes = [=](Range rows) {
    Bytes codes(rows.size() * columns);
    for_each_band(
        rows, [&](Index first, const std::vector<float>& values, const std::vector<float>& ranges) {
          for (Index start = 0; start < std::ssize(values); start += columns) {
            for_each_piece({0, columns}, kBlock, [&](Range run) {
              const float factor = kFp8Largest / ranges[run.begin / kBlock];
              const float* const from = &values[start + run.begin];
              std::byte* const to = &codes[first * columns + start + run.begin];
              for (Index i = 0, count = run.size(); i < count; ++i)
                to[i] = std::byte{float_to_e4m3(from[i] * factor)};
            });
          }
        });
    return codes;
  };
  const auto make_scales = [=](Range bands) {
    std::vector<float> scales;
    for_each_band(bands.scaled(kBlock).overlap({0, weight.rows()}),
                  [&](Index /*first*/, const std::vector<float>& /*values*/,
                      const std::vector<float>& ranges) {
                    for (const float range : ranges) scales.push_back(range / kFp8Largest);
                  });
    return narrow(scales, FloatType::kF32);
  };
  return {weight.derived_by_rows(kI8, weight.shape, kBlock, make_codes),
          weight.derived_by_rows(kF32, {ceil_div(weight.rows(), kBlock), ceil_div(columns, kBlock)},
                                 1, make_scales)};
}

LazyTensor decode_blocks(const PaddleCodes& stored, FloatType type) {
  return stored.codes.derived_by_rows(dtype_of(type), stored.codes.shape, 1, [=](Range rows) {
    const Index columns = stored.codes.row_size();
    const Bytes codes = stored.codes.read_rows(rows);
    std::vector<float> values(codes.size());
    const Index first = rows.begin / kBlock;
    const std::vector<float> scales = stored.scales.float_rows({first, ceil_div(rows.end, kBlock)});
    for (Index row = 0; row < rows.size(); ++row) {
      const float* const own =
          &scales[((rows.begin + row) / kBlock - first) * stored.scales.row_size()];
      for (Index k = 0; k < columns; ++k)
        values[row * columns + k] =
            e4m3_to_float(static_cast<std::uint8_t>(codes[row * columns + k])) * own[k / kBlock];
    }
    return narrow(values, type);
  });
}

}  // namespace

PaddleCodes quantize_for_paddle(const LazyTensor& weight, PaddleType type,
                                const std::string& name) {
  return type == PaddleType::kFp8 ? quantize_blocks(weight, name)
                                  : quantize_rows(weight, Interleave(type), name);
}

LazyTensor decode_paddle(const PaddleCodes& stored, PaddleType type, FloatType decoded) {
  if (type == PaddleType::kFp8) return decode_blocks(stored, decoded);
  const Interleave order(type);
  const Index columns = stored.codes.row_size();
  return stored.codes.derived_by_rows(
      dtype_of(decoded), {stored.scales.rows(), columns}, order.rows(), [=](Range rows) {
        const Codes codes =
            order.unpack(stored.codes.read(rows.scaled(columns * order.bits() / 8)), columns);
        const std::vector<float> scales = stored.scales.float_rows(rows);
        std::vector<float> values(codes.size());
        for (Index i = 0; i < std::ssize(codes); ++i)
          values[i] =
              static_cast<float>(codes[i] - (1 << (order.bits() - 1))) * scales[i / columns];
        return narrow(values, decoded);
      });
}

LazyTensor repack_w4a8(const LazyTensor& codes) {
  const LazyTensor rows = transposed(codes);
  const Interleave order(PaddleType::kW4A8);
  const Index columns = 2 * rows.row_size();
  return reshaped(
      rows.derived_by_rows(kI8, rows.shape, order.rows(),
                           [=](Range some) {
                             Codes halves;
                             halves.reserve(some.size() * columns);
                             for (const std::byte pair : rows.read_rows(some)) {
                               halves.push_back(static_cast<std::uint8_t>(pair) & 0x0FU);
                               halves.push_back(static_cast<std::uint8_t>(pair >> 4));
                             }
                             return order.pack(halves, columns);
                           }),
      {rows.rows() / 2, columns});
}

}  // namespace shardpress
