// The kernels for GGUF's blocks, and rounding on their grids.

#include <cmath>

#include "device/kernels/kernel.h"
#include "selftest/checks.h"

namespace shardpress::selftest {
namespace {

constexpr Index kTriedBlocks = 67;

double as_half(double value) { return stored(FloatType::kF16, value); }

// The scale, or on side 1 the minimum, of a group from -low to high.
double ideal_affine(const BlockCodec& codec, double low, double high, Index side) {
  if (codec.has_minimum()) return side == 0 ? single(single(high + low) / codec.grid.max) : low;
  const double sign = high > low && codec.grid.max < -codec.grid.min ? -1 : 1;
  return side == 0 ? sign * single(std::max(high, low) / -codec.grid.min) : 0;
}

void check_fit_blocks(Trial& trial) {
  for (const BlockCodec& codec : block_codecs()) {
    if (codec.grid.floating) continue;
    const auto [groups, most] = codec.scaling;
    const Table sizes = trial.random(kTriedBlocks * groups, 2, 1, 9);
    const DeviceTable spans = trial.array({sizes.rows, 2, [&](Index i, Index side) {
                                             return (side == 0 ? -1 : 1) * sizes(i, side);
                                           }});
    const DeviceTable affines = trial.array({sizes.rows, 2, kUnwritten});
    const DeviceTable units = trial.array({kTriedBlocks, 2, kUnwritten});
    trial.device.launch(FitBlocks{spans.as<Span>(), kTriedBlocks, codec.grid, codec.scaling,
                                  affines.as<Affine>(), units.as<Affine>()});
    const auto ideal = [&](Index i, Index side) {
      return ideal_affine(codec, sizes(i, 0), sizes(i, 1), side);
    };
    const auto storable = [&, groups = groups, most = most](Index i, Index side) {
      if (groups == 1 || ideal(i, side) == 0) return as_half(ideal(i, side));
      double largest = 0;
      for (Index each = i / groups * groups; each < (i / groups + 1) * groups; ++each)
        largest = std::max(largest, std::abs(ideal(each, side)));
      const double unit = as_half(single(single(largest / most) + 0x1p-25));
      return unit * std::clamp<double>(std::nearbyint(single(ideal(i, side) / unit)), -most, most);
    };
    trial.compare(codec.name, {sizes.rows, 2, storable}, affines);
  }
}

// Q4_K: two units, six bits for each scale and minimum, and then 32 bytes for each pair of groups.
double byte_of_q4_k(const double* codes, const double* multiples, int byte) {
  const auto multiple = [&](int group, int side) {
    return static_cast<int>(multiples[2 * group + side]);
  };
  if (byte < 4) return std::array{0x00, 0x38, 0x00, 0x34}.at(byte);  // 0.5 and 0.25
  const int group = byte % 4;
  if (byte < 12) return multiple(group, byte / 8) + 4 * (multiple(group + 4, byte / 8) & 0x30);
  if (byte < 16) return multiple(group + 4, 0) % 16 + 16 * (multiple(group + 4, 1) % 16);
  const int first = (byte - 16) / 32 * 64 + (byte - 16) % 32;
  return codes[first] + 16 * codes[first + 32];
}

void check_pack_blocks(Trial& trial) {
  BlockCodec codec = *block_codec_named("Q4_K");
  codec.name = nullptr;  // A kernel takes no pointer to the host.
  const auto unit = [](Index /*block*/, Index side) { return side == 0 ? 0.5 : 0.25; };
  const Table multiples = trial.integers(kTriedBlocks * 8, 2, 0, 63);
  const DeviceTable codes = trial.array(trial.integers(kTriedBlocks, 256, 0, 15), Element::kByte);
  const DeviceTable units = trial.array({kTriedBlocks, 2, unit});
  const DeviceTable affines = trial.array(
      {multiples.rows, 2, [&](Index i, Index side) { return multiples(i, side) * unit(0, side); }});
  const DeviceTable bytes = trial.array({kTriedBlocks, codec.bytes, kUnwritten}, Element::kByte);
  trial.device.launch(PackBlocks{codes.as<std::uint8_t>(), affines.as<Affine>(), units.as<Affine>(),
                                 kTriedBlocks, codec, bytes.as<std::uint8_t>()});
  const auto expected = [&](Index block, Index byte) {
    return byte_of_q4_k(&codes.values[block * 256], &multiples.values[block * 16],
                        static_cast<int>(byte));
  };
  trial.compare("bytes", {kTriedBlocks, codec.bytes, expected}, bytes);
}

void check_block_grid(Trial& trial, const char* name, const std::vector<double>& levels) {
  constexpr Index kColumns = 64;
  const Grid grid = block_codec_named(name)->grid;
  const double scale = 2 / (levels.back() - levels.front());
  const double minimum = levels.front() == 0 ? 0.875 : 0;
  const Table x = trial.random(kTriedBlocks, kColumns, -1.2, 1.2);
  const DeviceTable weights = trial.matrix(x);
  const DeviceTable affines = trial.array({kTriedBlocks, 2, [&](Index /*row*/, Index side) {
                                             return side == 0 ? single(scale) : minimum;
                                           }});
  const DeviceTable codes = trial.array({kTriedBlocks, kColumns, kUnwritten}, Element::kByte);
  trial.device.launch(RoundToGrid{weights.matrix(), kColumns, affines.as<Affine>(), grid,
                                  FloatType::kF32, FloatType::kF32, codes.as<std::uint8_t>()});
  const auto nearest = [&](double value) {
    const auto distance = [&](double level) { return std::abs(level * scale - minimum - value); };
    return std::ranges::min(levels, {}, distance) * scale - minimum;
  };
  trial.compare(name, x.map(nearest), weights, {1e-6});
}

void check_block_grids(Trial& trial) {
  check_block_grid(trial, "Q2_K", {0, 1, 2, 3});
  check_block_grid(trial, "IQ4_NL",
                   {-127, -104, -83, -65, -49, -35, -22, -10, 1, 13, 25, 38, 53, 69, 89, 113});
}

}  // namespace

Checks block_checks() {
  return {{"kernel/FitBlocks", check_fit_blocks},
          {"kernel/PackBlocks", check_pack_blocks},
          {"kernel/rounding in blocks", check_block_grids}};
}

}  // namespace shardpress::selftest
