#pragma once

#include <cstddef>

#include "emulation/core/settings.h"

namespace emulation {

/// `lines` runs of `width` bytes whose starts lie `pitch` bytes apart, where `pitch >= width`.
struct Region {
  std::byte* start = nullptr;
  Index width = 0;
  Index lines = 1;
  Index pitch = width;

  [[nodiscard]] bool empty() const { return width == 0 || lines == 0; }
  /// The bytes from the region's first to its last, gaps included.
  [[nodiscard]] Index extent() const { return empty() ? 0 : (lines - 1) * pitch + width; }
  [[nodiscard]] std::byte* line(Index index) const { return start + index * pitch; }
};

[[nodiscard]] inline std::byte* bytes_at(const void* address) {
  return static_cast<std::byte*>(const_cast<void*>(address));
}

/// Whether two regions share a byte. Regions that only interleave do not.
[[nodiscard]] bool overlap(const Region& first, const Region& second);

}  // namespace emulation
