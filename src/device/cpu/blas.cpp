#include <fmt/format.h>
#include <omp.h>
#include <oneapi/dnnl/dnnl.h>
#include <oneapi/dnnl/dnnl_debug.h>

#include <new>
#include <stdexcept>

#include "device/cpu/operations.h"
#include "device/cpu/parallel.h"

namespace shardpress::cpu {
namespace {

// Wide GEMMs are cut at fixed columns, so that there are enough tasks for many threads.
constexpr Index kColumnsPerCall = 512;

}  // namespace

static_assert(DNNL_CPU_THREADING_RUNTIME == DNNL_RUNTIME_OMP ||
                  DNNL_CPU_THREADING_RUNTIME == DNNL_RUNTIME_SEQ,
              "oneDNN must be built for OpenMP or for one thread");

void make_blas_single_threaded() { omp_set_num_threads(1); }

std::string describe_blas() {
  const dnnl_version_t* version = dnnl_version();
  std::string_view instructions = dnnl_cpu_isa2str(dnnl_get_effective_cpu_isa());
  if (instructions.starts_with("cpu_isa_")) instructions.remove_prefix(8);
  return fmt::format("oneDNN {}.{}.{}, {}", version->major, version->minor, version->patch,
                     instructions);
}

void gemm(const Gemm& problem) {
  const auto& [left, right, c, transpose_a, transpose_b, alpha, beta] = problem;
  const Matrix a = left.floats();
  const Matrix b = right.floats();
  const dnnl_status_t status =
      dnnl_sgemm(transpose_a ? 'T' : 'N', transpose_b ? 'T' : 'N', c.rows, c.columns,
                 transpose_a ? a.rows : a.columns, alpha, a.data, a.stride, b.data, b.stride, beta,
                 c.data, c.stride);
  if (status == dnnl_out_of_memory) throw std::bad_alloc();
  if (status != dnnl_success) {
    throw std::logic_error(fmt::format("dnnl_sgemm failed: {}", dnnl_status2str(status)));
  }
}

void gemm(std::span<const Gemm> gemms, int threads) {
  std::vector<Gemm> calls;
  for (const Gemm& problem : gemms) {
    for_each_piece({0, problem.c.columns}, kColumnsPerCall, [&](Range columns) {
      Gemm& call = calls.emplace_back(problem);
      call.b = problem.transpose_b ? problem.b.row_range(columns) : problem.b.column_range(columns);
      call.c = problem.c.column_range(columns);
    });
  }
  parallel_for(std::ssize(calls), threads, [&](Index i) { gemm(calls[i]); });
}

}  // namespace shardpress::cpu
