#pragma once

// Device and pinned memory: poisoned, set between margins and guard pages, and tracked in time.

#include <cstddef>
#include <map>
#include <string>
#include <string_view>

#include "emulation/core/region.h"
#include "emulation/core/scheduler.h"

namespace emulation {

/// Memory filled with this byte holds NaN in every floating-point format, and -1 in integers.
constexpr int kPoison = 0xFF;

enum class MemoryKind { kDevice, kPool, kPinned };

class Allocation {
 public:
  /// Reserves addresses, aligned to 256 bytes and no more. They are unusable until `map`.
  [[nodiscard]] static Allocation& reserve(MemoryKind kind, Index bytes);
  void map();
  /// Takes the program's own pages as pinned memory, without margins or guard pages.
  [[nodiscard]] static Allocation& adopt(void* start, Index bytes);
  /// Hands adopted pages back, and destroys this object.
  void disown() const;
  /// The addresses stay unusable for a long while, and then this object is destroyed.
  void unmap();

  /// Records a use by the stream's next operation. Faults if the memory may not exist by then.
  void use_on(Stream& stream, std::string_view call);
  /// Records the call that frees the memory, on a stream or at once. Faults if it may be in use.
  void retire(const Stream* stream, std::string_view call);
  /// Faults if the bytes just outside the allocation have changed.
  void check_margins(std::string_view kernel) const;

  [[nodiscard]] bool pinned() const { return kind == MemoryKind::kPinned; }
  [[nodiscard]] bool is_mapped() const;
  /// The pages that hold the allocation and its margins.
  [[nodiscard]] Region pages() const;
  /// Locates an address for messages, as in "byte 1024 of an allocation of 1000 bytes".
  [[nodiscard]] std::string describe(const void* address) const;

  MemoryKind kind = MemoryKind::kDevice;
  std::byte* start = nullptr;
  Index bytes = 0;
  int device = 0;
  bool is_adopted = false;
  Point created;
  /// The last use of each library workspace within the allocation.
  std::map<const std::byte*, Point> workspace_uses;

 private:
  bool retired_ = false;
  std::map<Stream*, Index> last_uses_;
};

/// The allocation, live or lately freed, that holds the address or has it in its guard pages.
[[nodiscard]] Allocation* allocation_near(const void* address);

/// `use_on` for the allocation that holds all of the region. Faults if there is none.
void use_memory(Stream& stream, const Region& region, std::string_view what);
/// `use_memory` for a region that must also be on the device and aligned.
void use_device_memory(Stream& stream, const Region& region, Index alignment,
                       std::string_view what);
[[nodiscard]] bool is_device_memory(const void* address);

/// Device memory is accessible only between these calls, which may be repeated.
void open_device_memory();
void close_device_memory();

void check_all_margins(std::string_view kernel);

}  // namespace emulation
