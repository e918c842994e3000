#pragma once

#include <omp.h>

#include <exception>

#include "base/range.h"

namespace shardpress::cpu {

/// Runs `task(i)` for each i below `count`, a whole task to a thread.
template <class Task>
void parallel_for(Index count, int threads, const Task& task) {
  if (threads == 1 || count <= 1 || omp_in_parallel() != 0) {
    for (Index i = 0; i < count; ++i) task(i);
    return;
  }
  std::exception_ptr failure;
#pragma omp parallel for num_threads(threads) schedule(dynamic)
  for (Index i = 0; i < count; ++i) {
    try {
      task(i);
    } catch (...) {
#pragma omp critical
      failure = std::current_exception();
    }
  }
  if (failure) std::rethrow_exception(failure);
}

// `work` is inlined into a copy of its caller for each instruction set. The copies differ in speed
// only, because nothing is contracted or reassociated.
template <class Work>
[[gnu::flatten]] void run_baseline(const Work& work) {
  work();
}

#ifdef __x86_64__
template <class Work>
[[gnu::flatten, gnu::target("avx2")]] void run_avx2(const Work& work) {
  work();
}

template <class Work>
[[gnu::flatten, gnu::target("avx512f,avx512bw,avx512dq,avx512vl")]] void run_avx512(
    const Work& work) {
  work();
}
#endif

/// Runs `work` with the widest SIMD that this processor has.
template <class Work>
void run_vectorized(const Work& work) {
#ifdef __x86_64__
  if (__builtin_cpu_supports("avx512bw") && __builtin_cpu_supports("avx512dq") &&
      __builtin_cpu_supports("avx512vl")) {
    return run_avx512(work);
  }
  if (__builtin_cpu_supports("avx2")) return run_avx2(work);
#endif
  run_baseline(work);
}

}  // namespace shardpress::cpu
