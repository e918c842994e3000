#include "selftest/noise.h"

namespace shardpress::selftest {
namespace {

constexpr Index kPeriod = 500'009;  // A prime.

}  // namespace

Noise::Noise(Trial& trial, Index rows, Index columns, Precision precision)
    : run_(1, std::min(kPeriod, rows * padded_stride(columns))),
      memory_(padded_buffer(trial.device, rows, columns, precision)),
      operand_(padded_view(memory_, rows, columns, precision)) {
  const Table terms = trial.random(3, run_.columns);
  std::vector<float> values;
  for (Index i = 0; i < run_.columns; ++i) {
    run_(0, i) = stored(precision, terms(0, i) + terms(1, i) + terms(2, i));
    values.push_back(static_cast<float>(run_(0, i)));
  }
  const Bytes bytes =
      narrow(values, precision == Precision::kFloat32 ? FloatType::kF32 : FloatType::kBF16);
  trial.device.upload(bytes, memory_.data());
  for (Index filled = std::ssize(bytes); filled < memory_.size(); filled *= 2) {
    trial.device.copy(memory_.span().first(std::min(filled, memory_.size() - filled)),
                      memory_.data() + filled);
  }
}

Workload::Workload(const Trial& trial)
    : hidden(trial.quick ? 128 : 4096),
      tile_sizes(trial.device.tile_sizes(hidden)),
      tokens(trial.quick ? 150 : tile_sizes.batch_tokens) {
  // No check holds more than six matrices of either shape.
  const Index least_free = -trial.cluster.max({-trial.free_bytes()}).front();
  while (hidden > 128 && 6 * padded_bytes(hidden, hidden) > least_free) hidden /= 2;
  while (tokens > 256 && 6 * padded_bytes(hidden, tokens) > least_free) tokens /= 2;
  tile_sizes = trial.device.tile_sizes(hidden);
}

}  // namespace shardpress::selftest
