// A generic kernel's call: the route whose static values match, and whose variant takes the rest.
#include <cmath>

#include "arguments.h"
#include "kernel.h"

namespace dlhub {
namespace {

// The fields of Route in _kernels/generic/routes.py.
enum Field { kVariant, kKeywords, kGuards, kPicks, kOptions, kIsInferred, kNesting };
// Those of Capture in _kernels/generic/captures.py.
enum CaptureField { kHolder, kKey, kIsItem, kValue };

// Unlike Python's equality, this tells 1 from True and from 1.0. `known` is of Python's own types.
bool is_same(PyObject* known, PyObject* given) {
  if (known == given) return true;
  if (Py_TYPE(known) != Py_TYPE(given)) return false;
  if (PyFloat_CheckExact(known)) {
    const double a = PyFloat_AS_DOUBLE(known), b = PyFloat_AS_DOUBLE(given);
    return a == b && std::signbit(a) == std::signbit(b);
  }
  if (!PyTuple_CheckExact(known)) return PyObject_RichCompareBool(known, given, Py_EQ) == 1;
  if (Py_SIZE(known) != Py_SIZE(given)) return false;
  for (Py_ssize_t i = 0; i < Py_SIZE(known); ++i) {
    if (!is_same(PyTuple_GET_ITEM(known, i), PyTuple_GET_ITEM(given, i))) return false;
  }
  return true;
}

bool passes(PyObject* guard, PyObject* value) {
  if (guard == Py_Ellipsis) return true;
  if (PyTuple_CheckExact(guard)) return is_same(PyTuple_GET_ITEM(guard, 0), value);
  return guard == reinterpret_cast<PyObject*>(Py_TYPE(value));
}

// Whether each name that the function read is still the object that it was traced with.
bool are_current(PyObject* captures) {
  for (Py_ssize_t i = 0; captures && i < Py_SIZE(captures); ++i) {
    const Ref capture = Ref::borrow(PyList_GET_ITEM(captures, i));
    const auto field = [&](CaptureField index) { return PyTuple_GET_ITEM(capture.get(), index); };
    const auto read = field(kIsItem) == Py_True ? PyObject_GetItem : PyObject_GetAttr;
    const Ref now(read(field(kHolder), field(kKey)));
    if (!now) PyErr_Clear();
    if (now.get() != field(kValue)) return false;
  }
  return true;
}

// A copy of `nesting`, with the result of that number in place of each int.
PyObject* nested(PyObject* nesting, PyObject* results) {
  if (PyLong_CheckExact(nesting)) {
    if (!PyTuple_CheckExact(results)) return Py_NewRef(results);
    return Py_XNewRef(PyTuple_GetItem(results, PyLong_AsSsize_t(nesting)));
  }
  if (PyDict_CheckExact(nesting)) {
    Ref copy(PyDict_New());
    PyObject *key, *value;
    for (Py_ssize_t at = 0; copy && PyDict_Next(nesting, &at, &key, &value);) {
      const Ref item(nested(value, results));
      if (!item || PyDict_SetItem(copy.get(), key, item.get()) < 0) return nullptr;
    }
    return copy.release();
  }
  if (!PyList_CheckExact(nesting) && !PyTuple_CheckExact(nesting)) return Py_NewRef(nesting);
  Ref copy(PyList_New(0));
  for (Py_ssize_t i = 0; copy && i < Py_SIZE(nesting); ++i) {
    const Ref item(nested(PySequence_Fast_GET_ITEM(nesting, i), results));
    if (!item || PyList_Append(copy.get(), item.get()) < 0) return nullptr;
  }
  return copy && PyTuple_CheckExact(nesting) ? PyList_AsTuple(copy.get()) : copy.release();
}

PyObject* try_route(PyObject* route, PyObject* const* args, size_t count, PyObject* keywords) {
  const auto field = [route](Field index) { return PyTuple_GET_ITEM(route, index); };
  PyObject *guards = field(kGuards), *picks = field(kPicks), *options = field(kOptions);
  if (keywords ? !is_same(field(kKeywords), keywords) : Py_SIZE(field(kKeywords))) return nullptr;
  const Py_ssize_t given = count + Py_SIZE(field(kKeywords));
  PyObject* picked[Arguments::kMost];
  if (Py_SIZE(guards) != given || Py_SIZE(picks) > Py_ssize_t{Arguments::kMost}) return nullptr;
  for (Py_ssize_t i = 0; i < given; ++i) {
    if (!passes(PyTuple_GET_ITEM(guards, i), args[i])) return nullptr;
  }
  for (Py_ssize_t i = 0; i < Py_SIZE(picks); ++i) {
    PyObject* pick = PyTuple_GET_ITEM(picks, i);
    picked[i] = PyLong_CheckExact(pick) ? args[PyLong_AsSsize_t(pick)] : PyTuple_GET_ITEM(pick, 0);
  }
  Ref results(try_launchers(reinterpret_cast<Kernel*>(field(kVariant)), picked,
                            Py_SIZE(picks) - Py_SIZE(options), Py_SIZE(options) ? options : nullptr,
                            field(kIsInferred) == Py_True));
  if (!results || field(kNesting) == Py_None) return results.release();
  return nested(field(kNesting), results.get());
}

}  // namespace

PyObject* try_routes(Kernel* kernel, PyObject* const* args, size_t count, PyObject* keywords) {
  if (!are_current(kernel->captures)) return nullptr;
  const Py_ssize_t first = kernel->last_route;
  // Another thread may change the list whenever Python code runs, so its size is read anew.
  for (Py_ssize_t turn = 0; turn < Py_SIZE(kernel->routes); ++turn) {
    Py_ssize_t index = first + turn;
    if (index >= Py_SIZE(kernel->routes)) index %= Py_SIZE(kernel->routes);
    const Ref route = Ref::borrow(PyList_GET_ITEM(kernel->routes, index));
    PyObject* result = try_route(route.get(), args, count, keywords);
    if (result) kernel->last_route = index;
    if (result || PyErr_Occurred()) return result;
  }
  return nullptr;
}

}  // namespace dlhub
