// Preloaded into the program, this counts and spoils its calls on files.
//
//   IO_LOG=FILE
//     appends "pid path offset bytes" for each read of a file of weights
//   IO_FAULT="CALL KIND N M [PART]"
//     spoils M calls from the Nth on. CALL is pread, pwrite, fsync, close or rename, or several
//     with commas between. KIND is an errno value, "short" (half the bytes) or "end" (none); or
//     what comes before the call: "kill", "stop" (SIGSTOP), "warn" (SIGUSR1), "slow" or "hang".
//     With PART, the calls are on any path that has it, and each fault is announced. Without, they
//     read files of weights, or write those that are not yet committed.
//   IO_FAULT_RANK=R
//     spoils the calls of that rank only
//   IO_HOLDS=FOLDER
//     holds a thread that reads PATH, or renames a file to it, while FOLDER/RESTARTS/PATH exists,
//     and writes into that file to say so. RESTARTS is Slurm's count for the job, or 0.

#include <dlfcn.h>
#include <fcntl.h>
#include <unistd.h>

#include <atomic>
#include <cerrno>
#include <chrono>
#include <csignal>
#include <cstdio>
#include <cstdlib>
#include <filesystem>
#include <fstream>
#include <map>
#include <sstream>
#include <string>
#include <thread>

namespace {

struct Fault {
  std::string calls;
  std::string kind;
  long first = 0;
  long count = 0;
  std::string part;
};

std::string variable(const char* name, const std::string& unset = "") {
  const char* value = std::getenv(name);
  return value == nullptr ? unset : value;
}

Fault wanted_fault() {
  const std::string rank = variable("PMIX_RANK", "0");
  std::istringstream words(variable("IO_FAULT_RANK", rank) == rank ? variable("IO_FAULT") : "");
  Fault fault;
  words >> fault.calls >> fault.kind >> fault.first >> fault.count >> fault.part;
  return fault;
}

std::string path_of(int descriptor) {
  std::error_code error;
  return std::filesystem::read_symlink("/proc/self/fd/" + std::to_string(descriptor), error);
}

void wait_while_held(const std::string& path) {
  const std::string holds = variable("IO_HOLDS");
  if (holds.empty()) return;
  std::error_code error;
  const std::string marker = holds + "/" + variable("SLURM_RESTART_COUNT", "0") +
                             std::filesystem::weakly_canonical(path, error).string();
  // Opening for input too fails where there is no marker, instead of making one.
  if (!(std::fstream(marker, std::ios::in | std::ios::out) << "held" << std::flush)) return;
  while (std::filesystem::exists(marker, error))
    std::this_thread::sleep_for(std::chrono::milliseconds(10));
}

// Whether the kind is one that leaves the call itself alone.
bool precede_call(const std::string& kind) {
  const std::map<std::string, int> signals{{"kill", SIGKILL}, {"stop", SIGSTOP}, {"warn", SIGUSR1}};
  if (signals.contains(kind)) return std::raise(signals.at(kind)) == 0;
  if (kind != "slow" && kind != "hang") return false;
  std::this_thread::sleep_for(std::chrono::milliseconds(kind == "slow" ? 400 : 3'600'000));
  return true;
}

// The kind of fault that this call gets; empty for none.
std::string fault_for(const std::string& call, const std::string& path) {
  static std::atomic<long> calls = 0;
  const Fault fault = wanted_fault();
  const bool applies =
      fault.part.empty()
          ? path.ends_with(call == "pread" ? ".safetensors" : ".safetensors.incomplete")
          : path.find(fault.part) != std::string::npos;
  if (!applies || fault.calls.find(call) == std::string::npos) return {};
  const long number = ++calls;
  if (number < fault.first || number - fault.first >= fault.count) return {};
  if (!fault.part.empty()) std::fprintf(stderr, "fault in %s of %s\n", call.c_str(), path.c_str());
  return precede_call(fault.kind) ? "" : fault.kind;
}

template <class Transfer>
ssize_t transfer(const std::string& kind, size_t bytes, const Transfer& real) {
  if (kind.empty()) return real(bytes);
  if (kind == "short") return real((bytes + 1) / 2);
  if (kind == "end") return 0;
  errno = std::stoi(kind);
  return -1;
}

template <class Function>
Function* next(const char* name) {
  return reinterpret_cast<Function*>(::dlsym(RTLD_NEXT, name));
}

int finish(const char* call, int descriptor) {
  const std::string kind = fault_for(call, path_of(descriptor));
  const int result = next<int(int)>(call)(descriptor);
  if (kind.empty()) return result;
  errno = std::stoi(kind);
  return -1;
}

}  // namespace

// NOLINTBEGIN(readability-inconsistent-declaration-parameter-name)
extern "C" {

ssize_t pread(int descriptor, void* into, size_t bytes, off_t offset) {
  const char* log = std::getenv("IO_LOG");
  const std::string path = path_of(descriptor);
  if (log != nullptr &&
      (path.ends_with(".safetensors") || path.ends_with(".safetensors.incomplete"))) {
    std::ofstream(log, std::ios::app)
        << ::getpid() << ' ' << path << ' ' << offset << ' ' << bytes << '\n';
  }
  wait_while_held(path);
  return transfer(fault_for("pread", path), bytes, [&](size_t size) {
    return next<decltype(pread)>("pread")(descriptor, into, size, offset);
  });
}

ssize_t pwrite(int descriptor, const void* from, size_t bytes, off_t offset) {
  return transfer(fault_for("pwrite", path_of(descriptor)), bytes, [&](size_t size) {
    return next<decltype(pwrite)>("pwrite")(descriptor, from, size, offset);
  });
}

// HDF5 calls it by this name.
ssize_t pwrite64(int descriptor, const void* from, size_t bytes, off_t offset) {
  return pwrite(descriptor, from, bytes, offset);
}

int fsync(int descriptor) { return finish("fsync", descriptor); }

int close(int descriptor) {
  const bool only_reads = (::fcntl(descriptor, F_GETFL) & O_ACCMODE) == O_RDONLY;
  return only_reads ? next<decltype(close)>("close")(descriptor) : finish("close", descriptor);
}

int rename(const char* from, const char* to) noexcept {
  wait_while_held(to);
  const std::string kind = fault_for("rename", to);
  if (kind.empty()) return next<int(const char*, const char*)>("rename")(from, to);
  errno = std::stoi(kind);
  return -1;
}
}
// NOLINTEND(readability-inconsistent-declaration-parameter-name)
