// Which CPUs a thread may run on.
#pragma once

#include <pthread.h>
#include <sched.h>

namespace dlhub {

// The CPUs that the calling thread may use, or none if the kernel does not say.
class Cpus {
 public:
  Cpus() { sched_getaffinity(0, sizeof mask_, mask_); }
  static int current() { return sched_getcpu(); }
  int count() const { return CPU_COUNT_S(sizeof mask_, mask_); }
  void remove(int cpu) { CPU_CLR_S(cpu, sizeof mask_, mask_); }
  // With none left this fails, and the thread keeps those that it has.
  void confine(pthread_t thread) const { pthread_setaffinity_np(thread, sizeof mask_, mask_); }

 private:
  cpu_set_t mask_[8] = {};  // The kernel refuses a mask with fewer bits than it has CPUs.
};

}  // namespace dlhub
