#include "launcher.h"

#include <memory>

#include "descriptor.h"

namespace dlhub {
namespace {

constexpr char* kCapsuleName = nullptr;  // a name would be compared on every call

template <typename Item, int (*parse)(PyObject*, Item*)>
int parse_list(PyObject* list, void* out) {
  auto* items = static_cast<std::vector<Item>*>(out);
  const Py_ssize_t count = PyList_Size(list);
  for (Py_ssize_t i = 0; i < count; ++i) {
    if (!parse(PyList_GET_ITEM(list, i), &items->emplace_back())) return 0;
  }
  return count >= 0;
}

// Reads a dict's item as PyArg_Parse would. False with an error.
template <typename... Out>
bool field(PyObject* record, const char* name, const char* format, Out... out) {
  const Ref value(PyMapping_GetItemString(record, name));
  return value && PyArg_Parse(value.get(), format, out...);
}

bool flag(PyObject* record, const char* name, bool* out) {
  int value = 0;
  const bool parsed = field(record, name, "p", &value);
  *out = value;
  return parsed;
}

int parse_ref(PyObject* object, void* ref) {
  *static_cast<Ref*>(ref) = Ref::borrow(object == Py_Ellipsis ? nullptr : object);
  return 1;
}

int parse_term(PyObject* object, Term* term) {
  return PyArg_Parse(object, "(iL)", &term->operation, &term->operand);
}

int parse_expression(PyObject* object, Expression* expression) {
  return parse_list<Term, parse_term>(object, expression);
}

int parse_parameter(PyObject* record, Parameter* p) {
  const bool parsed =
      field(record, "kind", "i", &p->kind) && field(record, "access", "i", &p->access) &&
      field(record, "name", "O&", parse_ref, &p->name) &&
      field(record, "fallback", "O&", parse_ref, &p->fallback) &&
      flag(record, "on_host", &p->on_host) && flag(record, "optional", &p->optional) &&
      flag(record, "returned", &p->returned) && flag(record, "zeroed", &p->zeroed) &&
      field(record, "dtype", "O&", parse_dtype, &p->dtype) &&
      field(record, "dtype_variable", "i", &p->dtype_variable) &&
      field(record, "size_variable", "i", &p->size_variable) &&
      field(record, "range", "(dd)", &p->lowest, &p->highest) &&
      field(record, "sizes", "O&", parse_list<Expression, parse_expression>, &p->sizes) &&
      field(record, "axes_at", "i", &p->axes_at) &&
      field(record, "axes_variable", "i", &p->axes_variable) &&
      field(record, "needs", "O&", parse_needs, &p->needs);
  for (const Expression& size : p->sizes) {
    if (size.size() == 1) p->simple_sizes.push_back(size[0]);
  }
  p->is_simple = p->simple_sizes.size() == p->sizes.size() && p->axes_at < 0 && p->dtype.bits;
  return parsed;
}

PyObject* make_launcher(PyObject*, PyObject*, PyObject* record) {
  auto l = std::make_unique<Launcher>();
  PyObject* function;
  if (!field(record, "function", "O", &function) ||
      !field(record, "device", "(ii)", &l->device.device_type, &l->device.device_id) ||
      !field(record, "parameters", "O&", parse_list<Parameter, parse_parameter>, &l->parameters) ||
      !flag(record, "variadic", &l->variadic) || !flag(record, "generated", &l->generated) ||
      !flag(record, "pooled", &l->pooled) || !flag(record, "stages", &l->stages) ||
      !flag(record, "on_runtime", &l->on_runtime) ||
      !flag(record, "takes_scratch", &l->takes_scratch) ||
      !flag(record, "is_default", &l->is_default) ||
      !field(record, "variable_count", "i", &l->variable_count) ||
      !field(record, "max_span", "L", &l->max_span) || !unbox(function, &l->function)) {
    return nullptr;
  }
  if (l->function.type_index != kTVMFFIFunction) {
    return PyErr_Format(PyExc_TypeError, "expected a function, got %R", function);
  }
  PyObject* capsule =
      PyCapsule_New(l.get(), kCapsuleName, [](PyObject* self) { delete as_launcher(self); });
  if (capsule) l.release();
  return capsule;
}

PyObject* set_number_types(PyObject*, PyObject* args) {
  if (!PyArg_ParseTuple(args, "O!O!", &PyFrozenSet_Type, &hooks.integer_types, &PyFrozenSet_Type,
                        &hooks.real_types)) {
    return nullptr;
  }
  Py_INCREF(args);  // keeps both for good
  Py_RETURN_NONE;
}

PyMethodDef functions[] = {
    {"make_launcher", method(make_launcher), METH_VARARGS | METH_KEYWORDS, nullptr},
    {"set_number_types", set_number_types, METH_VARARGS, nullptr},
    {},
};

}  // namespace

const Launcher* as_launcher(PyObject* capsule) {
  return static_cast<const Launcher*>(PyCapsule_GetPointer(capsule, kCapsuleName));
}

bool add_launcher_functions(PyObject* module) {
  return PyModule_AddFunctions(module, functions) == 0;
}

}  // namespace dlhub
