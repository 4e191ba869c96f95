#include "runtime/models.h"

#include <atomic>
#include <memory>
#include <vector>

#include "ffi.h"
#include "runtime/scratch.h"

namespace dlhub {
namespace {

using Reserve = std::unique_ptr<scratch::Reserve>;

class Model {
 public:
  ~Model() {
    for (auto& slot : idle_) delete slot.load();
  }

  int call(const TVMFFIAny* args, int32_t count, TVMFFIAny* result) {
    std::vector<TVMFFIAny> all(count + 1, packed(kTVMFFIOpaquePtr, weights.data()));
    std::copy(args, args + count, all.begin());
    Reserve reserve = take_reserve();
    const int status =
        reserve->serve([&] { return call_packed(function.v_obj, all.data(), count + 1, result); });
    put_back(std::move(reserve));
    return status;
  }

  Value function, keeper;
  std::vector<void*> weights;

 private:
  // Each call that is running has one. There is no lock, since a forked child might inherit it
  // held.
  Reserve take_reserve() {
    for (auto& slot : idle_) {
      if (scratch::Reserve* reserve = slot.exchange(nullptr)) return Reserve(reserve);
    }
    return std::make_unique<scratch::Reserve>();
  }

  void put_back(Reserve reserve) {
    for (auto& slot : idle_) {
      if (reserve) reserve.reset(slot.exchange(reserve.release()));
    }
  }

  std::atomic<scratch::Reserve*> idle_[16] = {};
};

PyObject* with_weights(PyObject*, PyObject* args) {
  PyObject *function, *addresses, *keeper;
  auto model = std::make_unique<Model>();
  if (!PyArg_ParseTuple(args, "OO!O", &function, &PyList_Type, &addresses, &keeper) ||
      !unbox(function, &model->function) || !unbox(keeper, &model->keeper)) {
    return nullptr;
  }
  for (Py_ssize_t i = 0; i < PyList_GET_SIZE(addresses); ++i) {
    model->weights.push_back(PyLong_AsVoidPtr(PyList_GET_ITEM(addresses, i)));
  }
  if (PyErr_Occurred()) return nullptr;
  const auto call = [](void* self, const TVMFFIAny* args, int32_t count, TVMFFIAny* result) {
    return static_cast<Model*>(self)->call(args, count, result);
  };
  const auto release = [](void* self) { delete static_cast<Model*>(self); };
  Value joined;
  if (ffi.FunctionCreate(model.release(), call, release, &joined.v_ptr) != 0) {
    return PyErr_NoMemory();
  }
  joined.type_index = kTVMFFIFunction;
  return box(&joined);
}

PyMethodDef functions[] = {
    {"with_weights", with_weights, METH_VARARGS, nullptr},
    {},
};

}  // namespace

bool add_model_functions(PyObject* module) { return PyModule_AddFunctions(module, functions) == 0; }

}  // namespace dlhub
