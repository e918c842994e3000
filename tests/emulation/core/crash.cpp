#include "emulation/core/crash.h"

#include <execinfo.h>
#include <unistd.h>

#include <array>
#include <csignal>

#include "emulation/core/allocation.h"
#include "emulation/core/report.h"

namespace emulation {
namespace {

std::array<struct sigaction, NSIG> former_actions;

void print_callers() {
  std::array<void*, 16> callers{};
  ::backtrace_symbols_fd(callers.data(), ::backtrace(callers.data(), callers.size()),
                         STDERR_FILENO);
}

[[noreturn]] void blame_kernel(int signal, const void* address, const Allocation* near) {
  const std::string_view kernel = running_kernel();
  require(signal != SIGFPE, "kernel {} divided an integer by zero", kernel);
  require(signal == SIGSEGV, "kernel {} made a misaligned access, or trapped", kernel);
  require(near != nullptr, "kernel {} touched {}, which is in no allocation", kernel, address);
  fault("kernel {} touched memory {}: {}", kernel,
        near->is_mapped() ? "out of bounds" : "outside its lifetime", near->describe(address));
}

void on_signal(int signal, siginfo_t* info, void* /*context*/) {
  const Allocation* near = signal == SIGSEGV ? allocation_near(info->si_addr) : nullptr;
  if (!running_kernel().empty()) blame_kernel(signal, info->si_addr, near);
  if (near != nullptr) {
    print_callers();
    fault("the host touched {}: {}",
          near->pinned() ? "pinned memory that is freed or out of bounds" : "device memory",
          near->describe(info->si_addr));
  }
  ::sigaction(signal, &former_actions[signal], nullptr);
  ::raise(signal);
}

}  // namespace

void catch_crashes() {
  // The signal handler needs its own stack, since a kernel may have overflowed the thread's.
  static std::array<std::byte, 1 << 17> memory;
  const stack_t stack{.ss_sp = memory.data(), .ss_flags = 0, .ss_size = memory.size()};
  ::sigaltstack(&stack, nullptr);

  struct sigaction action{};
  action.sa_sigaction = on_signal;
  action.sa_flags = SA_SIGINFO | SA_ONSTACK;
  for (const int signal : {SIGSEGV, SIGILL, SIGTRAP, SIGFPE}) {
    ::sigaction(signal, &action, &former_actions[signal]);
  }
}

std::string_view& running_kernel() {
  thread_local std::string_view name;
  return name;
}

}  // namespace emulation
