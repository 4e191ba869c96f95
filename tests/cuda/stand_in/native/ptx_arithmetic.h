// What PTX's instructions compute. Those that only approximate are exact here.
#pragma once

#include <algorithm>
#include <cfenv>
#include <cmath>
#include <cstring>

#include "ptx.h"

namespace ptx {

using Wide = __int128;

inline uint64_t low_bits(uint64_t value, int bits) {
  return bits >= 64 ? value : value & ((1ull << bits) - 1);
}

inline Wide integer(uint64_t value, Type type) {
  if (type.kind != 's') return low_bits(value, type.bits);
  return int64_t(value << (64 - type.bits)) >> (64 - type.bits);
}

inline bool is_float(Type type) { return type.kind == 'f' || type.kind == 'h'; }

template <class To, class From>
To same_bits(From value) {
  To result;
  return std::memcpy(&result, &value, sizeof result), result;
}

inline double real(uint64_t value, Type type) {
  if (type.bits == 64) return same_bits<double>(value);
  if (type.bits == 32) return same_bits<float>(uint32_t(value));
  if (type.kind == 'h') return same_bits<float>(uint32_t(value << 16));
  const int exponent = value >> 10 & 31, fraction = value & 1023;
  const double size = exponent == 31 ? (fraction ? NAN : INFINITY)
                      : exponent     ? std::ldexp(1024 + fraction, exponent - 25)
                                     : std::ldexp(fraction, -24);
  return value & 0x8000 ? -size : size;
}

// In the current rounding mode.
inline uint64_t encoded(double value, Type type) {
  if (type.bits == 64) return same_bits<uint64_t>(value);
  if (type.bits == 32) return same_bits<uint32_t>(float(value));
  if (std::isnan(value)) return 0x7FFF;
  const int fraction = type.kind == 'h' ? 7 : 10, lowest = type.kind == 'h' ? -126 : -14;
  const int exponent = std::max(value && std::isfinite(value) ? std::ilogb(value) : lowest, lowest);
  const double steps = std::fabs(std::nearbyint(std::ldexp(value, fraction - exponent)));
  const double infinity = 0x7FFF >> fraction << fraction;
  return uint64_t(std::signbit(value)) << 15 |
         uint64_t(std::min(steps + ((exponent - lowest) << fraction), infinity));
}

inline double flushed(double value, const Instruction& in) {
  return in.has(is_ftz) && std::fabs(value) < 0x1p-126 ? std::copysign(0.0, value) : value;
}

inline uint64_t finished(double value, const Instruction& in) {
  if (in.has(is_sat)) value = value > 0 ? std::min(value, 1.0) : 0;
  return encoded(flushed(value, in), in.type);
}

// Sets an instruction's rounding mode for as long as it lives.
class Rounding {
 public:
  explicit Rounding(const Instruction& in)
      : mode_(in.has(is_rz) || in.has(is_rzi)   ? FE_TOWARDZERO
              : in.has(is_rm) || in.has(is_rmi) ? FE_DOWNWARD
              : in.has(is_rp) || in.has(is_rpi) ? FE_UPWARD
                                                : FE_TONEAREST) {
    if (mode_ != FE_TONEAREST) std::fesetround(mode_);
  }
  ~Rounding() {
    if (mode_ != FE_TONEAREST) std::fesetround(FE_TONEAREST);
  }

 private:
  int mode_;
};

inline Fault unsupported(const Instruction& in) { return Fault("the stand-in lacks " + in.text); }

inline double real_result(const Instruction& in, double a, double b, double c) {
  switch (in.operation) {
    case op_add:
      return a + b;
    case op_sub:
      return a - b;
    case op_mul:
      return a * b;
    case op_div:
      return a / b;
    case op_mad:
    case op_fma:
      return in.type.bits == 32 ? std::fmaf(a, b, c) : std::fma(a, b, c);
    case op_abs:
      return std::fabs(a);
    case op_neg:
      return -a;
    case op_min:
      return in.has(is_NaN) && std::isunordered(a, b) ? NAN : std::fmin(a, b);
    case op_max:
      return in.has(is_NaN) && std::isunordered(a, b) ? NAN : std::fmax(a, b);
    case op_copysign:
      return std::copysign(b, a);
    case op_rcp:
      return 1 / a;
    case op_sqrt:
      return std::sqrt(a);
    case op_rsqrt:
      return 1 / std::sqrt(a);
    case op_ex2:
      return std::exp2(a);
    case op_lg2:
      return std::log2(a);
    case op_sin:
      return std::sin(a);
    case op_cos:
      return std::cos(a);
    case op_tanh:
      return std::tanh(a);
    default:
      throw unsupported(in);
  }
}

inline uint64_t float_result(const Instruction& in, uint64_t a, uint64_t b, uint64_t c) {
  const Rounding rounding(in);
  uint64_t result = 0;
  for (int shift = 0; shift < in.type.lanes * in.type.bits; shift += in.type.bits) {
    auto lane = [&](uint64_t value) { return flushed(real(value >> shift, in.type), in); };
    result |= finished(real_result(in, lane(a), lane(b), lane(c)), in) << shift;
  }
  return result;
}

inline uint64_t converted(const Instruction& in, uint64_t value) {
  const Rounding rounding(in);
  const Type to = in.type, from = in.last_type;
  if (is_float(to) && !is_float(from)) {  // by way of a double, a float32 would be rounded twice
    return finished(to.bits == 32 ? float(integer(value, from)) : double(integer(value, from)), in);
  }
  const Wide top = (Wide(1) << (to.bits - (to.kind == 's'))) - 1,
             bottom = to.kind == 's' ? ~top : 0;
  if (!is_float(from)) {
    const Wide exact = integer(value, from);
    return integer(in.has(is_sat) ? std::clamp(exact, bottom, top) : exact, to);
  }
  double number = flushed(real(value, from), in);
  if (in.has(is_rni) || in.has(is_rzi) || in.has(is_rmi) || in.has(is_rpi)) {
    number = std::nearbyint(number);
  }
  if (is_float(to)) return finished(number, in);
  return std::isnan(number) ? 0 : std::clamp(Wide(std::clamp(number, -1e30, 1e30)), bottom, top);
}

inline bool compared(const Instruction& in, uint64_t a, uint64_t b) {
  const Type type = in.last_type;
  const double x =
      is_float(type) ? flushed(real(a, type), in) : integer(a, type) - integer(b, type);
  const double y = is_float(type) ? flushed(real(b, type), in) : 0;
  auto any = [&](auto... modifiers) { return (in.has(modifiers) || ...); };
  if (std::isunordered(x, y)) return any(is_nan, is_equ, is_neu, is_ltu, is_leu, is_gtu, is_geu);
  if (x == y) return any(is_num, is_eq, is_equ, is_le, is_leu, is_ls, is_ge, is_geu, is_hs);
  if (x < y) return any(is_num, is_ne, is_neu, is_lt, is_ltu, is_lo, is_le, is_leu, is_ls);
  return any(is_num, is_ne, is_neu, is_gt, is_gtu, is_hi, is_ge, is_geu, is_hs);
}

inline uint64_t permuted(uint64_t bytes, uint64_t selector) {
  uint64_t result = 0;
  for (int i = 0; i < 4; ++i, selector >>= 4) {
    const uint64_t byte = bytes >> 8 * (selector & 7) & 255;
    result |= (selector & 8 ? (byte >> 7) * 255 : byte) << 8 * i;
  }
  return result;
}

// `raw` has up to four operands.
inline uint64_t integer_result(const Instruction& in, const uint64_t* raw, bool* carry) {
  const int bits = in.type.bits;
  const Wide a = integer(raw[0], in.type), b = integer(raw[1], in.type);
  auto sum = [&](uint64_t x, uint64_t y, int sign, bool carries) {
    const Wide total = low_bits(x, bits) + sign * (Wide(low_bits(y, bits)) + (carries && *carry));
    if (in.has(is_cc)) *carry = total >> bits != 0;
    return uint64_t(total);
  };
  auto product = [&] {
    return uint64_t(static_cast<unsigned __int128>(a) * b >> (in.has(is_hi) ? bits : 0));
  };
  const uint64_t pair = raw[1] << 32 | uint32_t(raw[0]);
  const int shift = std::min<uint32_t>(raw[1], 64);
  uint64_t result = 0;
  switch (in.operation) {
    case op_add:
    case op_addc:
      return sum(a, b, 1, in.operation == op_addc);
    case op_sub:
    case op_subc:
      return sum(a, b, -1, in.operation == op_subc);
    case op_mul:
      return product();
    case op_mad:
    case op_madc:
      return in.has(is_wide) ? product() + raw[2]
                             : sum(product(), raw[2], 1, in.operation != op_mad);
    case op_dp2a: {
      auto term = [&](int i) {
        const int byte = i + 2 * in.has(is_hi);
        return integer(raw[0] >> 16 * i, {in.type.kind, 16}) *
               integer(raw[1] >> 8 * byte, {in.last_type.kind, 8});
      };
      return term(0) + term(1) + raw[2];
    }
    case op_div:
      return b ? a / b : -1;
    case op_rem:
      return b ? a % b : a;
    case op_abs:
      return a < 0 ? -a : a;
    case op_neg:
      return -a;
    case op_min:
      return std::min(a, b);
    case op_max:
      return std::max(a, b);
    case op_and:
      return a & b;
    case op_or:
      return a | b;
    case op_xor:
      return a ^ b;
    case op_not:
      return low_bits(~a, bits);
    case op_shl:
      return static_cast<unsigned __int128>(a) << shift;
    case op_shr:
      return a >> shift;
    case op_shf: {
      const int by = in.has(is_clamp) ? std::min<uint32_t>(raw[2], 32) : raw[2] & 31;
      return in.has(is_l) ? pair << by >> 32 : pair >> by;
    }
    case op_bfe:
      return integer(a >> (raw[1] & 63), {in.type.kind, std::max(int(raw[2] & 255), 1)});
    case op_bfi: {
      const uint64_t mask = low_bits(-1, raw[3] & 255) << (raw[2] & 63);
      return (raw[1] & ~mask) | (raw[0] << (raw[2] & 63) & mask);
    }
    case op_popc:
      return __builtin_popcountll(a);
    case op_clz:
      return a ? __builtin_clzll(a) - (64 - bits) : bits;
    case op_prmt:
      return permuted(pair, raw[2]);
    case op_brev:
      for (int i = 0; i < bits; ++i) result = result << 1 | (raw[0] >> i & 1);
      return result;
    case op_dp4a:
      for (int i = 0; i < 32; i += 8) {
        result +=
            integer(raw[0] >> i, {in.type.kind, 8}) * integer(raw[1] >> i, {in.last_type.kind, 8});
      }
      return result + raw[2];
    default:
      throw unsupported(in);
  }
}

}  // namespace ptx
