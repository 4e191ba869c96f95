// The one function behind every XLA custom call of dlhub's. It finds the call's site by its number
// and runs that site's function on XLA's buffers, on XLA's thread and without Python.
#include <algorithm>
#include <cstddef>
#include <cstdlib>
#include <cstring>
#include <deque>
#include <memory>
#include <mutex>
#include <optional>
#include <string>
#include <unordered_map>
#include <vector>

#include "cuda.h"
#include "device/device.h"
#include "ffi.h"
#include "loan.h"
#include "route.h"

namespace dlhub {
namespace {

// One of the function's arguments, or of its results. _dispatch.py has the same fields.
struct Slot {
  enum Kind { kConstant, kStream, kRead, kWritten, kResult, kScalar, kScratch } kind;
  Value constant;
  int buffer;  // among the custom call's operands and results
  DLDataType dtype;
  std::vector<int64_t> shape, strides;
  size_t nbytes, align;
};

struct CallSite {
  std::string name;
  std::deque<Slot> arguments, results, scratch;  // it has at most one block of that
  std::unordered_map<int, Value> functions;      // by device index
  Value get_item;                                // of an ffi Array
  int borrows, waits;
};

struct Driver {
  int (*synchronize_stream)(void* stream);
  int (*copy)(void* destination, const void* source, size_t nbytes, void* stream);
} driver;

// Never destroyed: XLA's threads may outlive static destructors.
auto& sites_lock = *new std::mutex;
auto& sites = *new std::unordered_map<int64_t, std::shared_ptr<const CallSite>>;
thread_local int calls_in_progress = 0;

bool fail(const std::string& message) {
  ffi.ErrorSetRaisedFromCStr("RuntimeError", message.c_str());
  return false;
}

// A TVM tensor as the C ABI lays it out, for a function that takes no borrowed one.
struct OwnedTensor {
  AllocationHeader allocation;
  TVMFFIObject object;
  DLTensor tensor;

  static TVMFFIObject* make(const DLTensor& tensor) {
    constexpr uint64_t kOneStrongAndOneWeak = 1 | uint64_t{1} << 32;
    auto* owned = new OwnedTensor{{}, {kOneStrongAndOneWeak, kTVMFFITensor, 0, {destroy}}, tensor};
    return &owned->object;
  }

  static void destroy(void* object, int flags) {
    char* start = static_cast<char*>(object) - offsetof(OwnedTensor, object);
    if (flags & kTVMFFIObjectDeleterFlagBitMaskWeak) delete reinterpret_cast<OwnedTensor*>(start);
  }
};

struct Argument {
  DLTensor tensor;
  std::unique_ptr<void, decltype(&std::free)> staged{nullptr, std::free};
  Value owned;
};

class Execution {
 public:
  Execution(const CallSite& site, const TVMFFIAny* buffers, int count)
      : site_(site),
        buffers_(buffers),
        device_(buffer(count - 1).device),
        stream_(on_host() ? nullptr : env_stream(device_)),
        arguments_(site.arguments.size()),
        packed_(site.arguments.size()) {
    ++calls_in_progress;
  }

  ~Execution() {
    --calls_in_progress;
    // jax-tvm-ffi restores only a stream that was set. Left in place, XLA's would be taken by the
    // next eager call on this thread.
    if (!on_host()) ffi.EnvSetStream(device_.device_type, device_.device_id, nullptr, nullptr);
  }

  bool run() {
    const auto function = site_.functions.find(device_.device_id);
    if (function == site_.functions.end()) return refuse("was not compiled for this device");
    for (size_t i = 0; i < packed_.size(); ++i) {
      if (!pack(site_.arguments[i], &arguments_[i], &packed_[i])) return false;
    }
    if (!on_host() && take_device_fault(device_.device_id)) return false;
    // TVM's memory pools ignore streams. Such a function also ends before this call does.
    if (site_.waits && !succeeds(follow_pool_use(device_.device_id, stream_))) return false;
    std::optional<Arena> arena;
    for (const Slot& slot : site_.scratch) arena.emplace(buffer(slot.buffer).data, slot.nbytes);
    if (!call(function->second)) return false;
    for (size_t i = 0; i < packed_.size(); ++i) {
      if (!finish(site_.arguments[i], arguments_[i])) return false;
    }
    return true;
  }

 private:
  const DLTensor& buffer(int index) const { return *static_cast<DLTensor*>(buffers_[index].v_ptr); }
  bool on_host() const { return device_.device_type == kDLCPU; }
  bool refuse(const char* problem) const { return fail(site_.name + " " + problem); }
  bool succeeds(int status) const { return status == 0 || refuse("met a CUDA error"); }

  bool is_written(const void* data) const {
    for (const Slot& slot : site_.arguments) {
      if (slot.kind == Slot::kWritten && buffer(slot.buffer).data == data) return true;
    }
    return false;
  }

  bool pack(const Slot& slot, Argument* argument, TVMFFIAny* any) {
    if (slot.kind == Slot::kConstant) return *any = slot.constant, true;
    if (slot.kind == Slot::kStream) return *any = packed(kTVMFFIOpaquePtr, stream_), true;
    void* data = buffer(slot.buffer).data;
    if (slot.kind == Slot::kScalar) {
      *any = packed(kTVMFFIFloat, nullptr);
      any->v_float64 =
          slot.dtype.bits == 64 ? *static_cast<double*>(data) : *static_cast<float*>(data);
      return true;
    }
    const bool is_misaligned = reinterpret_cast<uintptr_t>(data) & (slot.align - 1);
    if (slot.nbytes && (is_misaligned || (slot.kind == Slot::kRead && is_written(data)))) {
      if (!on_host()) {
        return refuse(is_misaligned ? "needs more alignment than XLA gave. Ask for less with align="
                                    : "got one array to both read and update. Pass two");
      }
      const size_t align = std::max<size_t>(slot.align, 64);
      argument->staged.reset(std::aligned_alloc(align, (slot.nbytes + align - 1) & -align));
      if (!argument->staged) return refuse("has no memory to stage an argument in");
      data = std::memcpy(argument->staged.get(), data, slot.nbytes);
    }
    argument->tensor = {data,
                        device_,
                        static_cast<int32_t>(slot.shape.size()),
                        slot.dtype,
                        const_cast<int64_t*>(slot.shape.data()),
                        const_cast<int64_t*>(slot.strides.data()),
                        0};
    if (site_.borrows) return *any = packed(kTVMFFIDLTensorPtr, &argument->tensor), true;
    argument->owned.v_obj = OwnedTensor::make(argument->tensor);
    argument->owned.type_index = kTVMFFITensor;
    *any = argument->owned;
    return true;
  }

  bool call(const Value& function) {
    Value result;
    DLPackManagedTensorAllocator outer = nullptr;
    if (!site_.borrows) ffi.EnvSetDLPackManagedTensorAllocator(allocate_managed, 0, &outer);
    bool succeeded = call_packed(function.v_obj, packed_.data(), packed_.size(), &result) == 0;
    if (!site_.borrows) ffi.EnvSetDLPackManagedTensorAllocator(outer, 0, nullptr);
    for (size_t i = 0; succeeded && i < site_.results.size(); ++i) succeeded = deliver(result, i);
    return (!site_.waits || succeeds(driver.synchronize_stream(stream_))) && succeeded;
  }

  // Copies one of the tensors that the function returned into XLA's buffer.
  bool deliver(const Value& result, size_t index) {
    Value item;
    if (result.type_index == kTVMFFIArray) {
      TVMFFIAny args[] = {result, packed(kTVMFFIInt, reinterpret_cast<void*>(index))};
      if (call_packed(site_.get_item.v_obj, args, 2, &item) != 0) return false;
    }
    const Value& value = result.type_index == kTVMFFIArray ? item : result;
    const Slot& slot = site_.results[index];
    LocalTensor tensor;
    if (value.type_index != kTVMFFITensor ||
        tensor.describe(*TVMFFITensorGetDLTensorPtr(value.v_ptr), 0) ||
        !(tensor.device == device_ && tensor.dtype == slot.dtype && tensor.has(kContiguous)) ||
        !std::equal(slot.shape.begin(), slot.shape.end(), tensor.shape,
                    tensor.shape + tensor.ndim)) {
      return refuse("returned something other than it declares. Call it outside jit");
    }
    void* data = buffer(slot.buffer).data;
    if (slot.nbytes == 0) return true;
    if (!on_host()) return succeeds(driver.copy(data, tensor.data, slot.nbytes, stream_));
    std::memcpy(data, tensor.data, slot.nbytes);
    return true;
  }

  bool finish(const Slot& slot, const Argument& argument) {
    if (argument.staged && slot.kind == Slot::kWritten) {
      std::memcpy(buffer(slot.buffer).data, argument.staged.get(), slot.nbytes);
    }
    // A virtual machine keeps its last call's tensors, but never reads them again.
    const bool is_kept = argument.owned.v_obj && site_.results.empty() &&
                         static_cast<uint32_t>(argument.owned.v_obj->combined_ref_count) > 1;
    return !is_kept || refuse("kept an argument, whose memory XLA reuses. Make it keep a copy");
  }

  const CallSite& site_;
  const TVMFFIAny* buffers_;
  const DLDevice device_;
  void* const stream_;
  std::vector<Argument> arguments_;
  std::vector<TVMFFIAny> packed_;
};

// Takes the site's number, the operands and the results.
int dispatch(void*, const TVMFFIAny* args, int32_t count, TVMFFIAny*) {
  std::shared_ptr<const CallSite> site;
  {
    std::lock_guard lock(sites_lock);
    if (auto found = sites.find(args[0].v_int64); found != sites.end()) site = found->second;
  }
  if (!site) return fail("this dlhub kernel was compiled by another process. Compile it here"), -1;
  return Execution(*site, args + 1, count - 1).run() ? 0 : -1;
}

bool read_slot(PyObject* fields, CallSite* site) {
  int kind, buffer;
  PyObject *constant, *shape;
  DLDataType dtype;
  Py_ssize_t align;
  if (!PyArg_ParseTuple(fields, "iOi(bbH)O!n", &kind, &constant, &buffer, &dtype.code, &dtype.bits,
                        &dtype.lanes, &PyTuple_Type, &shape, &align)) {
    return false;
  }
  auto& others = kind == Slot::kScratch ? site->scratch : site->arguments;
  Slot& slot = (kind == Slot::kResult ? site->results : others).emplace_back();
  slot.kind = static_cast<Slot::Kind>(kind);
  slot.buffer = buffer;
  slot.dtype = dtype;
  slot.align = std::max<Py_ssize_t>(align, 1);
  slot.shape.resize(PyTuple_GET_SIZE(shape));
  slot.strides.resize(slot.shape.size());
  int64_t count = 1;
  for (size_t axis = slot.shape.size(); axis--;) {
    slot.strides[axis] = count;
    count *= slot.shape[axis] = PyLong_AsLongLong(PyTuple_GET_ITEM(shape, axis));
  }
  slot.nbytes = count * (dtype.bits / 8) * dtype.lanes;
  return !PyErr_Occurred() && unbox(constant, &slot.constant);
}

void remove_site(PyObject* capsule) {
  std::shared_ptr<const CallSite> site;  // released after the lock, since that may run Python code
  std::lock_guard lock(sites_lock);
  auto found = sites.find(reinterpret_cast<int64_t>(PyCapsule_GetPointer(capsule, nullptr)));
  site = std::move(found->second);
  sites.erase(found);
}

// The site lasts as long as the capsule that is returned.
PyObject* add_xla_site(PyObject*, PyObject* args) {
  auto site = std::make_shared<CallSite>();
  long long number;
  const char* name;
  PyObject *functions, *slots, *get_item, *index, *function;
  if (!PyArg_ParseTuple(args, "LsO!O!Opp", &number, &name, &PyDict_Type, &functions, &PyList_Type,
                        &slots, &get_item, &site->borrows, &site->waits) ||
      !unbox(get_item, &site->get_item)) {
    return nullptr;
  }
  site->name = name;
  for (Py_ssize_t at = 0; PyDict_Next(functions, &at, &index, &function);) {
    if (!unbox(function, &site->functions[PyLong_AsLong(index)])) return nullptr;
  }
  for (Py_ssize_t i = 0; i < PyList_GET_SIZE(slots); ++i) {
    if (!read_slot(PyList_GET_ITEM(slots, i), site.get())) return nullptr;
  }
  PyObject* capsule = PyCapsule_New(reinterpret_cast<void*>(number), nullptr, remove_site);
  std::lock_guard lock(sites_lock);
  if (capsule) sites[number] = std::move(site);
  return capsule;
}

PyObject* connect_xla_to_cuda(PyObject*, PyObject* args) {
  const bool parsed = PyArg_ParseTuple(args, "KK", &driver.synchronize_stream, &driver.copy);
  return parsed ? Py_NewRef(Py_None) : nullptr;
}

PyObject* xla_dispatcher(PyObject*, PyObject*) {
  return PyLong_FromVoidPtr(reinterpret_cast<void*>(dispatch));
}

PyObject* is_in_xla_call(PyObject*, PyObject*) { return PyBool_FromLong(calls_in_progress); }

PyMethodDef functions[] = {
    {"add_xla_site", add_xla_site, METH_VARARGS, nullptr},
    {"connect_xla_to_cuda", connect_xla_to_cuda, METH_VARARGS, nullptr},
    {"xla_dispatcher", xla_dispatcher, METH_NOARGS, nullptr},
    {"is_in_xla_call", is_in_xla_call, METH_NOARGS, nullptr},
    {},
};

}  // namespace

bool is_within_xla_call() { return calls_in_progress; }

bool add_xla_dispatch(PyObject* module) { return PyModule_AddFunctions(module, functions) == 0; }

}  // namespace dlhub
