// Taking in what a producer exported. Looking and claiming are apart, so a refusal consumes
// nothing.
#pragma once

#include "python.h"
#include "tensor.h"

namespace dlhub {

// Each is false or null, with an ExchangeError, on failure.
bool describe_or_raise(const DLTensor& source, uint32_t flags, LocalTensor* tensor);
bool peek(const DLManagedTensorVersioned* managed, LocalTensor* tensor);
bool peek_capsule(PyObject* capsule, LocalTensor* tensor);

// Python's function. A legacy capsule is read-only if it comes from a shared library whose file
// name begins with `name`.
PyObject* add_immutable_library(PyObject*, PyObject* name);

// An owner that calls the producer's deleter. If it can't be made, the deleter has been called.
PyObject* claim(DLManagedTensorVersioned* managed);
PyObject* claim_capsule(PyObject* capsule);

// The C exchange table that `type` offers, or null.
const DLPackExchangeAPI* exchange_table(PyObject* type);
// Describes `array` through its table, and returns the owner.
PyObject* take_from_table(const DLPackExchangeAPI& table, PyObject* array, LocalTensor* tensor);

}  // namespace dlhub
