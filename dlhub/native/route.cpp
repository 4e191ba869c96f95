#include "route.h"

#include "capsule.h"
#include "descriptor.h"
#include "host.h"

namespace dlhub {
namespace {

auto& by_name = *new std::vector<RouteEntry>;

// For frameworks whose `__dlpack__(stream=-1)` is quick and truthful.
class ProtocolRoute : public Route {
 public:
  bool read(PyObject* array, Reading* reading) override {
    PyObject* args[] = {array, unordered_.get(), version_.get()};
    Ref capsule(PyObject_VectorcallMethod(name_.get(), args, 1, keywords_.get()));
    if (!capsule || !peek_capsule(capsule.get(), reading)) return decline();
    reading->owner = Ref(claim_capsule(capsule.get()));
    return reading->owner || decline();
  }

 private:
  Ref name_{PyUnicode_InternFromString("__dlpack__")};
  Ref keywords_{Py_BuildValue("NN", PyUnicode_InternFromString("stream"),
                              PyUnicode_InternFromString("max_version"))};
  Ref unordered_{PyLong_FromLong(-1)};
  Ref version_{Py_BuildValue("ii", kVersion.major, kVersion.minor)};
};

int parse_route(PyObject* capsule, void* route) {
  *static_cast<Route**>(route) = static_cast<Route*>(PyCapsule_GetPointer(capsule, "dlhub.route"));
  return !PyErr_Occurred();
}

PyObject* protocol_route(PyObject*, PyObject*) { return route_capsule(new ProtocolRoute); }

PyObject* install_route(PyObject*, PyObject* args, PyObject* named) {
  static const char* names[] = {"route",        "framework", "name",  "needs",   "precedence",
                                "holds_host",   "dtypes",    "empty", "deliver", "stream_handle",
                                "mark_written", "export_on", "adopt", nullptr};
  Route* route;
  Needs needs;
  int precedence, holds_host;
  PyObject *framework, *name, *dtypes, *empty, *deliver, *stream_handle, *mark_written, *export_on,
      *adopt;
  if (!PyArg_ParseTupleAndKeywords(args, named, "O&OUO&ipO!OOOOOO", const_cast<char**>(names),
                                   parse_route, &route, &framework, &name, parse_needs, &needs,
                                   &precedence, &holds_host, &PyList_Type, &dtypes, &empty,
                                   &deliver, &stream_handle, &mark_written, &export_on, &adopt)) {
    return nullptr;
  }
  for (Py_ssize_t i = 0; i < PyList_GET_SIZE(dtypes); ++i) {
    DLDataType dtype;
    if (!parse_dtype(PyList_GET_ITEM(dtypes, i), &dtype)) return nullptr;
    route->dtypes.set(Route::slot(dtype));
  }
  route->framework = Py_NewRef(framework);
  route->empty = Py_NewRef(empty);
  route->deliver = Py_NewRef(deliver);
  route->stream_handle = Py_NewRef(stream_handle);
  route->mark_written_in_python = Py_NewRef(mark_written);
  route->export_on = Py_NewRef(export_on);
  route->adopt = Py_NewRef(adopt);
  route->holds_host = holds_host;
  route->needs = needs;
  route->precedence = precedence;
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

PyObject* wrap_copy(Route* target, const Tensor& source) {
  constexpr int64_t kBriefCopy = 64 << 10;  // not worth releasing the GIL for
  LocalTensor copy;
  Ref owner(allocate_like(source, 0, target->needs.align, &copy));
  if (!owner) return decline(), Py_NewRef(Py_None);
  if (source.nbytes() <= kBriefCopy) {
    copy_elements(copy, source);
  } else {
    without_gil([&] { copy_elements(copy, source); });
  }
  return target->wrap(copy, owner.get(), nullptr);
}

// `convert(array, to, readonly=, copy=)` for an ordinary host array; else None.
PyObject* convert_plainly(PyObject*, PyObject* const* args, Py_ssize_t count) {
  if (count != 4) return PyErr_Format(PyExc_TypeError, "expected 4 arguments");
  PyObject *array = args[0], *readonly = args[2], *copy = args[3];
  Route *source, *target = route_for_name(args[1]);
  Reading reading;
  if (!target || !PyBool_Check(readonly) || (copy != Py_None && !PyBool_Check(copy)) ||
      !read_array(array, &reading, &source) || !reading.on_host() || reading.dtype.bits < 8 ||
      !target->can_wrap_on_host(reading.dtype)) {
    Py_RETURN_NONE;
  }
  const bool is_view = as_descriptor(array), at_home = source == target && !is_view;
  Needs needs = target->needs;
  needs.writable &= readonly == Py_False && !at_home;
  if (copy == Py_True || misfit(reading, needs)) {
    return copy == Py_False || at_home ? Py_NewRef(Py_None) : wrap_copy(target, reading);
  }
  if (at_home) return Py_NewRef(array);
  if (is_view) return target->wrap(reading, reading.owner.get(), nullptr);
  source->pin(array);
  Ref owner(source->owner_of(array, reading));
  return owner ? target->wrap(reading, owner.get(), nullptr) : nullptr;
}

PyMethodDef functions[] = {
    {"protocol_route", protocol_route, METH_NOARGS, nullptr},
    {"install_route", method(install_route), METH_VARARGS | METH_KEYWORDS, nullptr},
    {"bind_type", bind_type, METH_VARARGS, nullptr},
    {"forget_types", forget_types, METH_NOARGS, nullptr},
    {"read", read, METH_VARARGS, nullptr},
    {"recall", recall, METH_VARARGS, nullptr},
    {"wrap", wrap, METH_VARARGS, nullptr},
    {"pin", pin, METH_VARARGS, nullptr},
    {"convert_plainly", method(convert_plainly), METH_FASTCALL, nullptr},
    {},
};

}  // namespace

PyObject* Route::wrap(const Tensor& tensor, PyObject* owner, PyObject*) {
  Ref view(make_view(tensor, owner));
  return view ? PyObject_CallFunction(deliver, "O", view.get()) : nullptr;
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

bool add_route_functions(PyObject* module) { return PyModule_AddFunctions(module, functions) == 0; }

}  // namespace dlhub
