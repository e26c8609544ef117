// An int8 weight is (code - zero point) times a scale. Both are unsigned.
#pragma once

#include "device/formats/codes.cuh"

namespace mpkc {

template <>
struct CodeFormat<Codes::kInt8> : AdjacentCodes<8> {
  static constexpr int kDefaultByte = 128;
  static constexpr float kGain = 256, kRandomSteps = 32;
  template <int kColumns>
  using Scales = FloatScales<kColumns, kBits>;

  static MPKC_DEVICE float weight_of(uint32_t code, float factor, uint32_t zero) { return int(code - zero) * factor; }
  static MPKC_DEVICE uint32_t nearest(float number) { return min(max(int(number + 128.5f), 0), 255); }

  template <class T>
  static MPKC_DEVICE uint32_t values(uint32_t word, int index, uint32_t zero) {
    if constexpr (kMantissaBits<T> >= kBits) return integer_values<T, 8>(word >> index * kBits, 0xFF, zero);
    // The mantissa of bf16 holds seven bits. The eighth lands in the exponent and doubles 128, so alone it adds too.
    const uint32_t low = integer_values<T, 8>(word >> index * kBits, 0x7F, zero & 0x7F);
    return ptx::fma_pair(T{}, low, powers_of_two<T>(0), integer_values<T, 8>(word >> index * kBits, 0x80, zero & 0x80));
  }
};

}  // namespace mpkc
