// Holding a storage's memory, and not the storage. `share_memory_`, which sending a tensor to
// another process calls, gives a storage new memory and frees the old.
#pragma once

#include <algorithm>
#include <atomic>
#include <vector>

#include "python.h"

namespace dlhub {

// The words of a c10::DataPtr: the address, and then a deleter and its context in either order.
using DataPointer = void**;

class Allocations {
 public:
  // The first sample is from torch's own allocator, whose context is the address itself.
  void learn(DataPointer sample) {
    if (!std::exchange(has_begun_, true) && (sample[1] == sample[0]) != (sample[2] == sample[0])) {
      context_ = sample[1] == sample[0] ? 1 : 2;
    }
    if (context_) deleters_.push_back(sample[deleter()]);
  }

  // torch recognises other kinds, such as shared and pinned memory, by their deleters.
  bool can_hold(DataPointer pointer) const {
    return context_ && pointer[context_] &&
           (pointer[deleter()] == counted() ||
            std::count(deleters_.begin(), deleters_.end(), pointer[deleter()]));
  }

  // The storage becomes one of several users of its memory. Null with an error.
  PyObject* hold(DataPointer pointer) const {
    if (pointer[deleter()] != counted()) {
      pointer[context_] =
          new Shared{reinterpret_cast<Deleter>(pointer[deleter()]), pointer[context_]};
      pointer[deleter()] = counted();
    }
    PyObject* owner = PyCapsule_New(pointer[context_], nullptr, [](PyObject* self) {
      SavedError saved;
      release(PyCapsule_GetPointer(self, nullptr));
    });
    if (owner) ++static_cast<Shared*>(pointer[context_])->users;
    return owner;
  }

 private:
  using Deleter = void (*)(void*);
  struct Shared {
    Deleter deleter;
    void* context;
    std::atomic<int64_t> users{1};
  };

  // torch calls it on any thread.
  static void release(void* context) {
    auto* shared = static_cast<Shared*>(context);
    if (--shared->users) return;
    shared->deleter(shared->context);
    delete shared;
  }
  static void* counted() { return reinterpret_cast<void*>(release); }
  int deleter() const { return 3 - context_; }

  bool has_begun_ = false;
  int context_ = 0;  // its word; 0 if the layout isn't the expected one
  std::vector<void*> deleters_;
};

}  // namespace dlhub
