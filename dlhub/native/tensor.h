// A checked, normalised array descriptor, and the one test of whether it fits as it lies.
#pragma once

#include <dlpack/dlpack.h>

#include <algorithm>
#include <array>
#include <cstdint>
#include <cstring>

namespace dlhub {

// dlhub speaks DLPack 1.4, whichever header it is built with.
constexpr DLPackVersion kVersion = {1, 4};
constexpr uint8_t kBcomplex = 18;
constexpr int kTpuHost = 20, kLastDevice = 21;

constexpr int kMaxRank = 64;
constexpr int64_t kMaxExtent = int64_t{1} << 56;  // bytes; no address space is larger

// Keep these enums in step with _needs.py.
enum Flag : uint32_t {
  kReadOnly = 1,
  kPadded = 2,    // a type of under 8 bits, stored one to a byte
  kManaged = 4,   // CUDA memory that the host can address too
  kBorrowed = 8,  // valid only until the callback that received it returns
  kContiguous = 16,
  kLooseBools = 32,  // its producer may store any byte but 0 for true
};

// Strides are always present, and a byte offset is folded in wherever `data` is an address.
struct Tensor : DLTensor {
  uint32_t flags;
  int64_t count;
  uintptr_t low, high;  // the bytes that it spans

  bool has(Flag flag) const { return flags & flag; }
  bool on_host() const { return device.device_type == kDLCPU; }
  int64_t item_bits() const {
    return int64_t{has(kPadded) ? uint8_t{8} : dtype.bits} * dtype.lanes;
  }
  int64_t nbytes() const;
  // Becomes a copy of `other` whose shape and strides live in `dims`.
  void assign(const Tensor& other, int64_t* dims) {
    *this = other;
    shape = dims;
    strides = dims + ndim;
    for (int i = 0; i < ndim; ++i) {
      shape[i] = other.shape[i];
      strides[i] = other.strides[i];
    }
  }
};

// A Tensor with room for its own shape and strides.
struct LocalTensor : Tensor {
  int64_t dims[2 * kMaxRank];

  LocalTensor() {}
  LocalTensor(const LocalTensor&) = delete;
  int64_t* stride_room() { return dims + kMaxRank; }
  // Null on success, else what is malformed. `source` may point into `dims`.
  const char* describe(const DLTensor& source, uint32_t source_flags) {
    return describe_packed(source, source_flags) ? nullptr : describe_any(source, source_flags);
  }

 private:
  bool describe_packed(const DLTensor& source, uint32_t source_flags);
  const char* describe_any(const DLTensor& source, uint32_t source_flags);
};

enum class Layout { kAny, kForward, kDense, kPitched, kRowMajor };

struct Needs {
  Layout layout = Layout::kAny;
  int64_t align = 0;  // bytes; 0 is the element's own
  bool writable = false;
  bool padded = false;
  bool loose_bools = false;
};

enum Misfit : unsigned { kOrder = 1, kAlignment = 2, kWritability = 4, kPacking = 8, kTruth = 16 };

bool has_layout(const Tensor& tensor, Layout layout);
bool may_overlap_itself(const Tensor& tensor);

bool has_byte_over_one(const Tensor& tensor);
// Whether it has a true value that isn't 1, as a bilevel image has. Compiled code misreads those.
inline bool has_odd_truths(const Tensor& tensor) {
  return tensor.dtype.code == kDLBool && tensor.has(kLooseBools) && has_byte_over_one(tensor);
}

inline int64_t required_alignment(const Tensor& tensor, const Needs& needs) {
  if (needs.align) return needs.align;
  const int64_t bits = tensor.item_bits();
  return std::max<int64_t>((bits & -bits) >> 3, 1);
}

inline unsigned misfit(const Tensor& tensor, const Needs& needs) {
  unsigned found = tensor.dtype.bits < 8 && tensor.has(kPadded) != needs.padded ? +kPacking : 0u;
  if (tensor.count == 0) return found;
  if (!tensor.has(kContiguous) && !has_layout(tensor, needs.layout)) found |= kOrder;
  const uintptr_t first = reinterpret_cast<uintptr_t>(tensor.data) + tensor.byte_offset;
  if (first & (required_alignment(tensor, needs) - 1)) found |= kAlignment;
  if (needs.writable && tensor.has(kReadOnly)) found |= kWritability;
  if (!needs.loose_bools && has_odd_truths(tensor)) found |= kTruth;
  return found;
}

// The widths that DLPack has for each type code, as a sum of powers of two. float6 is apart.
constexpr auto kWidths = [] {
  std::array<uint8_t, 256> widths{};
  for (int code = kDLBool; code <= kDLFloat8_e8m0fnu; ++code) widths[code] = 8;
  widths[kDLInt] = widths[kDLUInt] = 255;
  widths[kDLFloat] = 16 | 32 | 64 | 128;
  widths[kDLComplex] = 32 | 64 | 128;
  widths[kDLOpaqueHandle] = 64;
  widths[kDLBfloat] = 16;
  widths[kBcomplex] = 32;
  widths[kDLFloat4_e2m1fn] = 4;
  return widths;
}();

inline bool is_known(DLDataType dtype) {
  if (dtype.lanes == 0) return false;
  if (dtype.bits & (dtype.bits - 1)) {
    return dtype.bits == 6 && (dtype.code == kDLFloat6_e2m3fn || dtype.code == kDLFloat6_e3m2fn);
  }
  return kWidths[dtype.code] & dtype.bits;
}

// What nearly every argument is: a row-major host array of whole bytes, and not empty. It gives
// what `describe_any` would, in a third of the time.
inline bool LocalTensor::describe_packed(const DLTensor& source, uint32_t source_flags) {
  const DLDataType type = source.dtype;
  const int rank = source.ndim;
  if (source.device.device_type != kDLCPU || source.byte_offset || type.lanes != 1 ||
      type.bits < 8 || !is_known(type) || rank < 0 || rank > kMaxRank || (rank && !source.shape)) {
    return false;
  }
  int64_t product = 1;
  for (int i = rank - 1; i >= 0; --i) {
    const int64_t size = source.shape[i];
    if (size != 1 && (size < 1 || (source.strides && source.strides[i] != product))) return false;
    dims[i] = size;
    stride_room()[i] = product;
    if (__builtin_mul_overflow(product, size, &product)) return false;
  }
  const auto first = reinterpret_cast<uintptr_t>(source.data);
  if (product > kMaxExtent / 16 || first - 1 >= uintptr_t{INT64_MAX}) return false;
  static_cast<DLTensor&>(*this) = {source.data, {kDLCPU, 0}, rank, type, dims, stride_room(), 0};
  flags = (source_flags & ~kPadded) | kContiguous;
  count = product;
  low = first;
  high = first + product * (type.bits / 8);
  return true;
}

inline bool spans_overlap(const Tensor& a, const Tensor& b) {
  return a.low < b.high && b.low < a.high;
}
inline bool same_shape(const Tensor& a, const Tensor& b) {
  return std::equal(a.shape, a.shape + a.ndim, b.shape, b.shape + b.ndim);
}
inline bool operator==(DLDataType a, DLDataType b) { return std::memcmp(&a, &b, sizeof a) == 0; }
inline bool operator==(DLDevice a, DLDevice b) {
  return a.device_type == b.device_type && a.device_id == b.device_id;
}

}  // namespace dlhub
