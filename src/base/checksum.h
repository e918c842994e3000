#pragma once

#include <cstddef>
#include <cstdint>
#include <memory>
#include <span>
#include <string>
#include <string_view>

struct XXH3_state_s;

namespace shardpress {

/// A running 128-bit XXH3 hash: what `xxhsum -H2` prints.
class Checksum {
 public:
  Checksum();
  void add(std::span<const std::byte> bytes);
  [[nodiscard]] std::string hex() const;

 private:
  struct Free {
    void operator()(XXH3_state_s* state) const noexcept;
  };
  std::unique_ptr<XXH3_state_s, Free> state_;
};

[[nodiscard]] std::string checksum_of_text(std::string_view text);
/// The 64-bit XXH3 hash of the bytes.
[[nodiscard]] std::uint64_t seeded_hash(std::span<const std::byte> bytes, std::uint64_t seed);

}  // namespace shardpress
