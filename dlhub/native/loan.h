// Memory that dlhub has lent to a consumer. Every export is a Loan, with the one deleter.
#pragma once

#include <tvm/ffi/c_api.h>

#include "python.h"
#include "tensor.h"

namespace dlhub {

// What tvm-ffi expects before each object. Its older headers lack the type.
struct AllocationHeader {
  void (*delete_space)(void*);
};

struct Loan {
  static constexpr uint64_t kOneStrongAndOneWeak = 1 | uint64_t{1} << 32;

  union {
    DLManagedTensorVersioned versioned;
    DLManagedTensor legacy;
  } managed;
  PyObject* owner;
  const void* key;
  Loan* next_due;
  // These three, in this order, are an owned TVM tensor, which saves an allocation per argument.
  AllocationHeader tvm_header;
  TVMFFIObject tvm_object;
  Tensor tensor;

  // Null, with an error, if memory is short. The consumer calls one of the three deleters, once.
  static Loan* make(const Tensor& tensor, PyObject* owner);
  DLManagedTensorVersioned* as_versioned();
  DLManagedTensor* as_legacy();
  static Loan* behind(const DLManagedTensorVersioned* managed);
  static Loan* behind(const DLManagedTensor* managed);
  static Loan* behind(TVMFFIObject* tvm_tensor);
  // Whether anyone but the caller has kept `tvm_object`.
  bool is_kept() const {
    return __atomic_load_n(&tvm_object.combined_ref_count, __ATOMIC_ACQUIRE) !=
           kOneStrongAndOneWeak;
  }

  // A consumer's array may come back to the hub. Found under `key`, the consumer's own identity for
  // the memory, the loan gives it its first owner and its read-only flag, so no chain builds up.
  void remember(const void* key);
  static Loan* find(const void* key, const Tensor& tensor);

  // Safe on any thread, with or without the GIL, and at exit.
  void end() noexcept;
  // For the lender, which holds the GIL, when nobody else has the loan.
  void cancel();
  // A capsule that takes the loan over. On failure the loan ends.
  PyObject* capsule(bool is_versioned, bool is_copy = false);
};

// For `atexit`: from here on only the exiting thread may wait for the GIL.
void close_loans();

}  // namespace dlhub
