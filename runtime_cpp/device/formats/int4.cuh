// An int4 weight is (code - zero point) times a scale, as in AWQ, GPTQ and MatMulNBits.
#pragma once

#include "device/formats/codes.cuh"

namespace mpkc {

template <>
struct CodeFormat<Codes::kInt4> : AdjacentCodes<4> {
  static constexpr int kDefaultByte = 8;
  static constexpr float kGain = 16, kRandomSteps = 2.5f;
  template <int kColumns>
  using Scales = FloatScales<kColumns, kBits>;

  static MPKC_DEVICE float weight_of(uint32_t code, float factor, uint32_t zero) { return int(code - zero) * factor; }
  static MPKC_DEVICE uint32_t nearest(float number) { return min(max(int(number + 8.5f), 0), 15); }

  template <class T>
  static MPKC_DEVICE uint32_t values(uint32_t word, int index, uint32_t zero) {
    return integer_values<T, 4>(word >> index * kBits, 0xF, zero);
  }
};

}  // namespace mpkc
