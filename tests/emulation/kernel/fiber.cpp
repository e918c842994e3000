#include "emulation/kernel/fiber.h"

#include <sys/mman.h>
#include <ucontext.h>

#include <utility>

#include "emulation/core/region.h"
#include "emulation/core/report.h"

namespace emulation {
namespace {

constexpr Index kStackBytes = Index{1} << 18;
constexpr Index kStackGuardBytes = Index{1} << 16;

}  // namespace

Fiber::Fiber(void (*entry)()) : entry_(entry) {}

// The compiler's builtin jumps, unlike swapcontext, leave the signal mask alone. GCC requires that
// the setjmp and the longjmp stay in different functions.
[[gnu::noinline]] void Fiber::switch_to(Fiber& next) {
  if (__builtin_setjmp(registers_.data()) == 0) next.resume();
}

[[gnu::noinline]] void Fiber::resume() {
  if (entry_ != nullptr) start();
  __builtin_longjmp(registers_.data(), 1);
}

[[gnu::noinline]] void Fiber::start() {
  void* memory = ::mmap(nullptr, kStackGuardBytes + kStackBytes, PROT_READ | PROT_WRITE,
                        MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0);
  require(memory != MAP_FAILED && ::mprotect(memory, kStackGuardBytes, PROT_NONE) == 0,
          "the host has no memory for a thread's stack");
  // Stacks that all ended alike would compete for the same few cache sets.
  static Index started = 0;
  const Index stagger = ++started % 64 * 320;

  ucontext_t context;
  ::getcontext(&context);
  context.uc_stack.ss_sp = bytes_at(memory) + kStackGuardBytes;
  context.uc_stack.ss_size = kStackBytes - stagger;
  context.uc_link = nullptr;
  ::makecontext(&context, std::exchange(entry_, nullptr), 0);
  ::setcontext(&context);
  fault("the host cannot switch stacks");
}

}  // namespace emulation
