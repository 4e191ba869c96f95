// TVM's pool keeps a block of every size for good, and without a pool each call faults its pages in
// again. So the VM runs without one, and finds these in place of its built-ins.
#include "runtime/storage.h"

#include <list>

#include "ffi.h"

namespace dlhub {
namespace {

// The VM holds a result until its next call ends, so that block is free only for the one after.
constexpr int kCallsKept = 2;

// What a built-in allocated. Each array in it holds a reference.
struct Block {
  bool is_free() const {
    return static_cast<uint32_t>(
               __atomic_load_n(&storage.v_obj->combined_ref_count, __ATOMIC_ACQUIRE)) == 1;
  }

  Value storage;
  const Value* built_in = nullptr;
  int64_t size = 0, device = 0;
  int age = 0;  // in calls since its last use
};

// A function of one VM, with the blocks that its last calls used. It runs one call at a time.
struct Machine {
  Value function;
  std::list<Block> blocks;
};

Value* built_ins;  // For storage and for shapes. They last as long as the process.
thread_local Machine* running;

// The arguments are the VM, a shape, a device's index, a dtype and a scope. 0 if it isn't plain.
int64_t bytes_in(const TVMFFIAny* args, int32_t count) {
  if (count != 5 || args[1].type_index != kTVMFFIShape || args[3].type_index != kTVMFFIDataType) {
    return 0;
  }
  const TVMFFIShapeCell& shape = *TVMFFIShapeGetCellPtr(args[1].v_obj);
  const DLDataType dtype = args[3].v_dtype;
  return shape.size == 1 && dtype.bits * dtype.lanes == 8 ? shape.data[0] : 0;
}

int reuse(const Value* built_in, int64_t size, int64_t device, const TVMFFIAny* args, int32_t count,
          TVMFFIAny* result) {
  if (!running || !size) return call_packed(built_in->v_obj, args, count, result);
  for (Block& block : running->blocks) {
    const bool is_alike =
        block.built_in == built_in && block.size == size && block.device == device;
    if (!is_alike || !block.is_free()) continue;
    block.age = 0;
    return ffi.AnyViewToOwnedAny(&block.storage, result);
  }
  if (const int status = call_packed(built_in->v_obj, args, count, result)) return status;
  Block& block = running->blocks.emplace_back();
  block.built_in = built_in, block.size = size, block.device = device;
  return ffi.AnyViewToOwnedAny(result, &block.storage);
}

int allocate_storage(void*, const TVMFFIAny* args, int32_t count, TVMFFIAny* result) {
  const int64_t size = bytes_in(args, count);
  return reuse(&built_ins[0], size, size ? args[2].v_int64 : 0, args, count, result);
}

// Freeing one takes a lock of TVM's, which a child that was forked meanwhile could never get.
int allocate_shape_heap(void*, const TVMFFIAny* args, int32_t count, TVMFFIAny* result) {
  return reuse(&built_ins[1], count == 2 ? args[1].v_int64 : 0, 0, args, count, result);
}

int run(void* self, const TVMFFIAny* args, int32_t count, TVMFFIAny* result) {
  Machine* machine = static_cast<Machine*>(self);
  Machine* outer = std::exchange(running, machine);
  const int status = call_packed(machine->function.v_obj, args, count, result);
  running = outer;
  machine->blocks.remove_if([](const Block& block) { return block.age == kCallsKept; });
  for (Block& block : machine->blocks) ++block.age;
  return status;
}

PyObject* storage_allocators(PyObject*, PyObject* args) {
  PyObject *storage, *shape_heap;
  if (!built_ins) built_ins = new Value[2];
  if (!PyArg_ParseTuple(args, "OO", &storage, &shape_heap) || !unbox(storage, &built_ins[0]) ||
      !unbox(shape_heap, &built_ins[1])) {
    return nullptr;
  }
  return Py_BuildValue("KK", reinterpret_cast<uint64_t>(allocate_storage),
                       reinterpret_cast<uint64_t>(allocate_shape_heap));
}

PyObject* keeping_storage(PyObject*, PyObject* function) {
  Machine* machine = new Machine;
  const auto release = [](void* self) { delete static_cast<Machine*>(self); };
  Value wrapped;
  if (ffi.FunctionCreate(machine, run, release, &wrapped.v_ptr) != 0) return PyErr_NoMemory();
  wrapped.type_index = kTVMFFIFunction;
  return unbox(function, &machine->function) ? box(&wrapped) : nullptr;
}

PyMethodDef functions[] = {
    {"storage_allocators", storage_allocators, METH_VARARGS, nullptr},
    {"keeping_storage", keeping_storage, METH_O, nullptr},
    {},
};

}  // namespace

bool add_storage_functions(PyObject* module) {
  return PyModule_AddFunctions(module, functions) == 0;
}

}  // namespace dlhub
