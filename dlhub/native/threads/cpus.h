// Which CPUs a thread may run on.
#pragma once

#include <pthread.h>
#include <sched.h>
#include <unistd.h>

namespace dlhub {

#ifdef __linux__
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

inline void name_this_thread(const char* name) { pthread_setname_np(pthread_self(), name); }
#else
// macOS places threads by itself.
class Cpus {
 public:
  static int current() { return 0; }
  int count() const { return sysconf(_SC_NPROCESSORS_ONLN); }
  void remove(int) {}
  void confine(pthread_t) const {}
};

inline void name_this_thread(const char* name) { pthread_setname_np(name); }
#endif

}  // namespace dlhub
