// Generated code calls these functions, which have the semantics of the source graph's operators.
#pragma once

#include <type_traits>

#include "device/math.cuh"

namespace mpkc {

// Unlike fmaxf and fminf, these keep a NaN.
template <class T>
MPKC_DEVICE T maximum(T a, T b) {
  return a > b || a != a ? a : b;
}
template <class T>
MPKC_DEVICE T minimum(T a, T b) {
  return a < b || a != a ? a : b;
}

// Rounds a float to the precision of a 16-bit type.
template <class T>
MPKC_DEVICE float round_to(float x) {
  return ptx::to_float(T{}, ptx::from_float(T{}, x));
}

MPKC_DEVICE float sigmoid(float x) { return ptx::reciprocal(1.0f + ptx::exp2(-kLog2E * x)); }
MPKC_DEVICE float absolute(float x) { return fabsf(x); }
MPKC_DEVICE int64_t absolute(int64_t x) { return x < 0 ? -x : x; }
MPKC_DEVICE bool absolute(bool x) { return x; }

MPKC_DEVICE float power(float base, float exponent) { return powf(base, exponent); }
MPKC_DEVICE int64_t power(int64_t base, int64_t exponent) {
  if (exponent < 0 && absolute(base) != 1) return 0;
  uint64_t result = 1, square = base;
  for (uint64_t bits = absolute(exponent); bits; bits /= 2, square *= square) result *= bits % 2 ? square : 1;
  return result;
}

// The lowest integer divided by -1 would trap on a CPU.
MPKC_DEVICE int64_t trunc_div(int64_t a, int64_t b) { return b == -1 ? -uint64_t(a) : a / b; }
MPKC_DEVICE int64_t trunc_mod(int64_t a, int64_t b) { return b == -1 ? 0 : a % b; }
MPKC_DEVICE float trunc_div(float a, float b) { return truncf(a / b); }
MPKC_DEVICE float trunc_mod(float a, float b) { return fmodf(a, b); }

template <class T>
MPKC_DEVICE T floor_mod(T a, T b) {
  const T rest = trunc_mod(a, b);
  return rest != 0 && (rest < 0) != (b < 0) ? rest + b : rest;
}
MPKC_DEVICE int64_t floor_div(int64_t a, int64_t b) { return trunc_div(a, b) - (floor_mod(a, b) != trunc_mod(a, b)); }
MPKC_DEVICE float floor_div(float a, float b) {
  const float rest = trunc_mod(a, b);  // With floor_mod, the difference could overflow.
  return b == 0 ? a / b : rintf((a - rest) / b) - (rest != 0 && (rest < 0) != (b < 0));
}

MPKC_DEVICE int clamp_index(int index, int size) { return index < 0 ? 0 : min(index, size - 1); }

// Each reduction starts empty, and `merge` gives the same bits in either order.
template <class T>
struct Sum {
  T value = 0;
  MPKC_DEVICE void add(T term, int) { value += term; }
  MPKC_DEVICE void merge(Sum other) { value += other.value; }
  MPKC_DEVICE T result() const { return value; }
};
template <class T>
struct Prod {
  T value = 1;
  MPKC_DEVICE void add(T term, int) { value *= term; }
  MPKC_DEVICE void merge(Prod other) { value *= other.value; }
  MPKC_DEVICE T result() const { return value; }
};
template <class T>
struct Max {
  T value = std::is_same_v<T, float> ? T(-INFINITY) : std::is_same_v<T, bool> ? T(false) : T(INT64_MIN);
  MPKC_DEVICE void add(T term, int) { value = maximum(value, term); }
  MPKC_DEVICE void merge(Max other) { add(other.value, 0); }
  MPKC_DEVICE T result() const { return value; }
};
template <class T>
struct Min {
  T value = std::is_same_v<T, float> ? T(INFINITY) : T(INT64_MAX);
  MPKC_DEVICE void add(T term, int) { value = minimum(value, term); }
  MPKC_DEVICE void merge(Min other) { add(other.value, 0); }
  MPKC_DEVICE T result() const { return value; }
};
// The first maximum wins, and NaN counts as greater than any number.
template <class T>
struct Argmax {
  T value = Max<T>().value;
  int place = INT32_MAX;
  MPKC_DEVICE void add(T term, int at) {
    const bool ties = term == value || (term != term && value != value);
    if (ties ? at < place : term > value || term != term) {
      value = term;
      place = at;
    }
  }
  MPKC_DEVICE void merge(Argmax other) { add(other.value, other.place); }
  MPKC_DEVICE int64_t result() const { return place; }
};

}  // namespace mpkc
