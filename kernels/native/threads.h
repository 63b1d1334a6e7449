// Work on torch's OpenMP threads.
#pragma once
#include <exception>

#include "binding.h"

extern "C" int omp_get_thread_num();  // Apple's compiler has no omp.h

constexpr i64 WORK_A_THREAD = 1 << 15;  // multiply-adds; less is done sooner than a thread is woken

inline PyObject* get_num_threads;  // torch's

inline int threads_for(double work) {
  if (work < 2 * WORK_A_THREAD) return 1;
  const i64 allowed = Arg{hold(PyObject_CallNoArgs(get_num_threads))}.integer();
  return int(std::max(1.0, std::min<double>(allowed, work / WORK_A_THREAD)));
}

// Every thread runs `body`, which shares out its loops with `omp for`. It must not throw: check everything first.
template <class Body>
void on_threads(int threads, Body body) {
  const WithoutGil released;
#pragma omp parallel num_threads(threads)
  body();
}

// body(0), body(1), ... for items of about `work` each. Here it may throw.
template <class Body>
void parallel_for(i64 count, double work, Body body) {
  std::exception_ptr failure;
  on_threads(count > 1 ? threads_for(count * work) : 1, [&] {
#pragma omp for schedule(guided) nowait
    for (i64 at = 0; at < count; at++) {
      try {
        body(at);
      } catch (...) {
#pragma omp critical
        failure = std::current_exception();
      }
    }
  });
  if (failure) std::rethrow_exception(failure);
}
