// This computes the mean and the deviation of a few rows, for a task that applies a LayerNorm to its input.
#pragma once

#include "abi/layout.h"
#include "device/worker/compute.cuh"

namespace mpkc {

template <class T, int kRows, int kWidth>
class RowMoments {
 public:
  // All threads of the task call this. The results stay in block scratch.
  static MPKC_DEVICE void measure(Compute& self, const uint16_t* input, int rows) {
    const int part = self.thread / kLanes % kParts, row = self.thread / (kLanes * kParts);
    const uint16_t* values = input + min(row, rows - 1) * row_stride(kWidth);
    // Sums around one of the row's own values don't cancel when its mean is large.
    const uint16_t pivot_bits = ptx::load(values);
    constexpr int kStep = kLanes * kParts * 8, kTurns = ceil_div(kWidth, kStep), kBatch = kTurns < 4 ? kTurns : 4;
    float sum = 0, squares = 0;
    MPKC_NO_UNROLL
    for (int turn = 0; turn < kTurns; turn += kBatch) {
      const int first = turn * kStep + self.thread % (kLanes * kParts) * 8;
      Words4 pieces[kBatch];
      MPKC_UNROLL
      for (int i = 0; i < kBatch; ++i) pieces[i] = load_piece(values + min(first + i * kStep, row_stride(kWidth) - 8));
      MPKC_UNROLL
      for (int i = 0; i < 8 * kBatch; ++i) {
        const bool inside = kWidth % (kBatch * kStep) == 0 || first + i / 8 * kStep + i % 8 < kWidth;
        const float value = inside ? value_at<T>(pieces[i / 8], i % 8) - ptx::to_float(T{}, pivot_bits) : 0;
        sum += value;
        squares += value * value;
      }
    }
    sum = warp_sum<kLanes>(sum);
    squares = warp_sum<kLanes>(squares);
    if (self.thread % kLanes == 0) sums_of(self)[row * kParts + part] = {ptx::to_float(T{}, pivot_bits), sum, squares};
    self.sync();
  }

  MPKC_DEVICE RowMoments(Compute& self, int row, float epsilon) {
    Sums total = sums_of(self)[row * kParts];
    MPKC_UNROLL
    for (int part = 1; part < kParts; ++part) {
      total.sum += sums_of(self)[row * kParts + part].sum;
      total.squares += sums_of(self)[row * kParts + part].squares;
    }
    const float offset = total.sum * (1.0f / kWidth);
    mean_ = total.pivot + offset;
    scale_ = ptx::rsqrt(maximum(total.squares * (1.0f / kWidth) - offset * offset, 0.0f) + epsilon);
  }

  // Normalises two neighbouring elements.
  MPKC_DEVICE uint32_t normalised(uint32_t pair, uint32_t norm_weight, uint32_t bias) const {
    return ptx::from_float_pair(T{},
                                (low_half<T>(pair) - mean_) * scale_ * low_half<T>(norm_weight) + low_half<T>(bias),
                                (high_half<T>(pair) - mean_) * scale_ * high_half<T>(norm_weight) + high_half<T>(bias));
  }

 private:
  // A row gets half a warp, or one or more whole warps.
  static constexpr int kLanes = kRows > kComputeWarps ? 16 : 32, kParts = kComputeThreads / kLanes / kRows;
  struct alignas(16) Sums {
    float pivot, sum, squares;
  };
  static MPKC_DEVICE Sums* sums_of(Compute& self) { return reinterpret_cast<Sums*>(self.shared.block_scratch); }

  float mean_, scale_;
};

}  // namespace mpkc
