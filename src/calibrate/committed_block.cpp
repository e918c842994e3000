#include "calibrate/committed_block.h"

namespace shardpress {

std::vector<float> CommittedBlock::read(const LinearSpec& linear, Range rows) const {
  const std::optional<QuantizedLayout> layout = layout_of_(linear.module);
  if (!layout) return read_dense_weights(files_, linear, rows);
  QuantizedMatrix matrix = layout->load(files_, linear, rows);
  matrix.type = layout->weights.decoded_type(type_);
  return matrix.decoded();
}

void CommittedBlock::load(Backend& device, const Linear& linear) const {
  for_each_piece(linear.rows, rows_per_read(linear.spec->columns), [&](Range rows) {
    const std::vector<float> values = read(*linear.spec, rows);
    device.upload(std::as_bytes(std::span(values)),
                  linear.weights().at(rows.begin - linear.rows.begin));
  });
}

bool CommittedBlock::is_exact(const StoredModel& model, const Method& method,
                              const LayoutOf& layout_of) {
  return std::ranges::all_of(model.architecture().linears(), [&](const LinearSpec* linear) {
    const Quantization* quantization = method.quantization_of(linear->module);
    if (quantization == nullptr || layout_of(linear->module)) return true;
    const FloatType stored = model.weight_type(*linear);
    return stored == FloatType::kF32 ||
           stored == quantization->scheme.weights.decoded_type(method.type);
  });
}

}  // namespace shardpress
