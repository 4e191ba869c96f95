#include "arguments.h"

#include "converter.h"

namespace dlhub {

bool Arguments::assign_keywords(PyObject* keywords, PyObject* const* values) {
  for (Py_ssize_t i = 0; i < PyTuple_GET_SIZE(keywords); ++i) {
    if (!assign_keyword(PyTuple_GET_ITEM(keywords, i), values[i])) return false;
  }
  return true;
}

bool Arguments::assign_keyword(PyObject* keyword, PyObject* value) {
  if (is_named(keyword, "out")) return value == Py_None || assign_outputs(value);
  if (is_named(keyword, "to")) return value == Py_None || (to = route_for_target(value));
  if (is_named(keyword, "stream")) return value == Py_None;
  if (is_named(keyword, "copy")) return (copy = value) == Py_None || PyBool_Check(value);
  for (size_t i = 0; i < count && !launcher_.variadic; ++i) {
    if (PyUnicode_Compare(items_[i].parameter.name.get(), keyword) == 0) {
      return !std::exchange(items_[i].object, value);
    }
  }
  return false;
}

bool Arguments::assign_outputs(PyObject* value) {
  const bool several = PyTuple_CheckExact(value);
  const Py_ssize_t given = several ? PyTuple_GET_SIZE(value) : 1;
  Py_ssize_t next = 0;
  for (size_t i = 0; i < count; ++i) {
    if (!is_output(i)) continue;
    if (next == given || items_[i].object) return false;
    items_[i].object = several ? PyTuple_GET_ITEM(value, next) : value;
    ++next;
  }
  return next == given;
}

}  // namespace dlhub
