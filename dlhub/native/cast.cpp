#include "cast.h"

#include <atomic>
#include <cstdlib>
#include <type_traits>
#include <utility>

#include "repack/engine.h"
#include "repack/repack.h"
#include "threads/pool.h"

namespace dlhub {
namespace {

template <typename To, typename From>
To bits_as(From from) {
  To to;
  std::memcpy(&to, &from, sizeof to);
  return to;
}

// A choice that the compiler vectorizes even beside floating-point arithmetic.
uint32_t pick(bool condition, uint32_t yes, uint32_t no) {
  return no ^ ((yes ^ no) & -static_cast<uint32_t>(condition));
}

struct Bool {
  uint8_t byte;
};

struct Half {
  uint16_t bits;
  static Half nearest(float value) {
    const uint32_t all = bits_as<uint32_t>(value);
    const int32_t size = all & 0x7fffffff;
    // Adding 0.5 has the hardware round a subnormal into the last ten bits.
    const uint32_t tiny = bits_as<uint32_t>(bits_as<float>(size) + 0.5f) - 0x3f000000;
    const uint32_t normal = (size - 0x38000000u + 0xfff + (size >> 13 & 1)) >> 13;
    const uint32_t huge = pick(size > 0x7f800000, 0x7e00, 0x7c00);
    const uint32_t rest = pick(size < 0x38800000, tiny, pick(size < 0x47800000, normal, huge));
    return {static_cast<uint16_t>((all >> 16 & 0x8000) | rest)};
  }
};

struct BFloat {
  uint16_t bits;
  static BFloat nearest(float value) {
    const uint32_t all = bits_as<uint32_t>(value);
    const uint32_t rounded = all + 0x7fff + (all >> 16 & 1), nan = (all & 0x80000000) | 0x7fc00000;
    return {static_cast<uint16_t>(pick((all & 0x7fffffff) > 0x7f800000, nan, rounded) >> 16)};
  }
};

template <typename Number>
Number value_of(Number number) {
  return number;
}
uint8_t value_of(Bool truth) { return truth.byte != 0; }
float value_of(BFloat number) { return bits_as<float>(uint32_t{number.bits} << 16); }
float value_of(Half number) {
  const int32_t size = number.bits & 0x7fff;
  const uint32_t tiny = bits_as<uint32_t>(static_cast<float>(size) * 0x1p-24f);
  const uint32_t other = (size << 13) + pick(size < 0x7c00, 0x38000000, 0x70000000);
  return bits_as<float>((number.bits & 0x8000u) << 16 | pick(size < 0x400, tiny, other));
}

template <typename Type>
constexpr bool kIsShortFloat = std::is_same_v<Type, Half> || std::is_same_v<Type, BFloat>;

// Casts packed elements, which need no alignment, and returns whether all fit.
using Run = bool (*)(char* to, const char* from, int64_t count);

template <typename To, typename From>
[[gnu::always_inline]] inline bool cast_run(char* __restrict to, const char* __restrict from,
                                            int64_t count) {
  using Value = decltype(value_of(From{}));
  std::conditional_t<std::is_integral_v<Value>, Value, int> lost = 0;
  for (int64_t i = 0; i < count; ++i) {
    From given;
    std::memcpy(&given, from + i * sizeof given, sizeof given);
    const Value value = value_of(given);
    To result;
    if constexpr (kIsShortFloat<To>) {
      result = To::nearest(static_cast<float>(value));
    } else {
      result = static_cast<To>(value);
    }
    if constexpr (std::is_integral_v<To>) {
      lost |= static_cast<Value>(result) ^ value;
      if constexpr (std::is_signed_v<To> != std::is_signed_v<Value>) {
        lost |= (result < To{}) | (value < Value{});
      }
    }
    std::memcpy(to + i * sizeof result, &result, sizeof result);
  }
  return !lost;
}

#ifdef __x86_64__
template <typename To, typename From>
[[DLHUB_AVX2]] bool cast_wide_run(char* to, const char* from, int64_t count) {
  return cast_run<To, From>(to, from, count);
}
#endif

template <typename To, typename From>
Run run_for() {
  constexpr bool from_float = kIsShortFloat<From> || std::is_floating_point_v<From>;
  // On the way through float32. Any integer that a float16 holds is exact there.
  constexpr bool rounds_twice = std::is_same_v<To, Half> ? std::is_same_v<From, double>
                                                         : std::is_same_v<To, BFloat> &&
                                                               sizeof(From) >= 4 &&
                                                               !std::is_same_v<From, float>;
  if constexpr (std::is_same_v<To, Bool> || (from_float && std::is_integral_v<To>) ||
                rounds_twice) {
    return nullptr;
  } else {
#ifdef __x86_64__
    // The others keep up with memory as they are.
    if constexpr (from_float && (kIsShortFloat<From> || kIsShortFloat<To>)) {
      if (repacking::best_isa() >= repacking::Isa::kAvx2) return cast_wide_run<To, From>;
    }
#endif
    return cast_run<To, From>;
  }
}

// `visit` of a value of the dtype's C++ type, or null if it has none.
template <typename Visit>
Run with_type(DLDataType dtype, Visit visit) {
  const auto is = [&](int code, int bits) { return dtype.code == code && dtype.bits == bits; };
  if (dtype.lanes != 1) return nullptr;
  if (is(kDLFloat, 32)) return visit(float{});
  if (is(kDLFloat, 64)) return visit(double{});
  if (is(kDLFloat, 16)) return visit(Half{});
  if (is(kDLBfloat, 16)) return visit(BFloat{});
  if (is(kDLInt, 8)) return visit(int8_t{});
  if (is(kDLInt, 16)) return visit(int16_t{});
  if (is(kDLInt, 32)) return visit(int32_t{});
  if (is(kDLInt, 64)) return visit(int64_t{});
  if (is(kDLUInt, 8)) return visit(uint8_t{});
  if (is(kDLUInt, 16)) return visit(uint16_t{});
  if (is(kDLUInt, 32)) return visit(uint32_t{});
  if (is(kDLUInt, 64)) return visit(uint64_t{});
  return is(kDLBool, 8) ? visit(Bool{}) : nullptr;
}

Run find_run(DLDataType from, DLDataType to) {
  return with_type(from, [&](auto given) {
    return with_type(to, [](auto result) { return run_for<decltype(result), decltype(given)>(); });
  });
}

// A cast in blocks that stay in the cache. A side that isn't packed goes through a buffer.
class Cast {
 public:
  // With no destination it only tests the values.
  Cast(const Tensor* destination, const Tensor& source, DLDataType dtype)
      : run_(find_run(source.dtype, dtype)),
        rank_(source.ndim),
        to_(destination, dtype),
        from_(&source, source.dtype) {
    std::copy_n(source.shape, rank_, shape_);
  }

  bool on_threads(int64_t count) {
    const int threads = repacking::threads_for(count * std::max(to_.item, from_.item));
    if (threads == 1) return part(0, 0, count);
    const int axis = widest_axis();
    const int64_t size = shape_[axis], tasks = std::min<int64_t>(size, 4 * threads);
    std::atomic<bool> fits{true};
    share(tasks, threads, [&](int64_t first, int64_t last, int) {
      Cast mine = *this;
      if (!mine.slice(0, 0, count, axis, size * first / tasks, size * last / tasks)) fits = false;
    });
    return fits;
  }

 private:
  static constexpr int64_t kBlock = 4096;  // elements

  struct Side {
    Side(const Tensor* tensor, DLDataType dtype)
        : data(tensor ? static_cast<char*>(tensor->data) : nullptr), item(dtype.bits / 8) {
      for (int i = 0; tensor && i < tensor->ndim; ++i) strides[i] = tensor->strides[i] * item;
    }
    char* data;
    int64_t item;
    int64_t strides[kMaxRank] = {};  // in bytes
  };

  // The elements of `shape_` that start at these byte offsets.
  bool part(int64_t to, int64_t from, int64_t count) {
    if (is_packed(to_) && is_packed(from_)) return run_(to_.data + to, from_.data + from, count);
    if (count <= kBlock) return block(to, from, count);
    const int axis = widest_axis();
    const int64_t size = shape_[axis];
    const int64_t half = size > 32 ? (size / 2 + 15) / 16 * 16 : size / 2;  // whole tiles
    return slice(to, from, count, axis, 0, half) && slice(to, from, count, axis, half, size);
  }

  bool slice(int64_t to, int64_t from, int64_t count, int axis, int64_t first, int64_t last) {
    const int64_t size = std::exchange(shape_[axis], last - first);
    const bool fits = part(to + first * to_.strides[axis], from + first * from_.strides[axis],
                           count / size * (last - first));
    shape_[axis] = size;
    return fits;
  }

  [[gnu::noinline]] bool block(int64_t to, int64_t from, int64_t count) const {
    alignas(64) char before[kBlock * 8], after[kBlock * 8];
    int64_t packed[kMaxRank];
    const char* values = from_.data + from;
    if (!is_packed(from_)) {
      repack(before, pack(from_, packed), values, from_.strides, shape_, rank_, from_.item);
      values = before;
    }
    if (is_packed(to_)) return run_(to_.data + to, values, count);
    const bool fits = run_(after, values, count);
    if (to_.data) {
      repack(to_.data + to, to_.strides, after, pack(to_, packed), shape_, rank_, to_.item);
    }
    return fits;
  }

  // Halving it keeps the runs long on both sides, so a transpose ends in squares.
  int widest_axis() const {
    int widest = 0;
    int64_t most = 0;
    for (int i = 0; i < rank_; ++i) {
      const int64_t read = std::abs(from_.strides[i]) / from_.item;
      const int64_t written = std::abs(to_.strides[i]) / to_.item;
      const int64_t step = read && written ? std::min(read, written) : std::max(read, written);
      const int64_t width = shape_[i] > 1 ? shape_[i] * std::max<int64_t>(step, 1) : 0;
      if (width > most) most = width, widest = i;
    }
    return widest;
  }

  const int64_t* pack(const Side& side, int64_t* strides) const {
    for (int64_t i = rank_ - 1, step = side.item; i >= 0; step *= shape_[i--]) strides[i] = step;
    return strides;
  }

  bool is_packed(const Side& side) const {
    for (int64_t i = rank_ - 1, step = side.item; i >= 0; step *= shape_[i--]) {
      if (shape_[i] > 1 && side.strides[i] != step) return false;
    }
    return side.data;
  }

  const Run run_;
  const int rank_;
  const Side to_, from_;
  int64_t shape_[kMaxRank];
};

}  // namespace

bool can_cast(DLDataType from, DLDataType to) { return find_run(from, to); }

bool cast_elements(const Tensor& destination, const Tensor& source) {
  return !source.count || Cast(&destination, source, destination.dtype).on_threads(source.count);
}

bool elements_fit(const Tensor& source, DLDataType dtype) {
  const bool is_integer = dtype.code == kDLInt || dtype.code == kDLUInt;
  return !source.count || !is_integer || Cast(nullptr, source, dtype).on_threads(source.count);
}

}  // namespace dlhub
