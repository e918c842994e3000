#include "device/gpu_evidence.h"

#include <fcntl.h>

#include <cstdlib>
#include <fstream>
#include <optional>
#include <vector>

namespace shardpress {
namespace {

std::optional<std::string> variable_text(const char* name) {
  const char* value = std::getenv(name);
  return value == nullptr ? std::nullopt : std::optional<std::string>(value);
}

std::vector<Path> entries_of(const Path& folder) {
  std::error_code ignored;
  std::vector<Path> entries;
  for (const auto& entry : std::filesystem::directory_iterator(folder, ignored)) {
    entries.push_back(entry.path());
  }
  std::ranges::sort(entries);
  return entries;
}

std::string first_word_of(const Path& file) {
  std::string word;
  std::ifstream(file) >> word;
  return word;
}

// Lists /dev/nvidia0 and so on, but not /dev/nvidiactl.
std::vector<Path> device_files(const Path& root) {
  constexpr std::string_view kPrefix = "nvidia";
  std::vector<Path> files = entries_of(root / "dev");
  std::erase_if(files, [&](const Path& file) {
    const std::string name = file.filename();
    return !name.starts_with(kPrefix) || name == kPrefix ||
           name.find_first_not_of("0123456789", kPrefix.size()) != std::string::npos;
  });
  return files;
}

bool can_open(const Path& file) {
  return Descriptor(::open(file.c_str(), O_RDONLY | O_CLOEXEC)).get() >= 0;
}

std::optional<GpuEvidence> from_environment() {
  const std::optional<std::string> visible = variable_text("CUDA_VISIBLE_DEVICES");
  // Older versions of Slurm say "NoDevFiles" to a job without GPUs.
  if (visible && (visible->empty() || visible->starts_with('-') || visible == "NoDevFiles")) {
    return {{false, "CUDA_VISIBLE_DEVICES hides every GPU"}};
  }
  const bool counted = variable_text("SLURM_GPUS_ON_NODE").value_or("0") != "0";
  if (counted || variable_text("SLURM_STEP_GPUS") || variable_text("SLURM_JOB_GPUS")) {
    return {{true, "Slurm gave this job GPUs"}};
  }
  if (visible) return {{true, "CUDA_VISIBLE_DEVICES is " + *visible}};
  return std::nullopt;
}

}  // namespace

GpuEvidence find_gpu_evidence(const Path& root) {
  if (const std::optional<GpuEvidence> evidence = from_environment()) return *evidence;

  const std::vector<Path> files = device_files(root);
  // Slurm shuts a job out of the GPUs that it did not ask for.
  if (variable_text("SLURM_JOB_ID") && std::ranges::none_of(files, can_open)) {
    return {false, "this Slurm job has no GPU"};
  }
  if (!files.empty()) return {true, "there is a /dev/" + files.front().filename().string()};
  std::error_code ignored;
  if (std::filesystem::exists(root / "usr/lib/wsl/lib/nvidia-smi", ignored)) {
    return {true, "Windows shares an NVIDIA GPU with this system"};
  }
  for (const Path& device : entries_of(root / "sys/bus/pci/devices")) {
    const bool is_display = first_word_of(device / "class").starts_with("0x03");
    if (is_display && first_word_of(device / "vendor") == "0x10de") {
      return {true, "there is an NVIDIA GPU at PCI address " + device.filename().string()};
    }
  }
  return {false, "this machine has no NVIDIA GPU"};
}

}  // namespace shardpress
