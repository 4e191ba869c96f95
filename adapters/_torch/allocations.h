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
  // Which words they are, as the probe has found and tried.
  void locate(int context, int deleter) { context_ = context, deleter_ = deleter; }
  void learn(DataPointer sample) { deleters_.push_back(sample[deleter_]); }

  // torch recognises other kinds, such as shared and pinned memory, by their deleters.
  bool can_hold(DataPointer pointer) const {
    return pointer[context_] && (pointer[deleter_] == counted() ||
                                 std::count(deleters_.begin(), deleters_.end(), pointer[deleter_]));
  }

  // The storage becomes one of several users of its memory. Null with an error.
  PyObject* hold(DataPointer pointer) const {
    if (pointer[deleter_] != counted()) {
      pointer[context_] =
          new Shared{reinterpret_cast<Deleter>(pointer[deleter_]), pointer[context_]};
      pointer[deleter_] = counted();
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

  int context_ = 0, deleter_ = 0;
  std::vector<void*> deleters_;
};

}  // namespace dlhub
