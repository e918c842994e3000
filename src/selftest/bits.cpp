#include "selftest/bits.h"

#include <fmt/format.h>

namespace shardpress::selftest {

Bits::Bits(Backend& device, Operand result) : shape_(result), bytes_(result.bytes().size()) {
  shape_.data = nullptr;
  device.download(result.data, bytes_);
}

std::span<const std::byte> Bits::row_bytes(Index row) const {
  const Index width = bytes_per_value(shape_.precision);
  return std::span(bytes_).subspan(row * shape_.stride * width, shape_.columns * width);
}

double Bits::operator()(Index row, Index column) const {
  const Index width = bytes_per_value(shape_.precision);
  const FloatType type = width == 4 ? FloatType::kF32 : FloatType::kBF16;
  return widen(row_bytes(row).subspan(column * width, width), type).front();
}

void Bits::compare(Trial& trial, const std::string& what, const Bits& part, Index first_row) const {
  for (Index row = 0; row < part.rows(); ++row) {
    const std::span<const std::byte> expected = row_bytes(first_row + row);
    const std::span<const std::byte> found = part.row_bytes(row);
    if (std::memcmp(expected.data(), found.data(), found.size()) == 0) continue;
    const Index column = (std::ranges::mismatch(expected, found).in2 - found.begin()) /
                         bytes_per_value(shape_.precision);
    trial.fail(fmt::format("{}: at [{}, {}] expected {:.9g}, found {:.9g}", what, first_row + row,
                           column, (*this)(first_row + row, column), part(row, column)));
    return;
  }
  trial.count_equal(part.rows() * std::ssize(row_bytes(0)));
}

void Bits::compare_between_ranks(Trial& trial, const std::string& what) const {
  const Cluster& cluster = trial.cluster;
  if (cluster.size() == 1) return;
  Checksum checksum;
  for (Index row = 0; row < rows(); ++row) checksum.add(row_bytes(row));
  const std::vector<std::string> checksums = cluster.gather_text(checksum.hex());
  const std::vector<std::string> kinds = cluster.gather_text(trial.device.describe());
  const auto model_of = [&](int rank) {
    return static_cast<int>(std::ranges::find(kinds, kinds[rank]) - kinds.begin());
  };

  // Only a result whose checksum differs is sent.
  std::optional<Bits> copy;
  Messages messages;
  for (int rank = 0; rank < cluster.size(); ++rank) {
    const int model = model_of(rank);
    if (checksums[rank] == checksums[model]) continue;
    if (cluster.rank() != rank && cluster.rank() != model) continue;
    if (!copy) copy = *this;
    if (cluster.rank() == model) {
      messages.sends.push_back({rank, copy->bytes_});
    } else {
      messages.receives.push_back({model, copy->bytes_});
    }
  }
  cluster.exchange(messages)();
  if (messages.receives.empty()) return;
  copy->compare(trial, fmt::format("{}, against rank {}", what, model_of(cluster.rank())), *this);
}

}  // namespace shardpress::selftest
