// The extension's way to what generated CUDA code keeps: its scratch memory and its faults.
#pragma once

#include <cstdint>

#include "python.h"

namespace dlhub {

// While one lives, the generated functions that this thread calls share one block of scratch
// memory.
class Arena {
 public:
  // They launch nothing, and only find how large the block must be.
  Arena();
  // They run in `block`, which the caller keeps until their work is done.
  Arena(void* block, int64_t size);
  ~Arena();

  int64_t size() const;
};

// Whether a kernel has reported a bad index or divisor on the device.
bool has_device_fault(int device);
// Takes that report. True, with tvm_ffi's error set, if there was one.
bool take_device_fault(int device);

bool add_device_functions(PyObject* module);

}  // namespace dlhub
