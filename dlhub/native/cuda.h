// The CUDA of a call whose arguments need no events between them, and the events of dlhub/_cuda.
#pragma once

#include <optional>

#include "ffi.h"
#include "python.h"
#include "route.h"

namespace dlhub {

// Makes a device's primary context current, and restores the thread's own.
class ContextScope {
 public:
  explicit ContextScope(int device);
  ~ContextScope();

 private:
  void* outer_ = nullptr;
};

// Makes `stream` and its device current, and restores both: a TVM kernel restores neither.
class CudaScope {
 public:
  CudaScope(DLDevice device, void* stream);
  ~CudaScope();

 private:
  ContextScope context_;
  DLDevice device_;
  void* outer_stream_ = nullptr;
};

// One call's stream, and what must outlive its launch. Up to `read`, false only declines.
class CudaCall {
 public:
  explicit CudaCall(DLDevice device) : device_(device) {}

  // Whether the framework is on the stream of those before it, or can wait on any.
  bool include(Route* route);
  // Settles the stream. Whether a launch needs no ordering or clean-up from dlhub/_cuda first.
  // `target` is the framework that `to=` named, or null.
  bool begin(Route* target, bool pooled, bool on_runtime);
  // `read_array`, with the values ready on the stream.
  bool read(PyObject* array, Reading* reading, Route** route);
  // The framework whose pool is to give the call its scratch memory; null for the driver's.
  Route* scratch_pool() const;
  // After the launch, whether it failed or not. False with an error.
  bool finish();
  // An output that a framework with no stream allocated, as an array that waits for the launch.
  PyObject* adopt(Route* route, const Reading& output) const;
  // What the function's environment allocates device memory with.
  static PyObject* allocator(Route* target);

  void* stream() const { return stream_; }

 private:
  bool keep(PyObject* owner);

  const DLDevice device_;
  std::optional<ContextScope> context_;  // XLA leaves its own current whenever it is called
  void* stream_ = nullptr;
  Route* last_ = nullptr;  // the last framework that gave its stream
  Route* pool_ = nullptr;  // the first of those whose memory follows its stream
  bool exports_ = false;   // whether one has none to give
  Ref kept_;
};

// Has `stream` wait for this thread's last launch that may have used TVM's pools. It needs no GIL.
// The driver's status.
int follow_pool_use(int device, void* stream);

bool add_cuda_functions(PyObject* module);

}  // namespace dlhub
