// The little that the core needs on top of CPython's API.
#pragma once

#define PY_SSIZE_T_CLEAN
#include <Python.h>
#include <structmember.h>
#include <unistd.h>

#include <cstdint>
#include <utility>

namespace dlhub {

// An owned reference.
class Ref {
 public:
  Ref() = default;
  explicit Ref(PyObject* owned) : object_(owned) {}
  Ref(Ref&& other) noexcept : object_(other.release()) {}
  Ref& operator=(Ref&& other) noexcept {
    std::swap(object_, other.object_);
    return *this;
  }
  ~Ref() { Py_XDECREF(object_); }

  static Ref borrow(PyObject* object) { return Ref(Py_XNewRef(object)); }
  PyObject* get() const { return object_; }
  PyObject* release() { return std::exchange(object_, nullptr); }
  explicit operator bool() const { return object_ != nullptr; }

 private:
  PyObject* object_ = nullptr;
};

// Sets a pending exception aside, so that a deleter may run Python code.
class SavedError {
 public:
  SavedError() {
    if (PyErr_Occurred()) PyErr_Fetch(&type_, &value_, &traceback_);
  }
  ~SavedError() {
    if (type_) PyErr_Restore(type_, value_, traceback_);
  }

 private:
  PyObject *type_ = nullptr, *value_ = nullptr, *traceback_ = nullptr;
};

// At exit CPython unwinds a daemon thread that asks for the GIL. That would run our destructors
// without it, or abort in a noexcept frame, so the thread is parked instead.
template <typename Acquire>
void acquire_or_park(Acquire acquire) {
  try {
    acquire();
  } catch (...) {
    for (;;) pause();
  }
}

template <typename Work>
void without_gil(Work work) {
  PyThreadState* thread = PyEval_SaveThread();
  work();
  acquire_or_park([&] { PyEval_RestoreThread(thread); });
}

template <typename Work>
void with_gil(Work work) {
  PyGILState_STATE state{};
  acquire_or_park([&] { state = PyGILState_Ensure(); });
  work();
  PyGILState_Release(state);
}

// A native route that fails leaves the explanation to the Python plan.
inline bool decline() {
  if (PyErr_ExceptionMatches(PyExc_KeyboardInterrupt)) PyErr_SetInterrupt();  // raised again soon
  PyErr_Clear();
  return false;
}

inline bool is_named(PyObject* text, const char* name) {
  return PyUnicode_CompareWithASCIIString(text, name) == 0;
}

inline PyObject* tuple_of(const int64_t* values, int count) {
  Ref tuple(PyTuple_New(count));
  for (int i = 0; tuple && i < count; ++i) {
    PyObject* item = PyLong_FromLongLong(values[i]);
    if (!item) return nullptr;
    PyTuple_SET_ITEM(tuple.get(), i, item);
  }
  return tuple.release();
}

template <typename Function>
PyCFunction method(Function function) {
  return reinterpret_cast<PyCFunction>(reinterpret_cast<void (*)()>(function));
}

// A class method. Defining `__call__` in Python took these slots over. Tracers read the method;
// calls use the slots.
inline PyObject* restore_native_call(PyObject* type, PyObject*) {
  reinterpret_cast<PyTypeObject*>(type)->tp_call = PyVectorcall_Call;
  reinterpret_cast<PyTypeObject*>(type)->tp_flags |= Py_TPFLAGS_HAVE_VECTORCALL;
  Py_RETURN_NONE;
}

// What the Python half hands over at import.
struct Hooks {
  PyTypeObject* view_class = nullptr;
  PyObject* exchange_error = nullptr;
  PyObject* decode_dtype = nullptr;
  PyObject* decode_device = nullptr;
  // The sets of types that count as an int and as a float, besides Python's own.
  PyObject *integer_types = nullptr, *real_types = nullptr;
  bool is_profiling = false;  // copies are then left to the plan, which records them
};
inline Hooks hooks;

}  // namespace dlhub
