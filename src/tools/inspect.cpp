#include "tools/inspect.h"

namespace shardpress {
namespace {

constexpr Index kQuad = 4;

Census count(const std::vector<float>& values, bool in_quads) {
  Census census{.values = std::ssize(values), .crowded = in_quads ? 0 : 1};
  for (const float value : values) {
    census.zeros += value == 0 ? 1 : 0;
    census.non_finite += is_finite(value) ? 0 : 1;
  }
  for (Index first = 0; in_quads && first < census.values; first += kQuad) {
    int zeros = 0;
    for (Index i = 0; i < kQuad; ++i) zeros += values[first + i] == 0 ? 1 : 0;
    census.crowded += zeros < 2 ? 1 : 0;
  }
  return census;
}

}  // namespace

void Census::add(const Census& other) {
  values += other.values;
  zeros += other.zeros;
  non_finite += other.non_finite;
  crowded += other.crowded;
}

std::vector<Census> take_census(const HostContext& context, const LogicalCheckpoint& source) {
  std::vector<const LogicalTensor*> tensors;
  std::vector<std::vector<Range>> pieces;
  for (const auto& [name, tensor] : source.tensors()) {
    tensors.push_back(&tensor);
    pieces.push_back(float_type_of(tensor.dtype) ? pieces_of(tensor.shape) : std::vector<Range>());
  }
  return measure_pieces(context, "reading", pieces, [&](Index item, Range piece) {
    const LogicalTensor& tensor = *tensors[item];
    return count(source.read_floats(tensor, piece),
                 tensor.shape.size() == 2 && tensor.shape[1] % kQuad == 0);
  });
}

}  // namespace shardpress
