#include "capsule.h"

#include <dlfcn.h>

#include <cstring>
#include <string>
#include <unordered_map>
#include <vector>

#include "loan.h"

namespace dlhub {
namespace {

template <typename Managed>
void call_deleter(Managed* managed) {
  SavedError saved;
  if (managed->deleter) managed->deleter(managed);
}

template <typename Managed>
PyObject* owner_of(Managed* managed) {
  if (Loan* loan = Loan::behind(managed)) {
    PyObject* first_owner = Py_NewRef(loan->owner);
    loan->end();
    return first_owner;
  }
  PyObject* owner = PyCapsule_New(managed, nullptr, [](PyObject* self) {
    call_deleter(static_cast<Managed*>(PyCapsule_GetPointer(self, nullptr)));
  });
  if (!owner) call_deleter(managed);
  return owner;
}

auto& immutable_libraries = *new std::vector<std::string>;  // how their file names begin

// A legacy tensor has no read-only flag, but its deleter tells which library made it.
bool is_immutable(const DLManagedTensor& managed) {
  static auto& known = *new std::unordered_map<void*, bool>;
  const auto [entry, is_new] = known.try_emplace(reinterpret_cast<void*>(managed.deleter), false);
  Dl_info library;
  if (is_new && dladdr(entry->first, &library) && library.dli_fname) {
    const std::string path = library.dli_fname, file = path.substr(path.rfind('/') + 1);
    for (const std::string& start : immutable_libraries) entry->second |= file.find(start) == 0;
  }
  return entry->second;
}

// The managed tensor of an unused DLPack capsule.
void* open(PyObject* capsule, bool* is_versioned) {
  const char* name = PyCapsule_CheckExact(capsule) ? PyCapsule_GetName(capsule) : nullptr;
  *is_versioned = name && std::strcmp(name, "dltensor_versioned") == 0;
  if (*is_versioned || (name && std::strcmp(name, "dltensor") == 0)) {
    return PyCapsule_GetPointer(capsule, name);
  }
  if (name && std::strncmp(name, "used_dltensor", 13) == 0) {
    return PyErr_Format(
        hooks.exchange_error,
        "must be an unused DLPack capsule, got one that was already used. A capsule "
        "can be consumed once: export a new one, or keep a dlhub.view of the array");
  }
  return PyErr_Format(hooks.exchange_error,
                      "must give a capsule named 'dltensor_versioned' or 'dltensor', got %.100s. "
                      "Pass the array itself",
                      name ? name : Py_TYPE(capsule)->tp_name);
}

}  // namespace

bool describe_or_raise(const DLTensor& source, uint32_t flags, LocalTensor* tensor) {
  const char* problem = tensor->describe(source, flags);
  if (problem) {
    PyErr_Format(
        hooks.exchange_error,
        "has a malformed descriptor: %s (rank %d, dtype code %d with %d bits and %d lanes, "
        "device type %d). Fix the code that produced it",
        problem, source.ndim, source.dtype.code, source.dtype.bits, source.dtype.lanes,
        static_cast<int>(source.device.device_type));
  }
  return !problem;
}

bool peek(const DLManagedTensorVersioned* managed, LocalTensor* tensor) {
  if (managed->version.major != DLPACK_MAJOR_VERSION) {
    PyErr_Format(hooks.exchange_error,
                 "must be of DLPack major version %d, got version %u.%u. Ask its producer for "
                 "max_version=(1, 0), or upgrade dlhub",
                 DLPACK_MAJOR_VERSION, managed->version.major, managed->version.minor);
    return false;
  }
  if (const Loan* loan = Loan::behind(managed)) {
    return describe_or_raise(loan->tensor, loan->tensor.flags, tensor);
  }
  uint32_t flags = kLooseBools;
  if (managed->flags & DLPACK_FLAG_BITMASK_READ_ONLY) flags |= kReadOnly;
  if (managed->flags & DLPACK_FLAG_BITMASK_IS_SUBBYTE_TYPE_PADDED) flags |= kPadded;
  return describe_or_raise(managed->dl_tensor, flags, tensor);
}

bool peek_capsule(PyObject* capsule, LocalTensor* tensor) {
  bool is_versioned;
  void* managed = open(capsule, &is_versioned);
  if (!managed) return false;
  if (is_versioned) return peek(static_cast<DLManagedTensorVersioned*>(managed), tensor);
  const auto& legacy = *static_cast<DLManagedTensor*>(managed);
  const uint32_t flags = is_immutable(legacy) ? kLooseBools | kReadOnly : kLooseBools;
  return describe_or_raise(legacy.dl_tensor, flags, tensor);
}

PyObject* add_immutable_library(PyObject*, PyObject* name) {
  const char* text = PyUnicode_AsUTF8(name);
  if (!text) return nullptr;
  immutable_libraries.push_back(text);
  Py_RETURN_NONE;
}

PyObject* claim(DLManagedTensorVersioned* managed) { return owner_of(managed); }

PyObject* claim_capsule(PyObject* capsule) {
  bool is_versioned;
  void* managed = open(capsule, &is_versioned);
  if (!managed) return nullptr;
  PyCapsule_SetName(capsule, is_versioned ? "used_dltensor_versioned" : "used_dltensor");
  return is_versioned ? owner_of(static_cast<DLManagedTensorVersioned*>(managed))
                      : owner_of(static_cast<DLManagedTensor*>(managed));
}

PyObject* take_from_table(const DLPackExchangeAPI& table, PyObject* array, LocalTensor* tensor) {
  DLManagedTensorVersioned* managed;
  if (table.managed_tensor_from_py_object_no_sync(array, &managed) != 0) return nullptr;
  const bool valid = peek(managed, tensor);
  Ref owner(claim(managed));
  return valid ? owner.release() : nullptr;
}

const DLPackExchangeAPI* exchange_table(PyObject* type) {
  static PyObject* name = PyUnicode_InternFromString("__dlpack_c_exchange_api__");
  // Unlike getattr, this makes no exception for a type that has none.
  PyObject* capsule = _PyType_Lookup(reinterpret_cast<PyTypeObject*>(type), name);
  if (!capsule || !PyCapsule_IsValid(capsule, "dlpack_exchange_api")) return nullptr;
  auto* header = static_cast<const DLPackExchangeAPIHeader*>(
      PyCapsule_GetPointer(capsule, "dlpack_exchange_api"));
  while (header && header->version.major != DLPACK_MAJOR_VERSION) header = header->prev_api;
  return reinterpret_cast<const DLPackExchangeAPI*>(header);
}

}  // namespace dlhub
