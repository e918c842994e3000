#include "device/cuda/cholesky.h"

#include <fmt/format.h>

#include "device/buffer.h"
#include "device/cuda/deadline.h"
#include "device/cuda/kernels.h"

namespace shardpress::cuda {
namespace {

// cuSOLVER reads a row-major matrix as its transpose, so this mode takes our upper triangle. On an
// H100 it is over three times as fast as the other, with the mirroring counted.
constexpr cublasFillMode_t kTriangle = CUBLAS_FILL_MODE_LOWER;

void check_solver(cusolverStatus_t status, const char* what) {
  if (status == CUSOLVER_STATUS_SUCCESS) return;
  if (status == CUSOLVER_STATUS_ALLOC_FAILED) fail_for_memory(fmt::format("ran out in {}", what));
  check_earlier_work();
  fail(what, fmt::format("cusolverStatus_t {}", static_cast<int>(status)));
}

}  // namespace

Cholesky::Cholesky(Backend& device, const GemmQueue& queues) : device_(device), queues_(queues) {
  constexpr const char* kWhat = "starting cuSOLVER";
  for (Index queue = 0; queue < queues.size(); ++queue) {
    Solver& solver = solvers_.emplace_back();
    cusolverDnHandle_t handle = nullptr;
    check_solver(cusolverDnCreate(&handle), kWhat);
    solver.handle.reset(handle);
    check_solver(cusolverDnSetStream(handle, queues.stream(queue)), kWhat);
    cusolverDnParams_t parameters = nullptr;
    check_solver(cusolverDnCreateParams(&parameters), kWhat);
    solver.parameters.reset(parameters);
  }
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
  const Solver& solver = solvers_.front();
  check_solver(cusolverDnXpotrf_bufferSize(solver.handle.get(), solver.parameters.get(), kTriangle,
                                           matrix.rows, CUDA_R_32F, matrix.data, matrix.stride,
                                           CUDA_R_32F, &bytes.on_device, &bytes.on_host),
               "sizing cuSOLVER's workspace");
  return bytes;
}

Index Cholesky::device_bytes(Index size) const {
  return static_cast<Index>(workspace_for({nullptr, size, size, padded_stride(size)}).on_device);
}

void Cholesky::factor(std::span<const Factorization> problems) {
  std::vector<Buffer<std::byte>> workspaces;
  for (const Factorization& problem : problems) {
    const Workspace bytes = workspace_for(problem.matrix);
    workspaces.emplace_back(device_, static_cast<Index>(bytes.on_device));
    if (bytes.on_host <= solvers_.front().host_workspace.size()) continue;
    queues_.main().wait();  // An earlier factorization may still use the old workspace.
    for (Solver& solver : solvers_) solver.host_workspace.resize(bytes.on_host);
  }
  queues_.spread(std::ssize(problems), [&](Index i, const Blas& blas) {
    const auto& [matrix, failed] = problems[i];
    Solver& solver = solvers_[i % queues_.size()];
    mirror(matrix, Triangle::kLower, blas.stream());
    const DeviceCall call;
    // A bad argument fails the call itself, so `failed` only ever names a minor that is not
    // positive.
    check_solver(
        cusolverDnXpotrf(solver.handle.get(), solver.parameters.get(), kTriangle, matrix.rows,
                         CUDA_R_32F, matrix.data, matrix.stride, CUDA_R_32F, workspaces[i].data(),
                         workspaces[i].size(), solver.host_workspace.data(),
                         solver.host_workspace.size(), failed),
        "cuSOLVER's Cholesky factorization");
    mirror(matrix, Triangle::kUpper, blas.stream());
  });
}

}  // namespace shardpress::cuda
