#include "tensor.h"

#include <algorithm>
#include <cstdlib>
#include <utility>

namespace dlhub {
namespace {

// Where every empty host array points: consumers dislike null, and never read it.
alignas(4096) char nowhere[1];

bool data_is_an_address(DLDeviceType type) {
  return type == kDLCPU || type == kDLCUDA || type == kDLROCM || type == kDLOneAPI;
}

const char* normalise_device(Tensor* tensor) {
  DLDevice& device = tensor->device;
  switch (static_cast<int>(device.device_type)) {
    case kDLCPU:
    case kDLCUDAHost:
    case kDLROCMHost:
    case kTpuHost:
      device = {kDLCPU, 0};
      return nullptr;
    case kDLCUDAManaged:
      tensor->flags |= kManaged;
      device.device_type = kDLCUDA;
      break;
    default:
      if (device.device_type != kDLCUDA && device.device_type != kDLOpenCL &&
          (device.device_type < kDLVulkan || device.device_type > kLastDevice)) {
        return "its device type is unknown";
      }
  }
  return device.device_id < 0 || device.device_id > 999'999'999 ? "its device index is impossible"
                                                                : nullptr;
}

// The (|stride|, size) of each axis that moves, smallest stride first.
int sorted_axes(const Tensor& tensor, std::pair<int64_t, int64_t>* axes) {
  int count = 0;
  for (int i = 0; i < tensor.ndim; ++i) {
    if (tensor.shape[i] > 1) axes[count++] = {std::abs(tensor.strides[i]), tensor.shape[i]};
  }
  std::sort(axes, axes + count);
  return count;
}

bool is_forward(const Tensor& tensor) {
  return std::all_of(tensor.strides, tensor.strides + tensor.ndim,
                     [](int64_t stride) { return stride >= 0; });
}

bool is_dense(const Tensor& tensor) {
  std::pair<int64_t, int64_t> axes[kMaxRank];
  int64_t expected = 1;
  for (int i = 0, count = sorted_axes(tensor, axes); i < count; ++i) {
    if (axes[i].first != expected) return false;
    expected *= axes[i].second;
  }
  return is_forward(tensor);
}

// The OR of the bytes along `count` axes, which start at `first` and run upwards.
uint8_t all_bits(const uint8_t* first, const std::pair<int64_t, int64_t>* axes, int count) {
  if (count == 0) return *first;
  const auto [stride, size] = axes[count - 1];
  uint8_t bits = 0;
  if (count == 1 && stride == 1) {
    for (int64_t i = 0; i < size; ++i) bits |= first[i];
  } else {
    for (int64_t i = 0; i < (stride ? size : 1); ++i)
      bits |= all_bits(first + i * stride, axes, count - 1);
  }
  return bits;
}

}  // namespace

bool has_byte_over_one(const Tensor& tensor) {
  if (!tensor.on_host() || tensor.dtype.lanes != 1 || tensor.count == 0) return false;
  std::pair<int64_t, int64_t> axes[kMaxRank] = {{1, tensor.count}};
  const int count = is_dense(tensor) ? 1 : sorted_axes(tensor, axes);
  return all_bits(reinterpret_cast<const uint8_t*>(tensor.low), axes, count) > 1;
}

bool has_layout(const Tensor& tensor, Layout layout) {
  if (tensor.has(kContiguous)) return true;
  switch (layout) {
    case Layout::kAny:
      return true;
    case Layout::kForward:
      return is_forward(tensor);
    case Layout::kDense:
      return is_dense(tensor);
    case Layout::kPitched:
      return tensor.strides[tensor.ndim - 1] == 1;
    default:
      return false;
  }
}

int64_t Tensor::nbytes() const {
  return static_cast<int64_t>((__int128{count} * item_bits() + 7) >> 3);
}

const char* LocalTensor::describe_any(const DLTensor& source, uint32_t source_flags) {
  if (source.ndim < 0 || source.ndim > kMaxRank) return "its rank is not between 0 and 64";
  if (source.ndim > 0 && !source.shape) return "its shape is null";
  if (!is_known(source.dtype)) return "its dtype is not one that DLPack defines";
  const int64_t* given_shape = source.shape;
  const int64_t* given_strides = source.strides;
  static_cast<DLTensor&>(*this) = source;
  shape = dims;
  strides = stride_room();
  flags = source_flags & ~kContiguous & (dtype.bits < 8 ? ~0u : ~uint32_t{kPadded});
  if (const char* problem = normalise_device(this)) return problem;

  // Sizes of 0 count as 1 in `volume`, so that an empty array's strides can't overflow either.
  int64_t volume = 1, below = 0, above = 0;
  bool contiguous = true, overflow = false;
  count = 1;
  for (int i = ndim - 1; i >= 0; --i) {
    const int64_t size = shape[i] = given_shape[i];
    if (size < 0) return "one of its sizes is negative";
    const int64_t stride = strides[i] = given_strides && size > 1 ? given_strides[i] : count;
    contiguous &= stride == count;
    int64_t reach = 0;
    overflow |= __builtin_mul_overflow(stride, std::max<int64_t>(size - 1, 0), &reach);
    overflow |= reach < 0 ? __builtin_sub_overflow(below, reach, &below)
                          : __builtin_add_overflow(above, reach, &above);
    if (__builtin_mul_overflow(volume, std::max<int64_t>(size, 1), &volume)) {
      return "the product of its sizes overflows";
    }
    count *= size;
  }
  const __int128 bits = item_bits();
  if (volume * bits / 8 > INT64_MAX - 1) return "its size in bytes overflows";

  if (data_is_an_address(device.device_type) && data) {
    uintptr_t first;
    if (__builtin_add_overflow(reinterpret_cast<uintptr_t>(data), byte_offset, &first)) {
      return "its byte offset overflows";
    }
    data = reinterpret_cast<void*>(first);
    byte_offset = 0;
  }
  if (count == 0) {
    for (int64_t i = ndim - 1, product = 1; i >= 0; product *= shape[i--]) strides[i] = product;
    if (on_host()) data = nowhere;
    byte_offset = low = high = 0;
    flags |= kContiguous;
    return nullptr;
  }
  if (!data) return "its data pointer is null";
  const __int128 before = (below * bits + 7) >> 3, after = ((__int128{above} + 1) * bits + 7) >> 3;
  if (overflow || before + after > kMaxExtent) return "it spans more than 2**56 bytes";
  const uintptr_t first = reinterpret_cast<uintptr_t>(data);
  low = first - static_cast<uintptr_t>(before);
  high = first + static_cast<uintptr_t>(after);
  if (low > first || high < first) return "its strides lead outside the address space";
  if (contiguous) flags |= kContiguous;
  return nullptr;
}

bool may_overlap_itself(const Tensor& tensor) {
  if (tensor.has(kContiguous)) return false;
  std::pair<int64_t, int64_t> axes[kMaxRank];
  int64_t covered = 1;
  for (int i = 0, count = sorted_axes(tensor, axes); i < count; ++i) {
    if (axes[i].first < covered) return true;
    covered += axes[i].first * (axes[i].second - 1);
  }
  return false;
}

}  // namespace dlhub
