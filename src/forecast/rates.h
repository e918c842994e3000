#pragma once

#include <array>
#include <optional>
#include <string>
#include "base/file.h"
#include "device/backend.h"

namespace shardpress {

/// What one rank does in a second.
struct Rates {
  /// Floating-point operations in the forward pass's products and in Hessians.
  double gemm_flops;
  /// The same in the solvers' products, which are always float32.
  double solver_flops;
  double attention_flops;
  double factor_flops;
  /// Floats through a kernel that only adds them.
  double values_per_second;
  /// Columns that a solver visits, however few the rows.
  double columns_per_second;
  /// Weights that the host decodes to floats.
  double decoded_per_second;
  double read_bytes_per_second;
  double write_bytes_per_second;
  /// From the other ranks of its node, from other nodes, and between a GPU and its host.
  double link_bytes_per_second;
  double network_bytes_per_second;
  double transfer_bytes_per_second;
};

struct RateKey {
  const char* name;
  double Rates::* rate;
};
[[nodiscard]] std::span<const RateKey> rate_keys();

/// Times products on this machine for a moment. Disks and networks are assumed.
[[nodiscard]] Rates measure_cpu_rates(int threads);
/// Assumed from the data sheet, for nodes of eight.
[[nodiscard]] Rates h100_rates(Precision precision);

/// Replaces the rates that a JSON file states. Throws `InputError`.
void read_rates(const Path& file, Rates& rates);

}  // namespace shardpress
