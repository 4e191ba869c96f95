// The native face of `convert`.
#include <cstddef>

#include "converter.h"

namespace dlhub {
namespace {

PyObject* attempt(PyObject* const* args, size_t count, PyObject* keywords) {
  Converter converter;
  return count && converter.configure(args, count, keywords, 1) ? converter.convert(args[0])
                                                                : nullptr;
}

// `convert`'s result, or None.
PyObject* try_convert(PyObject*, PyObject* const* args, Py_ssize_t count, PyObject* keywords) {
  PyObject* converted = attempt(args, count, keywords);
  return converted ? converted : Py_NewRef(Py_None);
}

PyObject* connect_convert(PyObject*, PyObject* args) {
  if (!PyArg_ParseTuple(args, "OOO!", &Recipe::maker, &Converter::default_opener, &PyType_Type,
                        &Recipe::framework_class))
    return nullptr;
  Py_INCREF(args);  // keeps them for good
  Py_RETURN_NONE;
}

PyObject* forget_recipes(PyObject*, PyObject*) {
  Recipe::forget_all();
  Py_RETURN_NONE;
}

// The base of `dlhub.convert`'s class. A Python function's frame would cost more than the rest.
struct Function {
  PyObject head;
  vectorcallfunc vectorcall;
};

// A tracer of bytecode, such as Dynamo, would compile the Python that a `Converter` calls.
bool are_frames_intercepted() {
  return _PyInterpreterState_GetEvalFrameFunc(PyInterpreterState_Get()) != _PyEval_EvalFrameDefault;
}

PyObject* call(PyObject* self, PyObject* const* args, size_t flagged_count, PyObject* keywords) {
  if (!are_frames_intercepted()) {
    if (PyObject* made = attempt(args, PyVectorcall_NARGS(flagged_count), keywords)) return made;
  }
  static PyObject* name = PyUnicode_InternFromString("__wrapped__");
  Ref planned(PyObject_GetAttr(self, name));
  return planned ? PyObject_Vectorcall(planned.get(), args, flagged_count, keywords) : nullptr;
}

PyObject* create(PyTypeObject* type, PyObject*, PyObject*) {
  PyObject* self = type->tp_alloc(type, 0);
  if (self) reinterpret_cast<Function*>(self)->vectorcall = call;
  return self;
}

PyMethodDef methods[] = {
    {"_restore_native_call", restore_native_call, METH_CLASS | METH_NOARGS, nullptr},
    {},
};

PyMemberDef members[] = {
    {"__vectorcalloffset__", T_PYSSIZET, offsetof(Function, vectorcall), READONLY, nullptr},
    {},
};

PyType_Slot slots[] = {
    {Py_tp_new, reinterpret_cast<void*>(create)},
    {Py_tp_call, reinterpret_cast<void*>(PyVectorcall_Call)},
    {Py_tp_methods, methods},
    {Py_tp_members, members},
    {},
};

PyType_Spec spec = {"dlhub._native.NativeConvert", sizeof(Function), 0,
                    Py_TPFLAGS_DEFAULT | Py_TPFLAGS_BASETYPE | Py_TPFLAGS_HAVE_VECTORCALL, slots};

PyMethodDef functions[] = {
    {"try_convert", method(try_convert), METH_FASTCALL | METH_KEYWORDS, nullptr},
    {"connect_convert", connect_convert, METH_VARARGS, nullptr},
    {"forget_recipes", forget_recipes, METH_NOARGS, nullptr},
    {},
};

}  // namespace

bool add_convert_functions(PyObject* module) {
  Ref type(PyType_FromSpec(&spec));
  return type && PyModule_AddType(module, reinterpret_cast<PyTypeObject*>(type.get())) == 0 &&
         PyModule_AddFunctions(module, functions) == 0;
}

}  // namespace dlhub
