#include "formats/gguf/blocks.h"

namespace shardpress {

std::string blocks_name(const std::string& weight, const BlockCodec& codec) {
  return weight + "_" + codec.name;
}

const BlockCodec* codec_in_name(std::string_view name) {
  constexpr std::string_view kBefore = ".weight_";
  const std::size_t at = name.rfind(kBefore);
  return at == std::string_view::npos ? nullptr
                                      : block_codec_named(name.substr(at + kBefore.size()));
}

QuantizedMatrix unpack_blocks(const BlockCodec& codec, std::span<const std::byte> bytes,
                              Index columns) {
  const Index blocks = std::ssize(bytes) / codec.bytes;
  const int groups = codec.scaling.groups;
  QuantizedMatrix matrix{.format = WeightFormat::of(codec),
                         .rows = blocks * codec.weights() / columns,
                         .columns = columns,
                         .codes = std::vector<std::uint8_t>(blocks * codec.weights()),
                         .affines = std::vector<Affine>(blocks * groups)};
  for (Index i = 0; i < blocks; ++i) {
    const Affine unit =
        codec.unpack(reinterpret_cast<const std::uint8_t*>(&bytes[i * codec.bytes]),
                     &matrix.codes[i * codec.weights()], &matrix.affines[i * groups]);
    if (groups > 1) matrix.units.push_back(unit);
  }
  return matrix;
}

LazyTensor decoded_blocks(const BlockCodec& codec, const LazyTensor& matrix) {
  const Index columns = matrix.row_size() / codec.bytes * codec.weights();
  return matrix.derived_by_rows(kF32, {matrix.rows(), columns}, 1, [=, &codec](Range rows) {
    return narrow(unpack_blocks(codec, matrix.read_rows(rows), columns).decoded(), FloatType::kF32);
  });
}

}  // namespace shardpress
