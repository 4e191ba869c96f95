#include "route.h"

#include "descriptor.h"

namespace dlhub {
namespace {

auto& by_name = *new std::vector<RouteEntry>;

PyObject* install_route(PyObject*, PyObject* args, PyObject* named) {
  static const char* names[] = {"route",      "framework",  "name",          "needs",
                                "precedence", "holds_host", "has_arrays",    "makes",
                                "empty",      "deliver",    "stream_handle", "mark_written",
                                "export_on",  "adopt",      "lends_scratch", "pools_per_graph",
                                nullptr};
  Route* route;
  Needs needs;
  int precedence, holds_host, has_arrays, lends_scratch, pools_per_graph;
  PyObject *framework, *name, *makes, *empty, *deliver, *stream_handle, *mark_written, *export_on,
      *adopt;
  if (!PyArg_ParseTupleAndKeywords(args, named, "O&OOO&ippOOOOOOOpp", const_cast<char**>(names),
                                   parse_route, &route, &framework, &name, parse_needs, &needs,
                                   &precedence, &holds_host, &has_arrays, &makes, &empty, &deliver,
                                   &stream_handle, &mark_written, &export_on, &adopt,
                                   &lends_scratch, &pools_per_graph)) {
    return nullptr;
  }
  route->framework = Py_NewRef(framework);
  route->makes = Py_NewRef(makes);
  route->empty = Py_NewRef(empty);
  route->deliver = Py_NewRef(deliver);
  route->stream_handle = Py_NewRef(stream_handle);
  route->mark_written_in_python = Py_NewRef(mark_written);
  route->export_on = Py_NewRef(export_on);
  route->adopt = Py_NewRef(adopt);
  route->holds_host = holds_host;
  route->has_arrays = has_arrays;
  route->lends_scratch = lends_scratch;
  route->pools_per_graph = pools_per_graph;
  route->needs = needs;
  route->precedence = precedence;
  if (!PyUnicode_CheckExact(name)) Py_RETURN_NONE;
  Py_INCREF(name);
  PyUnicode_InternInPlace(&name);
  by_name.insert(by_name.begin(), {name, route});  // it hides an earlier one of that name
  Py_RETURN_NONE;
}

PyObject* bind_type(PyObject*, PyObject* args) {
  PyObject* type;
  Route* route;
  if (!PyArg_ParseTuple(args, "O!O&", &PyType_Type, &type, parse_route, &route)) return nullptr;
  routes_by_type.push_back({Py_NewRef(type), route});
  Py_RETURN_NONE;
}

PyObject* forget_types(PyObject*, PyObject*) {
  for (RouteEntry entry : std::exchange(routes_by_type, {})) Py_DECREF(entry.key);
  Py_RETURN_NONE;
}

// The adapter vouches that `array` is of its framework.
PyObject* read(PyObject*, PyObject* args) {
  PyObject* array;
  Route* route;
  if (!PyArg_ParseTuple(args, "OO&", &array, parse_route, &route)) return nullptr;
  Reading reading;
  if (!route->read(array, &reading)) Py_RETURN_NONE;
  Ref owner(route->owner_of(array, reading));
  return owner ? make_view(reading, owner.get()) : nullptr;
}

PyObject* recall(PyObject*, PyObject* args) {
  PyObject* array;
  Route* route;
  Descriptor* view;
  if (!PyArg_ParseTuple(args, "OO&O&", &array, parse_route, &route, parse_view, &view))
    return nullptr;
  Reading reading;
  reading.assign(view->tensor, reading.dims);
  reading.owner = Ref::borrow(view->owner);
  route->recall(array, &reading);
  return make_view(reading, reading.owner.get());
}

PyObject* wrap(PyObject*, PyObject* args) {
  Route* route;
  Descriptor* view;
  PyObject* like = nullptr;
  if (!PyArg_ParseTuple(args, "O&O&|O", parse_route, &route, parse_view, &view, &like) ||
      !view->claim()) {
    return nullptr;
  }
  return route->wrap(view->tensor, view->owner, like);
}

PyObject* pin(PyObject*, PyObject* args) {
  PyObject* array;
  Route* route;
  if (!PyArg_ParseTuple(args, "OO&", &array, parse_route, &route)) return nullptr;
  route->pin(array);
  Py_RETURN_NONE;
}

PyMethodDef functions[] = {
    {"install_route", method(install_route), METH_VARARGS | METH_KEYWORDS, nullptr},
    {"bind_type", bind_type, METH_VARARGS, nullptr},
    {"forget_types", forget_types, METH_NOARGS, nullptr},
    {"read", read, METH_VARARGS, nullptr},
    {"recall", recall, METH_VARARGS, nullptr},
    {"wrap", wrap, METH_VARARGS, nullptr},
    {"pin", pin, METH_VARARGS, nullptr},
    {},
};

}  // namespace

bool Route::ask_about(DLDataType dtype) {
  Ref answer(PyObject_CallFunction(makes, "iii", dtype.code, dtype.bits, dtype.lanes));
  if (!answer) return decline();
  asked_.set(slot(dtype));
  return dtypes_[slot(dtype)] = answer.get() == Py_True;
}

PyObject* Route::wrap(const Tensor& tensor, PyObject* owner, PyObject*) {
  Ref view(make_view(tensor, owner));
  return view ? PyObject_CallOneArg(deliver, view.get()) : nullptr;
}

bool Route::current_stream(DLDevice device, void** stream) {
  Ref index(PyLong_FromLong(device.device_id));
  Ref handle(index ? PyObject_CallOneArg(stream_handle, index.get()) : nullptr);
  if (!handle || handle.get() == Py_None) return decline();
  *stream = PyLong_AsVoidPtr(handle.get());
  return !PyErr_Occurred() || decline();
}

Route* route_for_name(PyObject* name) {
  for (const RouteEntry& entry : by_name) {
    if (entry.key == name) return entry.route;
  }
  if (!PyUnicode_CheckExact(name)) return nullptr;
  for (const RouteEntry& entry : by_name) {
    if (PyUnicode_Compare(entry.key, name) == 0) return entry.route;
  }
  return nullptr;
}

Route* route_for_framework(PyObject* framework) {
  for (const RouteEntry& entry : by_name) {
    if (entry.route->framework == framework) return entry.route;
  }
  return nullptr;
}

bool read_view(PyObject* array, Reading* reading, Route** route) {
  const Descriptor* view = as_descriptor(array);
  if (!view || view->unclaimed) return false;
  reading->assign(view->tensor, reading->dims);
  reading->owner = Ref::borrow(view->owner);
  *route = route_for_framework(view->framework);
  return true;
}

PyObject* route_capsule(Route* route) { return PyCapsule_New(route, "dlhub.route", nullptr); }

int parse_route(PyObject* capsule, void* route) {
  *static_cast<Route**>(route) = static_cast<Route*>(PyCapsule_GetPointer(capsule, "dlhub.route"));
  return !PyErr_Occurred();
}

bool add_route_functions(PyObject* module) { return PyModule_AddFunctions(module, functions) == 0; }

}  // namespace dlhub
