#include "device/cuda/gpu.h"

#include <fmt/format.h>

#include <array>
#include <cstdlib>

#include "base/error.h"
#include "device/cuda/check.h"
#include "device/cuda/kernels.h"

namespace shardpress::cuda {
namespace {

constexpr int kOldestGeneration = 8;

[[noreturn]] void refuse(const std::string& cause, const std::string& remedy) {
  throw InputError("GPU", cause, remedy + ", or use --device cpu");
}

std::string format_version(int version) {
  return fmt::format("{}.{}", version / 1000, version % 1000 / 10);
}

[[noreturn]] void refuse_driver() {
  int driver = 0;
  static_cast<void>(cudaDriverGetVersion(&driver));
  if (driver == 0) {
    refuse("no NVIDIA driver is loaded on this machine",
           "run on a node with a GPU and its driver (in a container, pass the GPU through)");
  }
  refuse(fmt::format("the NVIDIA driver supports CUDA {}, and this build needs {}",
                     format_version(driver), format_version(CUDART_VERSION)),
         fmt::format("update the driver, or build with CUDA Toolkit {}", format_version(driver)));
}

int count_gpus() {
  int count = 0;
  const cudaError_t status = cudaGetDeviceCount(&count);
  if (status == cudaErrorInsufficientDriver || status == cudaErrorStubLibrary) refuse_driver();
  if (status == cudaErrorNoDevice || (status == cudaSuccess && count == 0)) {
    const char* visible = std::getenv("CUDA_VISIBLE_DEVICES");
    refuse("CUDA finds no GPU" +
               (visible == nullptr ? "" : fmt::format("; CUDA_VISIBLE_DEVICES is '{}'", visible)),
           "ask for one, as with srun --gpus-per-node, or correct CUDA_VISIBLE_DEVICES");
  }
  if (status != cudaSuccess) {
    refuse(fmt::format("CUDA cannot start: {}", cudaGetErrorString(status)),
           "have the node's driver checked, beginning with nvidia-smi");
  }
  return count;
}

void check_usable(const cudaDeviceProp& properties) {
  const std::string card = fmt::format("{} has compute capability {}.{}", properties.name,
                                       properties.major, properties.minor);
  if (properties.major < kOldestGeneration) {
    refuse(card + ", and bfloat16 GEMMs need 8.0", "run on an Ampere or later card");
  }
  const cudaError_t status = probe_kernels();
  if (status == cudaErrorUnsupportedPtxVersion) refuse_driver();
  if (status == cudaErrorNoKernelImageForDevice || status == cudaErrorInvalidDeviceFunction) {
    refuse(card + ", for which this build has no code",
           fmt::format("build with -DCMAKE_CUDA_ARCHITECTURES={}{}", properties.major,
                       properties.minor));
  }
  check(status, "loading the kernels");
  if (properties.memoryPoolsSupported == 0) {
    refuse(fmt::format("{} has no memory pools, as with some virtual GPUs", properties.name),
           "have unified memory enabled for it");
  }
}

cudaDeviceProp properties_of(int index) {
  cudaDeviceProp properties{};
  check(cudaGetDeviceProperties(&properties, index), "asking for the GPU's properties");
  return properties;
}

std::string uuid_of(const cudaDeviceProp& properties) {
  std::string text;
  for (const char byte : properties.uuid.bytes)
    text += fmt::format("{:02x}", static_cast<unsigned char>(byte));
  return text;
}

}  // namespace

std::vector<std::string> list_gpus() {
  std::vector<std::string> uuids(count_gpus());
  for (int index = 0; index < std::ssize(uuids); ++index)
    uuids[index] = uuid_of(properties_of(index));
  return uuids;
}

Gpu take_gpu(int index) {
  const cudaError_t status = cudaSetDevice(index);
  if (status == cudaErrorDevicesUnavailable) {
    refuse(fmt::format("GPU {} admits one process only, and has it already", index),
           "run no more ranks on a node than it has free GPUs");
  }
  check(status, "opening the GPU");
  const cudaDeviceProp properties = properties_of(index);
  check_usable(properties);

  std::array<char, 32> address{};
  check(cudaDeviceGetPCIBusId(address.data(), address.size(), index), "asking for a PCI address");
  return {.index = index,
          .visible = count_gpus(),
          .name = properties.name,
          .generation = properties.major,
          .multiprocessors = properties.multiProcessorCount,
          .pci_address = address.data(),
          .uuid = uuid_of(properties)};
}

std::string describe_runtime() {
  // Without a driver, some runtimes do not report their version.
  int version = 0;
  if (cudaRuntimeGetVersion(&version) != cudaSuccess) version = CUDART_VERSION;
  return "runtime " + format_version(version);
}

Index free_bytes() {
  std::size_t free = 0;
  std::size_t total = 0;
  check(cudaMemGetInfo(&free, &total), "asking for the GPU's free memory");
  return static_cast<Index>(free);
}

}  // namespace shardpress::cuda
