#include "device/cuda/cholesky.h"

#include <fmt/core.h>

#include "device/buffer.h"

namespace shardpress::cuda {
namespace {

// cuSOLVER reads a row-major matrix as its transpose, whose upper triangle is our lower one.
constexpr cublasFillMode_t kTriangle = CUBLAS_FILL_MODE_UPPER;

void check_solver(cusolverStatus_t status, const char* what) {
  if (status == CUSOLVER_STATUS_SUCCESS) return;
  if (status == CUSOLVER_STATUS_ALLOC_FAILED) fail_for_memory(fmt::format("ran out in {}", what));
  check_earlier_work();
  fail(what, fmt::format("cusolverStatus_t {}", static_cast<int>(status)));
}

}  // namespace

Cholesky::Cholesky(Backend& device, const Queue& queue) : device_(device), queue_(queue) {
  constexpr const char* kWhat = "starting cuSOLVER";
  cusolverDnHandle_t handle = nullptr;
  check_solver(cusolverDnCreate(&handle), kWhat);
  handle_.reset(handle);
  check_solver(cusolverDnSetStream(handle, queue.get()), kWhat);
  cusolverDnParams_t parameters = nullptr;
  check_solver(cusolverDnCreateParams(&parameters), kWhat);
  parameters_.reset(parameters);
}

std::string Cholesky::describe() {
  const auto number = [](libraryPropertyType part) {
    int value = 0;
    check_solver(cusolverGetProperty(part, &value), "asking for cuSOLVER's version");
    return value;
  };
  return fmt::format("cuSOLVER {}.{}.{}", number(MAJOR_VERSION), number(MINOR_VERSION),
                     number(PATCH_LEVEL));
}

Cholesky::Workspace Cholesky::workspace_for(Matrix matrix) const {
  Workspace bytes;
  check_solver(cusolverDnXpotrf_bufferSize(handle_.get(), parameters_.get(), kTriangle, matrix.rows,
                                           CUDA_R_32F, matrix.data, matrix.stride, CUDA_R_32F,
                                           &bytes.on_device, &bytes.on_host),
               "sizing cuSOLVER's workspace");
  return bytes;
}

Index Cholesky::device_bytes(Index size) const {
  return static_cast<Index>(workspace_for({nullptr, size, size, padded_stride(size)}).on_device);
}

void Cholesky::factor(Matrix matrix, std::int32_t* failed) {
  const Workspace bytes = workspace_for(matrix);
  if (bytes.on_host > host_workspace_.size()) {
    queue_.wait();  // An earlier factorization may still use the old workspace.
    host_workspace_.resize(bytes.on_host);
  }
  const Buffer<std::byte> workspace(device_, static_cast<Index>(bytes.on_device));
  // A bad argument fails the call itself, so `failed` only ever names a minor that is not positive.
  check_solver(
      cusolverDnXpotrf(handle_.get(), parameters_.get(), kTriangle, matrix.rows, CUDA_R_32F,
                       matrix.data, matrix.stride, CUDA_R_32F, workspace.data(), bytes.on_device,
                       host_workspace_.data(), bytes.on_host, failed),
      "cuSOLVER's Cholesky factorization");
}

}  // namespace shardpress::cuda
