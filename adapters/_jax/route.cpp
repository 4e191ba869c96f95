// JAX on the CPU: out through the buffer protocol, and in through a DLPack import of JAX's.
#include "route.h"

#include <cstring>
#include <memory>

#include "capsule.h"
#include "loan.h"

namespace dlhub {
namespace {

uint8_t code_of(char letter) {
  switch (letter) {
    case '?':
      return kDLBool;
    case 'Z':
      return kDLComplex;
    case 'e':
    case 'f':
    case 'd':
      return kDLFloat;
    default:
      return std::strchr("bhilq", letter)   ? kDLInt
             : std::strchr("BHILQ", letter) ? kDLUInt
                                            : UINT8_MAX;
  }
}

DLDataType dtype_of(const Py_buffer& buffer) {
  const char letter = buffer.format[buffer.format[0] == '='];
  return {code_of(letter), static_cast<uint8_t>(buffer.itemsize * 8), 1};
}

// A capsule of the array's Py_buffer, which is much cheaper to make than a memoryview.
PyObject* hold_buffer(PyObject* array) {
  auto buffer = std::make_unique<Py_buffer>();
  if (PyObject_GetBuffer(array, buffer.get(), PyBUF_RECORDS_RO) != 0) return nullptr;
  PyObject* capsule = PyCapsule_New(buffer.get(), nullptr, [](PyObject* self) {
    auto* held = static_cast<Py_buffer*>(PyCapsule_GetPointer(self, nullptr));
    PyBuffer_Release(held);
    delete held;
  });
  if (capsule) {
    buffer.release();
  } else {
    PyBuffer_Release(buffer.get());
  }
  return capsule;
}

class JaxRoute : public Route {
 public:
  bool read(PyObject* array, Reading* reading) override {
    if (!read_buffer(array, reading) && !read_capsule(array, reading)) return false;
    if (const Loan* loan = Loan::find(reading->data, *reading)) {
      reading->flags |= loan->tensor.flags & kBorrowed;
      reading->owner = Ref::borrow(loan->owner);
    }
    return true;
  }

  bool can_wrap(DLDataType dtype) override {
    if (!Route::can_wrap(dtype)) return false;
    if (dtype.bits < (dtype.code == kDLComplex ? 128 : 64)) return true;
    Ref enabled(PyObject_GetAttr(config, x64_name_.get()));
    return enabled.get() == Py_True || decline();
  }

  PyObject* wrap(const Tensor& tensor, PyObject* owner, PyObject* like) override {
    Ref device(like && has_several_places ? PyObject_GetAttr(like, device_name_.get())
                                          : Py_NewRef(first_device));
    Loan* loan = device ? Loan::make(tensor, owner) : nullptr;
    if (!loan) return nullptr;
    loan->remember(tensor.data);
    Ref capsule(loan->capsule(false));
    PyObject* args[] = {capsule.get(), device.get(), Py_None, Py_False};
    return capsule ? PyObject_Vectorcall(import, args, 4, nullptr) : nullptr;
  }

  bool current_stream(DLDevice, void**) override { return false; }

  PyObject *import, *config, *first_device;

 private:
  // Waits for the values, and keeps the buffer through deletion and donation.
  bool read_buffer(PyObject* array, Reading* reading) {
    Ref memory(hold_buffer(array));
    if (!memory) return decline();
    const auto& buffer = *static_cast<Py_buffer*>(PyCapsule_GetPointer(memory.get(), nullptr));
    int64_t* strides = reading->stride_room();
    for (int i = 0; i < buffer.ndim; ++i) strides[i] = buffer.strides[i] / buffer.itemsize;
    auto* shape = reinterpret_cast<int64_t*>(buffer.shape);  // two names for one on macOS
    const DLTensor source = {buffer.buf, {kDLCPU, 0}, buffer.ndim, dtype_of(buffer), shape, strides,
                             0};
    reading->owner = std::move(memory);
    return !reading->describe(source, kReadOnly);
  }

  // bfloat16 and float8 have no buffer format.
  bool read_capsule(PyObject* array, Reading* reading) {
    // jaxlib crashes when a deleted array is asked for its platform.
    if (Ref(PyObject_CallMethod(array, "is_deleted", nullptr)).get() != Py_False) return decline();
    Ref platform(PyObject_CallMethod(array, "platform", nullptr));
    if (!platform || !is_named(platform.get(), "cpu")) return decline();
    Ref capsule(PyObject_CallMethod(array, "__dlpack__", nullptr));
    if (!capsule || !peek_capsule(capsule.get(), reading) || reading->dtype.bits < 8)
      return decline();
    reading->flags |= kReadOnly;
    reading->owner = Ref(claim_capsule(capsule.get()));
    return reading->owner || decline();
  }

  Ref x64_name_{PyUnicode_InternFromString("jax_enable_x64")};
  Ref device_name_{PyUnicode_InternFromString("device")};
};

PyObject* jax_route(PyObject*, PyObject* args) {
  auto* route = new JaxRoute;
  int several_devices;
  if (!PyArg_ParseTuple(args, "OOOp", &route->import, &route->config, &route->first_device,
                        &several_devices)) {
    return nullptr;
  }
  route->has_several_places = several_devices;
  Py_INCREF(args);
  return route_capsule(route);
}

PyMethodDef functions[] = {{"jax_route", jax_route, METH_VARARGS, nullptr}, {}};

}  // namespace

bool add_jax_route(PyObject* module) { return PyModule_AddFunctions(module, functions) == 0; }

}  // namespace dlhub
