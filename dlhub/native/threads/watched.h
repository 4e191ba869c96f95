// A value that one thread can wait on: it spins briefly, and then sleeps.
#pragma once

#include <pthread.h>

#include <atomic>
#include <chrono>

namespace dlhub {

template <class Value>
class Watched {
 public:
  explicit Watched(Value value) : value_(value) {}

  bool is(Value value) const { return value_.load() == value; }
  bool replace(Value old, Value value) { return value_.compare_exchange_strong(old, value); }

  void announce(Value value) {
    value_.store(value);
    if (!sleepers_.load()) return;
    pthread_mutex_lock(&mutex_);  // A sleeper is now either waiting, or yet to read the value.
    pthread_mutex_unlock(&mutex_);
    pthread_cond_broadcast(&changed_);
  }

  // Long enough to bridge a model's operators, and too short to keep a CPU from torch or XLA.
  bool spin_until(Value wanted) const {
    using Clock = std::chrono::steady_clock;
    const auto deadline = Clock::now() + std::chrono::microseconds(60);
    do {
      for (int turn = 0; turn < 8; ++turn) {
        if (is(wanted)) return true;
        relax();
      }
    } while (Clock::now() < deadline);
    return false;
  }

  // Until it is `wanted`, or until the next announcement.
  void sleep_unless(Value wanted) {
    pthread_mutex_lock(&mutex_);
    ++sleepers_;
    if (!is(wanted)) pthread_cond_wait(&changed_, &mutex_);
    --sleepers_;
    pthread_mutex_unlock(&mutex_);
  }

 private:
  static void relax() {
#if defined(__x86_64__)
    __builtin_ia32_pause();
#elif defined(__aarch64__)
    asm volatile("yield");
#endif
  }

  std::atomic<Value> value_;
  std::atomic<int> sleepers_{0};
  pthread_mutex_t mutex_ = PTHREAD_MUTEX_INITIALIZER;
  pthread_cond_t changed_ = PTHREAD_COND_INITIALIZER;
};

}  // namespace dlhub
