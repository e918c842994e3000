#include "device/cuda/blas.h"

#include <fmt/format.h>

#include <array>

#include "device/cuda/deadline.h"

namespace shardpress::cuda {
namespace {

// The fastest tensor-core kernels take only rows that are multiples of 16 bytes long.
constexpr Index kBfloat16Step = 8;
// From cuBLAS 12.6.3 to 13.7, split-K can be wrong where the splits do not divide the depth.
constexpr Index kDepthStep = 128;
// Some releases fail on an operand that spans this many values.
constexpr Index kWidestSpan = Index{1} << 31;
constexpr const char* kGemmCall = "a cuBLAS GEMM";

void check_blas(cublasStatus_t status, const char* what) {
  if (status == CUBLAS_STATUS_SUCCESS) return;
  if (status == CUBLAS_STATUS_ALLOC_FAILED) fail_for_memory(fmt::format("ran out in {}", what));
  check_earlier_work();
  fail(what, cublasGetStatusString(status));
}

// cuBLAS reads a row-major matrix as its transpose, so it is asked for c' = b' * a'.
struct Call {
  explicit Call(const Gemm& problem)
      : first_operation(problem.transpose_b ? CUBLAS_OP_T : CUBLAS_OP_N),
        second_operation(problem.transpose_a ? CUBLAS_OP_T : CUBLAS_OP_N),
        m(as_int(problem.c.columns, kGemmCall)),
        n(as_int(problem.c.rows, kGemmCall)),
        k(as_int(problem.transpose_a ? problem.a.rows : problem.a.columns, kGemmCall)),
        first_stride(as_int(problem.b.stride, kGemmCall)),
        second_stride(as_int(problem.a.stride, kGemmCall)),
        result_stride(as_int(problem.c.stride, kGemmCall)),
        first_type(type_of(problem.b)),
        second_type(type_of(problem.a)) {}

  static cudaDataType type_of(const Operand& operand) {
    return operand.precision == Precision::kFloat32 ? CUDA_R_32F : CUDA_R_16BF;
  }

  cublasOperation_t first_operation;
  cublasOperation_t second_operation;
  int m;
  int n;
  int k;
  int first_stride;
  int second_stride;
  int result_stride;
  cudaDataType first_type;
  cudaDataType second_type;
};

enum class Axis : std::uint8_t { kRows, kColumns, kDepth };

Index size_along(const Gemm& problem, Axis axis) {
  if (axis == Axis::kDepth) return problem.transpose_a ? problem.a.rows : problem.a.columns;
  return axis == Axis::kRows ? problem.c.rows : problem.c.columns;
}

Gemm part_of(Gemm whole, Axis axis, Range range) {
  const auto narrow = [&](Operand& operand, bool by_rows) {
    operand = by_rows ? operand.row_range(range) : operand.column_range(range);
  };
  if (axis != Axis::kColumns) narrow(whole.a, (axis == Axis::kDepth) == whole.transpose_a);
  if (axis != Axis::kRows) narrow(whole.b, (axis == Axis::kDepth) != whole.transpose_b);
  if (axis == Axis::kRows) whole.c = whole.c.row_range(range);
  if (axis == Axis::kColumns) whole.c = whole.c.column_range(range);
  if (axis == Axis::kDepth && range.begin > 0) whole.beta = 1;
  return whole;
}

/// Where a GEMM must be cut in two, if anywhere.
std::optional<std::pair<Axis, Index>> find_cut(const Gemm& problem) {
  // The token count can be anything, and is a result's columns or a Hessian's depth.
  const Index column_step = problem.a.precision == Precision::kFloat32 ? 1 : kBfloat16Step;
  for (const auto& [axis, step] :
       {std::pair{Axis::kColumns, column_step}, {Axis::kDepth, kDepthStep}}) {
    const Index size = size_along(problem, axis);
    if (size > step && size % step != 0) return {{axis, size / step * step}};
  }
  for (const auto& [operand, axis] :
       {std::pair{problem.a, problem.transpose_a ? Axis::kDepth : Axis::kRows},
        {problem.b, problem.transpose_b ? Axis::kColumns : Axis::kDepth},
        {problem.c, Axis::kRows}}) {
    if (operand.rows > kDepthStep && operand.rows * operand.stride >= kWidestSpan)
      return {{axis, round_up(operand.rows / 2, kDepthStep)}};
  }
  return std::nullopt;
}

std::array<int, 3> blas_version() {
  const auto number = [](libraryPropertyType part) {
    int value = 0;
    check_blas(cublasGetProperty(part, &value), "asking for cuBLAS's version");
    return value;
  };
  return {number(MAJOR_VERSION), number(MINOR_VERSION), number(PATCH_LEVEL)};
}

}  // namespace

Blas::Blas(const Queue& queue, Buffer<std::byte> workspace)
    : stream_(queue.get()), workspace_(std::move(workspace)) {
  constexpr const char* kWhat = "starting cuBLAS";
  cublasHandle_t handle = nullptr;
  check_blas(cublasCreate(&handle), kWhat);
  handle_.reset(handle);
  // Setting the stream resets the workspace, so it comes first.
  check_blas(cublasSetStream(handle, queue.get()), kWhat);
  check_blas(cublasSetWorkspace(handle, workspace_.data(), workspace_.size()), kWhat);
  // The default mode, with this added, keeps float32 operands out of TF32 and all sums in float32.
  check_blas(cublasSetMathMode(handle, CUBLAS_MATH_DISALLOW_REDUCED_PRECISION_REDUCTION), kWhat);
}

std::string Blas::describe() {
  const auto [major, minor, patch] = blas_version();
  return fmt::format("cuBLAS {}.{}.{}", major, minor, patch);
}

// In these releases, a GEMM can be silently wrong beside another that uses tensor memory.
bool Blas::may_overlap(int generation) {
  const std::array version = blas_version();
  return (generation != 10 && generation != 11) || version < std::array{12, 8, 0} ||
         version >= std::array{13, 3, 0};
}

void Blas::gemm(const Gemm& problem, const std::optional<Repeats>& repeats) const {
  if (const auto cut = find_cut(problem)) {
    const auto [axis, place] = *cut;
    gemm(part_of(problem, axis, {0, place}), repeats);
    return gemm(part_of(problem, axis, {place, size_along(problem, axis)}), repeats);
  }
  if (problem.c.rows == 0 || problem.c.columns == 0) return;
  const DeviceCall call;
  repeats ? call_once(problem, *repeats) : call_once(problem);
}

void Blas::call_once(const Gemm& problem) const {
  const Call call(problem);
  check_blas(cublasGemmEx(handle_.get(), call.first_operation, call.second_operation, call.m,
                          call.n, call.k, &problem.alpha, problem.b.data, call.first_type,
                          call.first_stride, problem.a.data, call.second_type, call.second_stride,
                          &problem.beta, problem.c.data, CUDA_R_32F, call.result_stride,
                          CUBLAS_COMPUTE_32F, CUBLAS_GEMM_DEFAULT),
             kGemmCall);
}

void Blas::call_once(const Gemm& first, Repeats repeats) const {
  const Call call(first);
  check_blas(cublasGemmStridedBatchedEx(
                 handle_.get(), call.first_operation, call.second_operation, call.m, call.n, call.k,
                 &first.alpha, first.b.data, call.first_type, call.first_stride, repeats.b_step,
                 first.a.data, call.second_type, call.second_stride, repeats.a_step, &first.beta,
                 first.c.data, CUDA_R_32F, call.result_stride, repeats.c_step,
                 as_int(repeats.count, kGemmCall), CUBLAS_COMPUTE_32F, CUBLAS_GEMM_DEFAULT),
             kGemmCall);
}

GemmQueue::GemmQueue(Backend& device, const Queue& main, Index queues, Index workspace_bytes)
    : main_(main) {
  while (size() < queues) {
    const Queue& queue = blas_.empty() ? main : side_queues_.emplace_back();
    blas_.emplace_back(queue, Buffer<std::byte>(device, workspace_bytes));
  }
}

void GemmQueue::spread(Index count, const std::function<void(Index, const Blas&)>& task) const {
  const Index sides = std::min(size(), count) - 1;
  for (Index i = 0; i < sides; ++i) side_queues_[i].follow(main_);
  for (Index i = 0; i < count; ++i) task(i, blas_[i % size()]);
  for (Index i = 0; i < sides; ++i) main_.follow(side_queues_[i]);
}

void GemmQueue::gemm(std::span<const Gemm> gemms) const {
  spread(std::ssize(gemms), [&](Index i, const Blas& blas) { blas.gemm(gemms[i]); });
}

}  // namespace shardpress::cuda
