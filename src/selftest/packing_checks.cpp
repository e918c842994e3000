// The kernels that turn weights and their codes into the bytes of a file.

#include <cmath>

#include "device/kernels/kernel.h"
#include "selftest/checks.h"

namespace shardpress::selftest {
namespace {

constexpr Index kPackedRows = 37;
constexpr Index kPackedColumns = 335;

// Each row's codes, offset to be positive, as a stream of bits.
Table plain_words(const Table& codes, int bits) {
  Table words(codes.rows, ceil_div(codes.columns * bits, 32));
  for (Index row = 0; row < codes.rows; ++row) {
    for (int i = 0; i < codes.columns * bits; ++i) {
      const int field = static_cast<int>(codes(row, i / bits)) + (1 << (bits - 1));
      words(row, i / 32) += std::ldexp((field >> (i % bits)) & 1, i % 32);
    }
  }
  return words;
}

Table random_codes(Trial& trial, Index rows, Index columns, int bits) {
  return trial.integers(rows, columns, -(1 << (bits - 1)), (1 << (bits - 1)) - 1);
}

void check_pack_codes(Trial& trial) {
  for (const int bits : {2, 3, 4, 5, 6, 7, 8}) {
    const DeviceTable x =
        trial.array(random_codes(trial, kPackedRows, kPackedColumns, bits), Element::kByte);
    const Table expected = plain_words(x, bits);
    const DeviceTable words =
        trial.array({kPackedRows, expected.columns, kUnwritten}, Element::kUint32);
    trial.device.launch(PackCodes{
        x.as<std::uint8_t>(), kPackedRows, kPackedColumns, {bits}, words.as<std::uint32_t>()});
    trial.compare(std::to_string(bits) + " bits", expected, words);
  }
}

void check_pack_row_pairs(Trial& trial) {
  const Table codes = random_codes(trial, 2 * kPackedRows, kPackedColumns, 4);
  const auto nibble = [&](Index row, Index column) {
    return std::fmod(codes(row, column) + 16, 16);
  };
  const Table expected(kPackedRows, kPackedColumns, [&](Index pair, Index column) {
    return nibble(2 * pair, column) + 16 * nibble(2 * pair + 1, column);
  });
  const DeviceTable x = trial.array(codes, Element::kByte);
  const DeviceTable bytes = trial.array({kPackedRows, kPackedColumns, kUnwritten}, Element::kByte);
  trial.device.launch(
      PackRowPairs{x.as<std::uint8_t>(), kPackedRows, kPackedColumns, bytes.as<std::uint8_t>()});
  trial.compare("bytes", expected, bytes);
}

void check_pack_zero_points(Trial& trial) {
  constexpr Index kManyGroups = 67;
  for (const int bits : {4, 8}) {
    const Table x = random_codes(trial, kPackedRows, kManyGroups, bits);
    const Table expected = plain_words(x.transposed(), bits).transposed();
    const DeviceTable affines =
        trial.array({kPackedRows * kManyGroups, 2,
                     [&](Index i, Index side) { return side == 0 ? 0.5 : x.values[i]; }});
    const DeviceTable words =
        trial.array({expected.rows, kManyGroups, kUnwritten}, Element::kUint32);
    trial.device.launch(PackZeroPoints{affines.as<Affine>(), kPackedRows, kManyGroups,
                                       integer_grid(bits), words.as<std::uint32_t>()});
    trial.compare(std::to_string(bits) + " bits", expected, words);
  }
}

void check_store_floats(Trial& trial, Index count, std::span<const FloatType> types) {
  // From below the subnormals of float16 to near its top. Every other value is short, so often a
  // tie.
  Table x = trial.random(count, 1);
  for (Index i = 0; i < count; ++i) {
    const double value = i % 2 == 0 ? x(i, 0) : std::round(x(i, 0) * 4096) / 4096;
    x(i, 0) = std::ldexp(value, static_cast<int>(i % 43) - 27);
  }
  const DeviceTable values = trial.array(x);
  for (const FloatType type : types) {
    const DeviceTable output = trial.array(
        {1, count, kUnwritten}, type == FloatType::kF32 ? Element::kUint32 : Element::kUint16);
    trial.device.launch(StoreFloats{values.as<float>(), count, type, output.as<std::byte>()});
    const auto bits = [&](Index /*row*/, Index i) { return format_of(type).bits(x(i, 0)); };
    trial.compare("bits of " + name_of(type), {1, count, bits}, output);
  }
}

double scale_bits(double scale, ScaleKind kind, FloatType type, double global) {
  if (kind == ScaleKind::kFloat) return format_of(type).bits(scale);
  return kind == ScaleKind::kE4M3 ? kE4M3Format.bits(scale * global) : std::ilogb(scale) + 127;
}

void check_store_scales(Trial& trial) {
  constexpr Index kGroups = 67;
  constexpr float kGlobal = 700;
  // Every third row is stored.
  const Table sizes = trial.random(3 * kPackedRows * kGroups, 1, 0, 3);
  for (const ScaleKind kind : kScaleKinds) {
    for (const FloatType type : kTypes) {
      const Table pairs(sizes.rows, 2, [&](Index i, Index side) {
        return side == 0 ? scale_of(fp4_grid(), i == 1 ? 0 : sizes(i, 0), type, kind, kGlobal) : 5;
      });
      const Element wide = type == FloatType::kF32 ? Element::kUint32 : Element::kUint16;
      const DeviceTable affines = trial.array(pairs);
      const DeviceTable output = trial.array({kPackedRows, kGroups, kUnwritten},
                                             kind == ScaleKind::kFloat ? wide : Element::kByte);
      trial.device.launch(StoreScales{affines.as<Affine>(), kPackedRows, kGroups, 3 * kGroups, kind,
                                      type, kGlobal, output.as<std::byte>()});
      const auto bits = [&](Index row, Index group) {
        return scale_bits(pairs(3 * row * kGroups + group, 0), kind, type, kGlobal);
      };
      trial.compare("scales for " + name_of(type), {kPackedRows, kGroups, bits}, output);
    }
  }
}

}  // namespace

Checks packing_checks() {
  return {{"kernel/PackCodes", check_pack_codes},
          {"kernel/PackRowPairs", check_pack_row_pairs},
          {"kernel/PackZeroPoints", check_pack_zero_points},
          {"kernel/StoreScales", check_store_scales},
          {"kernel/StoreFloats", [](Trial& trial) { check_store_floats(trial, 2003, kTypes); }},
          {"kernel/StoreFloats, large", [](Trial& trial) {
             check_store_floats(trial, kLanesBeyondGrid, std::array{FloatType::kBF16});
           }}};
}

}  // namespace shardpress::selftest
