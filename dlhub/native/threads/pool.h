// The one pool of threads that kernels, models and repacking share.
#pragma once

#include <cstdint>

namespace dlhub {

constexpr int kMaxThreads = 1024;

// How many threads a job may use, its caller included.
int thread_limit();
void set_thread_limit(int threads);

using RangeFunction = void (*)(const void* context, int64_t first, int64_t last, int thread);
void run_on_threads(int64_t tasks, int threads, RangeFunction function, const void* context);

// Calls `work(first, last, thread)` on disjoint ranges that cover 0 to `tasks`. No two calls at
// once have the same `thread`, which is less than `threads`, and is 0 for the caller's own.
//
// The pool runs one job at a time. Any other caller, a nested one too, does all its own work.
template <class Work>
void share(int64_t tasks, int threads, const Work& work) {
  if (threads == 1) return work(0, tasks, 0);
  const RangeFunction call = [](const void* context, int64_t first, int64_t last, int thread) {
    (*static_cast<const Work*>(context))(first, last, thread);
  };
  run_on_threads(tasks, threads, call, &work);
}

}  // namespace dlhub
