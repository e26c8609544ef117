// An FP4 weight is an E2M1 number times a scale of one byte. NVFP4 and MXFP4 differ in that scale.
#pragma once

#include "device/formats/fp8.cuh"

namespace mpkc {

// Decoding these is bound by its instructions, so their bits are spread as bf16 wants them. The first pair has its sign
// in bit 15 and its other fields in bits 8 to 6, and the next two lie 3 and 6 bits lower. The last takes what is left:
// its sign is bit 14, its exponent bits 11 and 10, and its mantissa bit 13.
struct E2m1Codes : SmallFloatCodes<4, 2, 2, 7> {
  static MPKC_DEVICE uint32_t placed(uint32_t code, int index) {
    if (index == 3) return (code & 8) << 11 | (code & 6) << 9 | (code & 1) << 13;
    return ((code & 8) << 12 | (code & 7) << 6) >> 3 * index;
  }

  template <class T>
  static MPKC_DEVICE uint32_t values(uint32_t word, int index, uint32_t) {
    constexpr int kRise = kMantissaBits<T> - kMantissaBits<Bf16>;
    constexpr uint32_t kExponent = (0x180 << kRise) * kBothHalves, kMantissa = (0x40 << kRise) * kBothHalves;
    if (index == 3) {
      const uint32_t fields = ptx::and_or(word >> (3 - kRise), kExponent, word >> (7 - kRise) & kMantissa);
      return rebiased<T>(ptx::and_or(word << 1, kSignBits, fields));
    }
    word <<= 3 * index;
    return rebiased<T>(kRise ? ptx::and_or(word, kSignBits, word << kRise & (kExponent | kMantissa))
                             : word & (kSignBits | kExponent | kMantissa));
  }
};

// 16 columns share a positive E4M3 scale, and a float multiplies all scales of the row.
struct Nvfp4Scales {
  struct Row {
    Words2 bytes;
    float factor;
  };

  static MPKC_DEVICE Row load(const uint8_t* scales, int row) {
    return {reinterpret_cast<const Words2*>(scales)[row], reinterpret_cast<const float*>(scales + kFactors)[row]};
  }
  static MPKC_DEVICE float scale(const Row& row, int run) {
    return ptx::multiply(E4m3Codes::number_of((run < 4 ? row.bytes.x : row.bytes.y) >> run % 4 * 8 & 0x7F), row.factor);
  }
  static MPKC_DEVICE uint32_t zero(const Row&, int) { return 0; }

  static MPKC_DEVICE void store(uint8_t* scales, int row, int run, float factor, uint32_t byte, float gain) {
    scales[row * sizeof(Words2) + run] = byte;
    reinterpret_cast<float*>(scales + kFactors)[row] = factor * gain;
  }

 private:
  static constexpr int kFactors = kGroupRows * sizeof(Words2);
};

// 32 columns share a power of two, whose byte is the exponent field of a float.
struct Mxfp4Scales {
  using Row = uint32_t;

  static MPKC_DEVICE Row load(const uint8_t* scales, int row) { return reinterpret_cast<const Row*>(scales)[row]; }
  static MPKC_DEVICE float scale(Row row, int run) { return ptx::float_of((row >> run * 8 & 0xFF) << 23); }
  static MPKC_DEVICE uint32_t zero(Row, int) { return 0; }
  static MPKC_DEVICE float number_of(uint32_t byte) { return byte ? ptx::float_of(byte << 23) : 0x1p-127f; }

  // Only random weights have a factor other than 1. It is rounded down to a power of two.
  static MPKC_DEVICE void store(uint8_t* scales, int row, int run, float factor, uint32_t byte, float gain) {
    scales[row * sizeof(Row) + run] = ptx::bits_of(number_of(byte) * (factor * gain)) >> 23;
  }
};

template <>
struct CodeFormat<Codes::kNvfp4> : E2m1Codes {
  static constexpr int kDefaultByte = 0x38;  // This is 1.
  static constexpr float kRandomSteps = 2;
  template <int kColumns>
  using Scales = Nvfp4Scales;

  static MPKC_DEVICE float weight_of(uint32_t code, float factor, uint32_t byte) {
    return number_of(code) * E4m3Codes::number_of(byte) * factor;
  }
};

template <>
struct CodeFormat<Codes::kMxfp4> : E2m1Codes {
  static constexpr int kDefaultByte = 127;  // This is 1.
  static constexpr float kRandomSteps = 2;
  template <int kColumns>
  using Scales = Mxfp4Scales;

  static MPKC_DEVICE float weight_of(uint32_t code, float factor, uint32_t byte) {
    return number_of(code) * Mxfp4Scales::number_of(byte) * factor;
  }
};

}  // namespace mpkc
