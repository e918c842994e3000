// Runs one check on ranks of which the last gets one bit of every product wrong, and prints it.

#include <fmt/format.h>

#include "selftest/selftest.h"
#include "support/relay.h"

namespace shardpress {
namespace {

struct OneBitOff : CpuRelay {
  using CpuRelay::CpuRelay;
  void gemm(std::span<const Gemm> gemms) override {
    Relay::gemm(gemms);
    for (const Gemm& product : gemms) flip_last_bit(product.c.at(2, 5));
  }
};

void probe(const std::string& name) {
  const Cluster cluster = Cluster::join();
  CpuRelay sound(cluster);
  OneBitOff faulty(cluster);
  Backend& device = cluster.rank() + 1 == cluster.size() ? faulty : sound;
  Log log(false);
  const selftest::Results results =
      selftest::run({cluster, device}, {.quick = true, .only = name}, log);
  if (!cluster.is_root()) return;
  for (const selftest::Outcome& check : results.checks) {
    fmt::print("{} {}\n", check.passed ? "ok" : "FAILED", check.detail);
  }
}

}  // namespace
}  // namespace shardpress

int main(int argc, char** argv) try {
  shardpress::probe(argc > 1 ? argv[1] : "");
  return 0;
} catch (const std::exception& error) {
  std::fputs(error.what(), stderr);
  return 1;
}
