#include <algorithm>
#include <array>

#include "emulation/core/context.h"

namespace {

struct Wording {
  cudaError_t error;
  const char* name;
  const char* text;
};

// The names and texts of the errors that the emulation can return.
constexpr auto kWordings = std::to_array<Wording>({
    {cudaSuccess, "cudaSuccess", "no error"},
    {cudaErrorMemoryAllocation, "cudaErrorMemoryAllocation", "out of memory"},
    {cudaErrorInsufficientDriver, "cudaErrorInsufficientDriver",
     "CUDA driver version is insufficient for CUDA runtime version"},
    {cudaErrorNoDevice, "cudaErrorNoDevice", "no CUDA-capable device is detected"},
    {cudaErrorInvalidDevice, "cudaErrorInvalidDevice", "invalid device ordinal"},
    {cudaErrorNoKernelImageForDevice, "cudaErrorNoKernelImageForDevice",
     "no kernel image is available for execution on the device"},
    {cudaErrorNotReady, "cudaErrorNotReady", "device not ready"},
    {cudaErrorIllegalAddress, "cudaErrorIllegalAddress",
     "an illegal memory access was encountered"},
});

Wording wording_of(cudaError_t error) {
  const auto found = std::ranges::find(kWordings, error, &Wording::error);
  constexpr const char* kUnknown = "unrecognized error code";
  return found == kWordings.end() ? Wording{error, kUnknown, kUnknown} : *found;
}

}  // namespace

const char* cudaGetErrorName(cudaError_t error) { return wording_of(error).name; }
const char* cudaGetErrorString(cudaError_t error) { return wording_of(error).text; }

cudaError_t cudaPeekAtLastError() {
  using namespace emulation;
  if (driver_status() != cudaSuccess) return driver_status();
  return sticky_error() == cudaSuccess ? last_error() : sticky_error();
}

cudaError_t cudaGetLastError() {
  const cudaError_t error = cudaPeekAtLastError();
  emulation::last_error() = cudaSuccess;
  return error;
}
