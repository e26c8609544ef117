// A QuantisedUnit is what one lane has of a unit: the codes of its fragments, and the scales of its row.
#pragma once

#include "device/formats/fp4.cuh"
#include "device/formats/fp8.cuh"
#include "device/formats/int4.cuh"
#include "device/formats/int8.cuh"

namespace mpkc {

template <Codes kCodes, int kScaleColumns>
class QuantisedUnit {
 public:
  using Format = CodeFormat<kCodes>;
  using Scales = typename Format::template Scales<kScaleColumns>;
  static constexpr int kBytes = quantised_unit_bytes(kCodes, kScaleColumns);
  // Pair p of a lane has the columns 8 p + 2 (lane % 4) and the next, so a run of columns is a run of pairs.
  static constexpr int kPairs = kUnitColumns / 8, kRunPairs = kScaleColumns / 8;
  static constexpr int kCodeBytes = kGroupRows * kUnitColumns * Format::kBits / 8;
  // ptxas widens NVFP4's scales to floats as soon as it has them, so each of its runs takes a register.
  static constexpr int kScaleRegisters =
      kCodes == Codes::kNvfp4 ? kPairs / kRunPairs : (kBytes - kCodeBytes) / kGroupRows / 4;
  static constexpr int kRegisters = kCodeBytes / 32 / 4 + kScaleRegisters;

  MPKC_DEVICE void load(const uint8_t* unit, int lane) {
    MPKC_UNROLL
    for (int i = 0; i < kQuads; ++i) codes_[i] = reinterpret_cast<const Words4*>(unit)[i * 32 + lane];
    scales_ = Scales::load(unit + kCodeBytes, lane / 4);
  }

  // A weight is its value times the scale of its run; see codes.cuh.
  template <class T>
  MPKC_DEVICE uint32_t values(int pair) const {
    const Words4 quad = codes_[pair / kWordPairs / 4];
    const uint32_t words[] = {quad.x, quad.y, quad.z, quad.w};
    return Format::template values<T>(words[pair / kWordPairs % 4], pair % kWordPairs,
                                      Scales::zero(scales_, pair / kRunPairs));
  }
  MPKC_DEVICE float scale(int run) const { return Scales::scale(scales_, run); }

  // Returns a block's weights, rounded to T. The scale is split in two, because its own rounding would shift all
  // weights of a run the same way.
  template <class T>
  MPKC_DEVICE Words4 block(int index) const {
    const auto weights = [&](int pair) {
      const float whole = scale(pair / kRunPairs);
      const uint32_t high = ptx::from_float_pair(T{}, whole, whole), value = values<T>(pair);
      if constexpr (kCodes == Codes::kMxfp4) return multiply_pair<T>(value, high);
      const float rest = whole - low_half<T>(high);
      return ptx::fma_pair(T{}, value, high, multiply_pair<T>(value, ptx::from_float_pair(T{}, rest, rest)));
    };
    return {weights(4 * index), weights(4 * index + 1), weights(4 * index + 2), weights(4 * index + 3)};
  }

  // `code_at(column)` gives the codes of the lane's row.
  template <class CodeAt>
  static MPKC_DEVICE void store_codes(uint8_t* unit, int lane, CodeAt code_at) {
    MPKC_NO_UNROLL
    for (int index = 0; index < 4 * kQuads; ++index) {
      uint32_t word = 0;
      MPKC_NO_UNROLL
      for (int i = 0; i < 2 * kWordPairs; ++i)
        word |= Format::placed(code_at((index * kWordPairs + i / 2) * 8 + lane % 4 * 2 + i % 2), i / 2) << i % 2 * 16;
      reinterpret_cast<uint32_t*>(unit)[(index / 4 * 32 + lane) * 4 + index % 4] = word;
    }
  }
  static MPKC_DEVICE void store_scale(uint8_t* unit, int row, int run, float factor, uint32_t byte) {
    Scales::store(unit + kCodeBytes, row, run, factor, byte, Format::kGain);
  }

 private:
  static constexpr int kWordPairs = 16 / Format::kBits, kQuads = kPairs / kWordPairs / 4;

  Words4 codes_[kQuads];
  typename Scales::Row scales_;
};

}  // namespace mpkc
