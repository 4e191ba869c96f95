#include "loan.h"

#include <atomic>
#include <cstddef>
#include <cstdlib>
#include <thread>
#include <unordered_map>

namespace dlhub {
namespace {

// Guarded by the GIL, and never destroyed: deleters may run after static destructors.
auto& remembered = *new std::unordered_map<const void*, Loan*>;

// A call borrows a loan for each argument and hands it straight back, so a few are kept for the
// next.
constexpr int kSpareRank = 6;
Loan* spares[16];
size_t spare_count = 0;

std::atomic<Loan*> due{nullptr};  // ended, but not yet released
std::atomic<bool> closing{false};
std::thread::id closing_thread;

// Whether `loan` is the first in the queue.
bool enqueue(Loan* loan) {
  Loan* head = due.load();
  do {
    loan->next_due = head;
  } while (!due.compare_exchange_weak(head, loan));
  return head == nullptr;
}

void release(Loan* loan) {
  if (loan->key) {
    auto entry = remembered.find(loan->key);
    if (entry != remembered.end() && entry->second == loan) remembered.erase(entry);
  }
  PyObject* owner = loan->owner;
  std::free(loan);
  Py_DECREF(owner);
}

// Releasing one owner may end another loan. Those are queued, so that a chain that runs through
// other libraries unwinds in a loop and not on the stack.
void release_with_due(Loan* loan) {
  thread_local bool releasing = false;
  if (releasing) {
    if (loan) enqueue(loan);
    return;
  }
  releasing = true;
  SavedError saved;
  if (loan) release(loan);
  while (due.load(std::memory_order_relaxed)) {
    for (Loan* next = due.exchange(nullptr); next;) release(std::exchange(next, next->next_due));
  }
  releasing = false;
}

template <typename Managed>
void end_loan(Managed* managed) {
  static_cast<Loan*>(managed->manager_ctx)->end();
}

static_assert(offsetof(Loan, tensor) == offsetof(Loan, tvm_object) + sizeof(TVMFFIObject));

Loan* loan_around(void* tvm_object) {
  return reinterpret_cast<Loan*>(static_cast<char*>(tvm_object) - offsetof(Loan, tvm_object));
}

void end_tvm_tensor(void* tvm_object, int flags) {
  if (flags & kTVMFFIObjectDeleterFlagBitMaskWeak) loan_around(tvm_object)->end();
}

template <typename Managed>
Loan* loan_behind(const Managed* managed) {
  return managed->deleter == end_loan<Managed> ? static_cast<Loan*>(managed->manager_ctx) : nullptr;
}

template <typename Managed>
void end_if_unused(PyObject* capsule, const char* name) {
  if (PyCapsule_IsValid(capsule, name)) {
    end_loan(static_cast<Managed*>(PyCapsule_GetPointer(capsule, name)));
  }
}

}  // namespace

Loan* Loan::make(const Tensor& tensor, PyObject* owner) {
  if (due.load(std::memory_order_relaxed)) release_with_due(nullptr);
  const size_t bytes = sizeof(Loan) + 2 * std::max(tensor.ndim, kSpareRank) * sizeof(int64_t);
  auto* loan = spare_count && tensor.ndim <= kSpareRank ? spares[--spare_count]
                                                        : static_cast<Loan*>(std::malloc(bytes));
  if (!loan) return PyErr_NoMemory(), nullptr;
  loan->tensor.assign(tensor, reinterpret_cast<int64_t*>(loan + 1));
  loan->tvm_header = {};
  loan->tvm_object = {kOneStrongAndOneWeak, kTVMFFITensor, 0, {end_tvm_tensor}};
  loan->owner = Py_NewRef(owner);
  loan->key = nullptr;
  return loan;
}

DLManagedTensorVersioned* Loan::as_versioned() {
  const uint64_t flags = (tensor.has(kReadOnly) ? DLPACK_FLAG_BITMASK_READ_ONLY : 0) |
                         (tensor.has(kPadded) ? DLPACK_FLAG_BITMASK_IS_SUBBYTE_TYPE_PADDED : 0);
  managed.versioned = {kVersion, this, end_loan, flags, tensor};
  return &managed.versioned;
}

DLManagedTensor* Loan::as_legacy() {
  managed.legacy = {tensor, this, end_loan};
  return &managed.legacy;
}

Loan* Loan::behind(const DLManagedTensorVersioned* managed) { return loan_behind(managed); }
Loan* Loan::behind(const DLManagedTensor* managed) { return loan_behind(managed); }

Loan* Loan::behind(TVMFFIObject* tvm_tensor) {
  return tvm_tensor->deleter == end_tvm_tensor ? loan_around(tvm_tensor) : nullptr;
}

void Loan::cancel() {
  if (spare_count == std::size(spares)) return release(this);
  spares[spare_count++] = this;
  Py_DECREF(owner);
}

void Loan::remember(const void* identity) { remembered[key = identity] = this; }

Loan* Loan::find(const void* key, const Tensor& tensor) {
  if (remembered.empty()) return nullptr;
  auto entry = remembered.find(key);
  if (entry == remembered.end()) return nullptr;
  const Tensor& lent = entry->second->tensor;
  const bool within =
      lent.device == tensor.device && lent.low <= tensor.low && tensor.high <= lent.high;
  return within ? entry->second : nullptr;
}

void Loan::end() noexcept {
  const bool python_thread = PyGILState_GetThisThreadState() != nullptr;
  if (python_thread && PyGILState_Check()) {
    release_with_due(this);
  } else if (python_thread && (!closing || std::this_thread::get_id() == closing_thread)) {
    with_gil([this] { release_with_due(this); });
  } else if (enqueue(this) && !closing) {
    // A framework's own thread never waits for the GIL: its holder may be waiting for that thread.
    Py_AddPendingCall([](void*) { return release_with_due(nullptr), 0; }, nullptr);
  }
}

PyObject* Loan::capsule(bool is_versioned, bool is_copy) {
  PyObject* result =
      is_versioned
          ? PyCapsule_New(as_versioned(), "dltensor_versioned",
                          [](PyObject* self) {
                            end_if_unused<DLManagedTensorVersioned>(self, "dltensor_versioned");
                          })
          : PyCapsule_New(as_legacy(), "dltensor",
                          [](PyObject* self) { end_if_unused<DLManagedTensor>(self, "dltensor"); });
  if (is_versioned && is_copy) managed.versioned.flags |= DLPACK_FLAG_BITMASK_IS_COPIED;
  if (!result) end();
  return result;
}

void close_loans() {
  closing_thread = std::this_thread::get_id();
  closing = true;
  release_with_due(nullptr);
}

}  // namespace dlhub
