#include "emulation/core/allocation.h"

#include <sys/mman.h>
#include <unistd.h>

#include <algorithm>
#include <array>
#include <cstring>
#include <set>

#include "emulation/core/context.h"

namespace emulation {
namespace {

constexpr Index kAlignment = 256;
constexpr Index kGuardBytes = Index{1} << 18;
constexpr std::size_t kFreedAllocationsKept = 2048;
constexpr Index kFreedBytesKept = Index{1} << 40;
constexpr Index kPinnedBytesPoisoned = Index{1} << 22;  // Staging buffers are mostly left unused.
constexpr int kAnonymous = MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE;

// Margins hold signalling NaNs, so that even adding to one changes it.
constexpr auto kMargin = [] {
  std::array<unsigned char, kAlignment> margin{};
  for (std::size_t i = 0; i < margin.size(); ++i) margin[i] = i % 2 == 0 ? 0xA5 : 0xFF;
  return margin;
}();

struct Memory {
  std::map<const std::byte*, Allocation> by_reservation;
  std::set<const Allocation*> mapped;
  std::deque<const Allocation*> freed;
  Index freed_bytes = 0;
  bool open = false;
  // A protection key closes all pages at once and thread by thread. Not every processor has them.
  int key = settings().protection_keys ? ::pkey_alloc(0, PKEY_DISABLE_ACCESS) : -1;
};

Memory& memory() { return permanent<Memory>(); }

Index round_up(Index bytes, Index unit) { return (bytes + unit - 1) / unit * unit; }

// The pages begin with a whole margin or more, and end with what alignment leaves of another.
Index page_bytes_for(Index bytes) {
  static const Index page = ::sysconf(_SC_PAGESIZE);
  return round_up(kAlignment + bytes, page);
}

Region reservation_of(const Allocation& allocation) {
  if (allocation.is_adopted) return {allocation.start, allocation.bytes};
  const Region pages = allocation.pages();
  return {pages.start - kGuardBytes, pages.width + 2 * kGuardBytes};
}

void protect(const Region& pages, int access, int key = -1) {
  require(::pkey_mprotect(pages.start, pages.width, access, key) == 0,
          "the host cannot protect {} bytes", pages.width);
}

void set_open(bool open) {
  if (memory().open == open) return;
  memory().open = open;
  if (memory().key >= 0) {
    ::pkey_set(memory().key, open ? 0 : PKEY_DISABLE_ACCESS);
    return;
  }
  for (const Allocation* each : memory().mapped) {
    if (!each->pinned()) protect(each->pages(), open ? PROT_READ | PROT_WRITE : PROT_NONE);
  }
}

void forget_oldest_freed() {
  const Allocation& oldest = *memory().freed.front();
  const Region reservation = reservation_of(oldest);
  memory().freed_bytes -= oldest.bytes;
  memory().freed.pop_front();
  memory().by_reservation.erase(reservation.start);
  ::munmap(reservation.start, reservation.width);
}

}  // namespace

Allocation& Allocation::reserve(MemoryKind kind, Index bytes) {
  const Index pages = page_bytes_for(bytes);
  void* reservation = ::mmap(nullptr, pages + 2 * kGuardBytes, PROT_NONE, kAnonymous, -1, 0);
  require(reservation != MAP_FAILED, "the host has no addresses for {} bytes", bytes);
  Allocation& allocation = memory().by_reservation[bytes_at(reservation)];
  allocation.kind = kind;
  allocation.start = bytes_at(reservation) + kGuardBytes + pages - round_up(bytes, kAlignment);
  allocation.bytes = bytes;
  allocation.device = current_device();
  return allocation;
}

Allocation& Allocation::adopt(void* start, Index bytes) {
  require(allocation_near(start) == nullptr, "cudaHostRegister was given memory that CUDA has");
  Allocation& allocation = memory().by_reservation[bytes_at(start)];
  allocation.kind = MemoryKind::kPinned;
  allocation.start = bytes_at(start);
  allocation.bytes = bytes;
  allocation.is_adopted = true;
  std::memset(start, kPoison, std::min(bytes, kPinnedBytesPoisoned));
  return allocation;
}

void Allocation::disown() const {
  memory().by_reservation.erase(memory().by_reservation.find(start));
}

Region Allocation::pages() const {
  const Index size = page_bytes_for(bytes);
  return {start + round_up(bytes, kAlignment) - size, size};
}

bool Allocation::is_mapped() const { return memory().mapped.contains(this); }

void Allocation::map() {
  if (settings().dry_run && !pinned()) return;
  if (!pinned()) open_device_memory();
  protect(pages(), PROT_READ | PROT_WRITE, pinned() ? -1 : memory().key);
  memory().mapped.insert(this);
  std::memset(start, kPoison, pinned() ? std::min(bytes, kPinnedBytesPoisoned) : bytes);
  std::memcpy(start - kAlignment, kMargin.data(), kAlignment);
  std::memcpy(start + bytes, kMargin.data(), round_up(bytes, kAlignment) - bytes);
}

void Allocation::unmap() {
  if (pinned()) check_margins("");
  require(
      ::mmap(pages().start, pages().width, PROT_NONE, kAnonymous | MAP_FIXED, -1, 0) != MAP_FAILED,
      "the host cannot release {} bytes", bytes);
  memory().mapped.erase(this);
  while (memory().freed.size() >= kFreedAllocationsKept || memory().freed_bytes > kFreedBytesKept) {
    forget_oldest_freed();
  }
  memory().freed.push_back(this);
  memory().freed_bytes += bytes;
}

void Allocation::use_on(Stream& stream, std::string_view call) {
  require(!retired_, "{} uses an allocation of {} bytes after it was freed", call, bytes);
  if (!stream.follows(created)) {
    fault("{} on stream {} does not wait for stream {} to allocate its {} bytes", call, stream.id,
          created.stream->id, bytes);
  }
  last_uses_[&stream] = stream.end().count + 1;
}

void Allocation::retire(const Stream* stream, std::string_view call) {
  require(!retired_, "{} frees an allocation of {} bytes twice", call, bytes);
  retired_ = true;
  if (created.stream != nullptr) last_uses_.emplace(created.stream, created.count);
  for (const auto& [user, count] : last_uses_) {
    const Point use{user, count};
    require(stream != nullptr ? stream->follows(use) : host_history().includes(use),
            "{} does not wait for stream {}, which may still use its {} bytes", call, user->id,
            bytes);
  }
}

void Allocation::check_margins(std::string_view kernel) const {
  const bool before = std::memcmp(start - kAlignment, kMargin.data(), kAlignment) != 0;
  const bool after =
      std::memcmp(start + bytes, kMargin.data(), round_up(bytes, kAlignment) - bytes) != 0;
  require(!before && !after, "{}{} wrote out of bounds, just {} an allocation of {} bytes",
          kernel.empty() ? "the host" : "kernel ", kernel, before ? "before" : "after", bytes);
}

std::string Allocation::describe(const void* address) const {
  return fmt::format("byte {} of an allocation of {} bytes", bytes_at(address) - start, bytes);
}

Allocation* allocation_near(const void* address) {
  auto found = memory().by_reservation.upper_bound(bytes_at(address));
  if (found == memory().by_reservation.begin()) return nullptr;
  Allocation& allocation = (--found)->second;
  const Region reservation = reservation_of(allocation);
  return bytes_at(address) < reservation.start + reservation.width ? &allocation : nullptr;
}

void use_memory(Stream& stream, const Region& region, std::string_view what) {
  if (region.empty()) return;
  Allocation* allocation = allocation_near(region.start);
  require(allocation != nullptr, "{} is in no allocation", what);
  const Index offset = region.start - allocation->start;
  require(offset >= 0 && region.extent() >= 0 && region.extent() <= allocation->bytes - offset,
          "{} is out of bounds: it spans {} bytes from byte {} of an allocation of {} bytes", what,
          region.extent(), offset, allocation->bytes);
  allocation->use_on(stream, what);
}

void use_device_memory(Stream& stream, const Region& region, Index alignment,
                       std::string_view what) {
  if (region.empty()) return;
  require(is_device_memory(region.start), "{} is not in device memory", what);
  require(reinterpret_cast<std::uintptr_t>(region.start) % alignment == 0,
          "{} is not aligned to {} bytes", what, alignment);
  use_memory(stream, region, what);
}

bool is_device_memory(const void* address) {
  const Allocation* allocation = allocation_near(address);
  return allocation != nullptr && !allocation->pinned();
}

void open_device_memory() { set_open(true); }
void close_device_memory() { set_open(!settings().closes_memory); }

void check_all_margins(std::string_view kernel) {
  for (const Allocation* each : memory().mapped) {
    if (!each->pinned()) each->check_margins(kernel);
  }
}

}  // namespace emulation
