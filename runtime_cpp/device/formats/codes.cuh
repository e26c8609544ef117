// This file has what the policies of quantised codes share. A lane has 32 codes of a unit, as 16 pairs of neighbouring
// columns. The two codes of a pair lie 16 bits apart, so that one instruction works on both.
//
// A policy turns a pair into two exact 16-bit *values*: the codes' numbers, less the zero point, divided by its kGain.
// Values lie below 2 in magnitude. The stored scale is multiplied by kGain in turn, so it has the size of the weights,
// and fits a 16-bit type wherever those do. A policy provides:
//   kBits, kGain   the size of a code, and that power of two;
//   number_of      a code's number, as a float;
//   nearest        a code for a number, for random weights;
//   placed         a code as it lies in its half of a word, whose pairs it is the `index`-th of;
//   values         the values of that pair.
#pragma once

#include <type_traits>

#include "abi/quantised.h"
#include "device/math.cuh"

namespace mpkc {

template <class T>
constexpr int kMantissaBits = std::is_same_v<T, Fp16> ? 10 : 7;
template <class T>
constexpr int kExponentBias = std::is_same_v<T, Fp16> ? 15 : 127;

constexpr uint32_t kBothHalves = 0x10001, kSignBits = 0x8000 * kBothHalves;

// Returns a pair in which both are 2^exponent.
template <class T>
MPKC_DEVICE constexpr uint32_t powers_of_two(int exponent) {
  return (uint32_t(exponent + kExponentBias<T>) << kMantissaBits<T>)*kBothHalves;
}

template <class T>
MPKC_DEVICE uint32_t multiply_pair(uint32_t a, uint32_t b) {
  return ptx::fma_pair(T{}, a, b, kSignBits);  // Adding -0 changes no number.
}

// Returns (field - zero) / 2^kGainBits, for two unsigned fields under `mask` and a zero point below 2^kMantissaBits.
// As the lowest bits of the float 2^kMantissaBits, an integer simply adds to it.
template <class T, int kGainBits>
MPKC_DEVICE uint32_t integer_values(uint32_t word, uint32_t mask, uint32_t zero) {
  const uint32_t raised = ptx::and_or(word, mask * kBothHalves, powers_of_two<T>(kMantissaBits<T>));
  const uint32_t offset = zero * kBothHalves + (kSignBits | powers_of_two<T>(kMantissaBits<T> - kGainBits));
  return ptx::fma_pair(T{}, raised, powers_of_two<T>(-kGainBits), offset);
}

// Mostly a word's pairs simply follow one another from its lowest bits on.
template <int kCodeBits>
struct AdjacentCodes {
  static constexpr int kBits = kCodeBits;
  static MPKC_DEVICE uint32_t placed(uint32_t code, int index) { return code << index * kBits; }
};

// This is a float of a sign, kExponentBits and the rest of kCodeBits, without infinities.
template <int kCodeBits, int kExponentBits, int kGainBits, uint32_t kMaxMagnitude>
struct SmallFloatCodes : AdjacentCodes<kCodeBits> {
  using AdjacentCodes<kCodeBits>::kBits;
  static constexpr float kGain = 1 << kGainBits;

  static MPKC_DEVICE float number_of(uint32_t code) {
    return ptx::float_of((code & kSign) << (32 - kBits) | (code & (kSign - 1)) << kFloatShift) * bias_factor();
  }

  static MPKC_DEVICE uint32_t nearest(float number) {
    const uint32_t magnitude = (ptx::bits_of(fabsf(number) / bias_factor()) + (1 << (kFloatShift - 1))) >> kFloatShift;
    return (number < 0 ? kSign : 0) | min(magnitude, kMaxMagnitude);
  }

  // With its fields in their places, a code is a 16-bit float that is too small by the difference of the two biases.
  // That holds for subnormal codes too.
  template <class T>
  static MPKC_DEVICE uint32_t values(uint32_t word, int index, uint32_t) {
    constexpr int kFall = 15 - kMantissaBits<T> - kExponentBits;
    constexpr uint32_t kFields = ((kSign - 1) << (16 - kBits - kFall)) * kBothHalves;
    const int rise = 16 - kBits * (index + 1);
    const uint32_t fields = (rise >= kFall ? word << (rise - kFall) : word >> (kFall - rise)) & kFields;
    return rebiased<T>(ptx::and_or(word << rise, kSignBits, fields));
  }

 protected:
  template <class T>
  static MPKC_DEVICE uint32_t rebiased(uint32_t pair) {
    constexpr int kExponent = kExponentBias<T> - kBias - kGainBits;
    return kExponent ? multiply_pair<T>(pair, powers_of_two<T>(kExponent)) : pair;
  }

 private:
  static constexpr uint32_t kSign = 1 << (kBits - 1);
  static constexpr int kBias = (1 << (kExponentBits - 1)) - 1, kFloatShift = 23 - (kBits - 1 - kExponentBits);

  static MPKC_DEVICE float bias_factor() { return ptx::float_of(uint32_t(254 - kBias) << 23); }
};

// A row has a float for each run of kColumns. The zero point takes the place of its lowest kZeroBits, which are clear
// in a scale that came from fp16 or bf16.
template <int kColumns, int kZeroBits>
struct FloatScales {
  static constexpr int kRuns = kUnitColumns / kColumns;
  struct alignas(kRuns < 4 ? 4 * kRuns : 16) Row {
    uint32_t words[kRuns];
  };

  static MPKC_DEVICE Row load(const uint8_t* scales, int row) { return reinterpret_cast<const Row*>(scales)[row]; }
  static MPKC_DEVICE float scale(const Row& row, int run) { return ptx::float_of(row.words[run] & ~kZeroMask); }
  static MPKC_DEVICE uint32_t zero(const Row& row, int run) { return row.words[run] & kZeroMask; }

  // `factor` and `byte` are those of a StoredRow.
  static MPKC_DEVICE void store(uint8_t* scales, int row, int run, float factor, uint32_t byte, float gain) {
    const uint32_t rounded = (ptx::bits_of(factor * gain) + (kZeroMask + 1) / 2) & ~kZeroMask;
    reinterpret_cast<Row*>(scales)[row].words[run] = rounded | (byte & kZeroMask);
  }

 private:
  static constexpr uint32_t kZeroMask = (1 << kZeroBits) - 1;
};

// Each format's file defines this. It derives from a policy of codes, and adds:
//   Scales<columns>  a class like FloatScales;
//   weight_of        the weight of a code, from a StoredRow's float and byte;
//   kDefaultByte     the byte of a row that stores none, or whose weights are random;
//   kRandomSteps     the number that a random weight's deviation becomes.
template <Codes kCodes>
struct CodeFormat;

}  // namespace mpkc
