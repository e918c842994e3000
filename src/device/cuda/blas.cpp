#include "device/cuda/blas.h"

#include <fmt/core.h>

#include <array>

namespace shardpress::cuda {
namespace {

// The fastest tensor-core kernels take only rows that are multiples of 16 bytes long.
constexpr Index kBfloat16Step = 8;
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

std::array<Range, 2> bulk_and_tail(Index size) {
  const Index bulk = size / kBfloat16Step * kBfloat16Step;
  return {Range{0, bulk}, Range{bulk, size}};
}

Gemm part_of(Gemm whole, Range columns, Range terms) {
  whole.a = whole.transpose_a ? whole.a.row_range(terms) : whole.a.column_range(terms);
  whole.b = whole.transpose_b ? whole.b.row_range(columns).column_range(terms)
                              : whole.b.row_range(terms).column_range(columns);
  whole.c = whole.c.column_range(columns);
  if (terms.begin > 0) whole.beta = 1;
  return whole;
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
  const auto number = [](libraryPropertyType part) {
    int value = 0;
    check_blas(cublasGetProperty(part, &value), "asking for cuBLAS's version");
    return value;
  };
  return fmt::format("cuBLAS {}.{}.{}", number(MAJOR_VERSION), number(MINOR_VERSION),
                     number(PATCH_LEVEL));
}

void Blas::gemm(const Gemm& problem) const {
  if (problem.a.precision == Precision::kFloat32) return call_once(problem);
  // The token count can be anything, and is a result's columns or a Hessian's inner dimension.
  // Split off its unaligned tail, so that the bulk still runs on the fast kernels.
  const Index depth = problem.transpose_a ? problem.a.rows : problem.a.columns;
  for (const Range columns : bulk_and_tail(problem.c.columns)) {
    for (const Range terms : bulk_and_tail(depth)) {
      if (!columns.empty() && !terms.empty()) call_once(part_of(problem, columns, terms));
    }
  }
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

void Blas::gemm(const Gemm& first, Repeats repeats) const {
  const Call call(first);
  check_blas(cublasGemmStridedBatchedEx(
                 handle_.get(), call.first_operation, call.second_operation, call.m, call.n, call.k,
                 &first.alpha, first.b.data, call.first_type, call.first_stride, repeats.b_step,
                 first.a.data, call.second_type, call.second_stride, repeats.a_step, &first.beta,
                 first.c.data, CUDA_R_32F, call.result_stride, repeats.c_step,
                 as_int(repeats.count, kGemmCall), CUBLAS_COMPUTE_32F, CUBLAS_GEMM_DEFAULT),
             kGemmCall);
}

GemmQueue::GemmQueue(Backend& device, const Queue& main, Index workspace_bytes) : main_(main) {
  while (std::ssize(blas_) < kQueues) {
    const Queue& queue = blas_.empty() ? main : side_queues_.emplace_back();
    blas_.emplace_back(queue, Buffer<std::byte>(device, workspace_bytes));
  }
}

void GemmQueue::spread(Index count, const std::function<void(Index, const Blas&)>& task) const {
  const Index sides = std::min(kQueues, count) - 1;
  for (Index i = 0; i < sides; ++i) side_queues_[i].follow(main_);
  for (Index i = 0; i < count; ++i) task(i, blas_[i % kQueues]);
  for (Index i = 0; i < sides; ++i) main_.follow(side_queues_[i]);
}

void GemmQueue::gemm(std::span<const Gemm> gemms) const {
  spread(std::ssize(gemms), [&](Index i, const Blas& blas) { blas.gemm(gemms[i]); });
}

}  // namespace shardpress::cuda
