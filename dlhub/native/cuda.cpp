#include "cuda.h"

#include <dlfcn.h>

#include <deque>
#include <map>
#include <unordered_map>
#include <vector>

#include "capsule.h"
#include "descriptor.h"
#include "device/device.h"

namespace dlhub {
namespace {

constexpr int kNotReady = 600, kCaptureImplicit = 906, kDisableTiming = 2, kRelaxedCapture = 2;

#define DLHUB_CUDA_SYMBOLS(X)                  \
  X(cuCtxGetCurrent, void**)                   \
  X(cuCtxSetCurrent, void*)                    \
  X(cuEventCreate, void**, unsigned)           \
  X(cuEventDestroy_v2, void*)                  \
  X(cuEventQuery, void*)                       \
  X(cuEventRecord, void*, void*)               \
  X(cuStreamIsCapturing, void*, int*)          \
  X(cuStreamWaitEvent, void*, void*, unsigned) \
  X(cuThreadExchangeStreamCaptureMode, int*)

#define X(name, ...) int (*name)(__VA_ARGS__);
DLHUB_CUDA_SYMBOLS(X)
#undef X

struct Gpu {
  void* context;
  std::vector<void*> spare_events;
};

struct Hold {
  void* event;
  Ref kept;
};

// All guarded by the GIL, and never destroyed: the driver may be gone at exit.
auto& gpus = *new std::unordered_map<int, Gpu>;
// By device and stream, since a stream's events happen in order and only its first needs a query.
auto& holds = *new std::map<std::pair<int, void*>, std::deque<Hold>>;
PyObject* backlog;         // a list of the leases that dlhub/_cuda has yet to see to
PyObject* failure;         // (name, status) -> the exception
PyObject* cuda_allocator;  // (framework, shape, dtype, device) -> View

// A launch that may have used TVM's pools: its stream, or an event if the stream may not last.
struct PoolUse {
  void *stream, *event;
};
thread_local std::unordered_map<int, PoolUse> pool_uses;  // the last on each device

bool succeeded(const char* name, int status) {
  if (status == 0) return true;
  Ref error(PyObject_CallFunction(failure, "si", name, status));
  if (error) PyErr_SetObject(reinterpret_cast<PyObject*>(Py_TYPE(error.get())), error.get());
  return false;
}

// A full queue blocks the caller, and what it waits for may need the GIL.
template <typename Call>
bool enqueue(const char* name, Call call) {
  int status = 0;
  without_gil([&] { status = call(); });
  return succeeded(name, status);
}

// Null with an error.
void* record(int device, void* stream) {
  ContextScope scope(device);
  std::vector<void*>& spare = gpus[device].spare_events;
  void* event = nullptr;
  if (!spare.empty()) {
    event = spare.back();
    spare.pop_back();
  } else if (!succeeded("cuEventCreate", cuEventCreate(&event, kDisableTiming))) {
    return nullptr;
  }
  if (enqueue("cuEventRecord", [&] { return cuEventRecord(event, stream); })) return event;
  spare.push_back(event);
  return nullptr;
}

// The legacy stream counts as capturing while a stream that it waits for is. Negative with an
// error.
int capture_state(int device, void* stream) {
  ContextScope scope(device);
  int state = 0;
  const int status = cuStreamIsCapturing(stream, &state);
  if (status == kCaptureImplicit) return 1;
  return succeeded("cuStreamIsCapturing", status) ? state != 0 : -1;
}

bool hold(PyObject* kept, int device, void* stream) {
  Ref owned = Ref::borrow(kept);
  void* event = record(device, stream);
  if (event) {
    holds[{device, stream}].push_back({event, std::move(owned)});
  } else {
    owned.release();  // with no way to tell when the GPU is done, only a leak is safe
  }
  return event;
}

// Lets go of all that the GPU has finished with. It never waits.
void release_finished() {
  int mode = kRelaxedCapture;  // a query or a free would otherwise end any stream's capture
  cuThreadExchangeStreamCaptureMode(&mode);
  std::vector<Ref> finished;  // dropped after the walk, since a deleter may come back here
  for (auto entry = holds.begin(); entry != holds.end();) {
    const int device = entry->first.first;
    std::deque<Hold>& queue = entry->second;
    ContextScope scope(device);
    // Any other status is a dead context's, where nothing runs any more.
    for (; !queue.empty() && cuEventQuery(queue.front().event) != kNotReady; queue.pop_front()) {
      gpus[device].spare_events.push_back(queue.front().event);
      finished.push_back(std::move(queue.front().kept));
    }
    entry = queue.empty() ? holds.erase(entry) : std::next(entry);
  }
  finished.clear();
  cuThreadExchangeStreamCaptureMode(&mode);
}

int parse_pointer(PyObject* object, void* pointer) {
  *static_cast<void**>(pointer) = PyLong_AsVoidPtr(object);
  return !PyErr_Occurred();
}

int parse_gpu(PyObject* object, void* index) {
  const int device = *static_cast<int*>(index) = PyLong_AsLong(object);
  if (!PyErr_Occurred() && !gpus.count(device)) PyErr_SetObject(PyExc_KeyError, object);
  return !PyErr_Occurred();
}

PyObject* connect_cuda(PyObject*, PyObject* args) {
  int device;
  void *library, *context;
  PyObject* describe_failure;
  if (!PyArg_ParseTuple(args, "O&OiO&", parse_pointer, &library, &describe_failure, &device,
                        parse_pointer, &context)) {
    return nullptr;
  }
#define X(name, ...)                                              \
  name = reinterpret_cast<decltype(name)>(dlsym(library, #name)); \
  if (!name) return PyErr_Format(hooks.exchange_error, "needs %s. Update the CUDA driver", #name);
  DLHUB_CUDA_SYMBOLS(X)
#undef X
  failure = Py_NewRef(describe_failure);
  gpus[device].context = context;
  Py_RETURN_NONE;
}

PyObject* set_cuda_allocator(PyObject*, PyObject* allocate) {
  cuda_allocator = Py_NewRef(allocate);
  Py_RETURN_NONE;
}

PyObject* note_pool_use(PyObject*, PyObject* args) {
  int device, is_lasting;
  void *stream, *event = nullptr;
  if (!PyArg_ParseTuple(args, "O&O&p", parse_gpu, &device, parse_pointer, &stream, &is_lasting) ||
      (!is_lasting && !(event = record(device, stream)))) {
    return nullptr;
  }
  if (void* old = std::exchange(pool_uses[device], {stream, event}).event) {
    gpus[device].spare_events.push_back(old);
  }
  Py_RETURN_NONE;
}

PyObject* wait_for_pool_use(PyObject*, PyObject* args) {
  int device;
  void* stream;
  if (!PyArg_ParseTuple(args, "O&O&", parse_gpu, &device, parse_pointer, &stream)) return nullptr;
  ContextScope scope(device);
  const bool waits = enqueue("cuStreamWaitEvent", [&] { return follow_pool_use(device, stream); });
  return waits ? Py_NewRef(Py_None) : nullptr;
}

PyObject* is_capturing(PyObject*, PyObject* args) {
  int device;
  void* stream;
  if (!PyArg_ParseTuple(args, "O&O&", parse_gpu, &device, parse_pointer, &stream)) return nullptr;
  const int state = capture_state(device, stream);
  return state < 0 ? nullptr : PyBool_FromLong(state);
}

PyObject* record_event(PyObject*, PyObject* args) {
  int device;
  void* stream;
  if (!PyArg_ParseTuple(args, "O&O&", parse_gpu, &device, parse_pointer, &stream)) return nullptr;
  void* event = record(device, stream);
  return event ? Py_BuildValue("iN", device, PyLong_FromVoidPtr(event)) : nullptr;
}

// It uses the event up.
PyObject* wait_for_event(PyObject*, PyObject* args) {
  int device, home;
  void *stream, *event;
  if (!PyArg_ParseTuple(args, "O&O&(O&O&)", parse_gpu, &device, parse_pointer, &stream, parse_gpu,
                        &home, parse_pointer, &event)) {
    return nullptr;
  }
  ContextScope scope(device);
  const bool waits =
      enqueue("cuStreamWaitEvent", [&] { return cuStreamWaitEvent(stream, event, 0); });
  gpus[home].spare_events.push_back(event);  // the wait has already taken what it needs
  return waits ? Py_NewRef(Py_None) : nullptr;
}

PyObject* hold_until_done(PyObject*, PyObject* args) {
  PyObject* kept;
  int device;
  void* stream;
  if (!PyArg_ParseTuple(args, "OO&O&", &kept, parse_gpu, &device, parse_pointer, &stream)) {
    return nullptr;
  }
  return hold(kept, device, stream) ? Py_NewRef(Py_None) : nullptr;
}

PyObject* release_holds(PyObject*, PyObject*) {
  if (!holds.empty()) release_finished();
  Py_RETURN_NONE;
}

PyMethodDef functions[] = {
    {"connect_cuda", connect_cuda, METH_VARARGS, nullptr},
    {"set_cuda_allocator", set_cuda_allocator, METH_O, nullptr},
    {"note_pool_use", note_pool_use, METH_VARARGS, nullptr},
    {"wait_for_pool_use", wait_for_pool_use, METH_VARARGS, nullptr},
    {"is_capturing", is_capturing, METH_VARARGS, nullptr},
    {"record_event", record_event, METH_VARARGS, nullptr},
    {"wait_for_event", wait_for_event, METH_VARARGS, nullptr},
    {"hold_until_done", hold_until_done, METH_VARARGS, nullptr},
    {"release_holds", release_holds, METH_NOARGS, nullptr},
    {},
};

}  // namespace

int follow_pool_use(int device, void* stream) {
  const auto found = pool_uses.find(device);
  if (found == pool_uses.end()) return 0;
  auto [last, event] = found->second;
  if (event) return cuStreamWaitEvent(stream, event, 0);
  int is_captured = 0;
  if (last == stream || cuStreamIsCapturing(last, &is_captured) || is_captured) return 0;
  int status = cuEventCreate(&event, kDisableTiming);
  if (status) return status;
  if (!(status = cuEventRecord(event, last))) status = cuStreamWaitEvent(stream, event, 0);
  cuEventDestroy_v2(event);
  return status;
}

ContextScope::ContextScope(int device) {
  cuCtxGetCurrent(&outer_);
  void* context = gpus[device].context;
  if (context != outer_) cuCtxSetCurrent(context);
}

ContextScope::~ContextScope() {
  void* context = nullptr;
  cuCtxGetCurrent(&context);
  if (context != outer_) cuCtxSetCurrent(outer_);
}

CudaScope::CudaScope(DLDevice device, void* stream) : context_(device.device_id), device_(device) {
  ffi.EnvSetStream(device.device_type, device.device_id, stream, &outer_stream_);
}

CudaScope::~CudaScope() {
  ffi.EnvSetStream(device_.device_type, device_.device_id, outer_stream_, nullptr);
}

bool CudaCall::include(Route* route) {
  if (route->export_on != Py_None) return exports_ = true;
  if (route == last_) return true;
  void* stream;
  if (!route->current_stream(device_, &stream) || (last_ && stream != stream_)) return false;
  stream_ = stream;
  last_ = route;
  if (!pool_ && route->lends_scratch) pool_ = route;
  return true;
}

bool CudaCall::begin(Route* target, bool pooled, bool on_runtime) {
  if (!gpus.count(device_.device_id) || PyList_GET_SIZE(backlog)) return false;
  if (has_device_fault(device_.device_id)) return false;
  context_.emplace(device_.device_id);
  if (void* chosen = env_stream(device_)) {
    if (last_ && chosen != stream_) return false;
    stream_ = chosen;
  }
  // The outputs' framework must be on that stream too, but doesn't choose it.
  void* const settled = stream_;
  if (target && (!include(target) || stream_ != settled)) return false;
  if (pooled) {
    auto last = pool_uses.find(device_.device_id);
    if (last == pool_uses.end() || last->second.event || last->second.stream != stream_)
      return false;
  }
  const bool can_be_captured = !exports_ && !on_runtime;
  return can_be_captured || capture_state(device_.device_id, stream_) == 0 || decline();
}

bool CudaCall::read(PyObject* array, Reading* reading, Route** route) {
  *route = route_for_type(Py_TYPE(array));
  if (!*route) return false;  // only the plan knows a view's streams
  if ((*route)->export_on == Py_None) {
    if (!(*route)->read(array, reading)) return false;
    return (*route)->orders_release(*reading, stream_) || keep(reading->owner.get());
  }
  Ref index(PyLong_FromLong(device_.device_id));
  Ref stream(stream_ ? PyLong_FromVoidPtr(stream_) : PyLong_FromLong(1));
  PyObject* args[] = {array, index.get(), stream.get()};
  Ref capsule(index && stream ? PyObject_Vectorcall((*route)->export_on, args, 3, nullptr)
                              : nullptr);
  if (!capsule || capsule.get() == Py_None || !peek_capsule(capsule.get(), reading)) {
    return decline();
  }
  reading->flags |= kReadOnly;
  reading->owner = Ref(claim_capsule(capsule.get()));
  return reading->owner ? keep(reading->owner.get()) : decline();
}

Route* CudaCall::scratch_pool() const {
  if (!pool_ || pool_->pools_per_graph) return pool_;
  return capture_state(device_.device_id, stream_) == 0 || decline() ? pool_ : nullptr;
}

bool CudaCall::keep(PyObject* owner) {
  if (!kept_) kept_ = Ref(PyList_New(0));
  return (kept_ && PyList_Append(kept_.get(), owner) == 0) || decline();
}

bool CudaCall::finish() {
  if (!kept_ && holds.empty()) return true;
  SavedError launch_error;
  const int capturing = exports_ ? 0 : capture_state(device_.device_id, stream_);
  if (capturing) return capturing > 0;  // a graph's arguments are its owner's to keep
  if (!holds.empty()) release_finished();
  return !kept_ || hold(kept_.get(), device_.device_id, stream_);
}

PyObject* CudaCall::adopt(Route* route, const Reading& output) const {
  Ref view(make_view(output, output.owner.get()));
  return view ? PyObject_CallFunction(route->adopt, "ON", view.get(), PyLong_FromVoidPtr(stream_))
              : nullptr;
}

PyObject* CudaCall::allocator(Route* target) {
  return PyMethod_New(cuda_allocator, target->framework);
}

bool add_cuda_functions(PyObject* module) {
  backlog = PyList_New(0);
  return PyModule_AddObjectRef(module, "CUDA_BACKLOG", backlog) == 0 &&
         PyModule_AddFunctions(module, functions) == 0;
}

}  // namespace dlhub
