#include "stream/converted.h"
#include "base/remedies.h"

namespace shardpress {

Bytes Converted::read(const LogicalCheckpoint& source, Range elements) const {
  if (stored != nullptr) {
    return source.checkpoint().read(*stored, elements.scaled(stored->dtype.bits / 8));
  }
  const DType wanted = mask ? mask->dtype : dtype;
  if (wanted == logical->dtype && !logical->quantized) return source.read(*logical, elements);

  const std::vector<float> values = source.read_floats(*logical, elements);
  const Path& file = source.checkpoint().tensor(logical->stored.front()).file;
  if (logical->quantized && first_non_finite(values)) {
    throw InputError(file, "'" + logical->name + "' decodes to NaN or infinity", kDamaged);
  }
  return narrow_checked(values, float_type_of(wanted).value(), file, logical->name);
}

}  // namespace shardpress
