// The operands of a generated elementwise formula, for one element.
#pragma once

#include "device/compute.cuh"
#include "device/layout.h"

namespace mpkc {

// From operand kFirst on, a task has Op::kTensors activations of Op::kWidth columns, then Op::kVectors
// constants of one value a column. Loading and using are separate so that the latency can be hidden.
template <class Op, int kFirst>
struct FormulaOperands {
  static constexpr int kCount = Op::kTensors + Op::kVectors;
  uint16_t bits[kCount + 1];

  MPKC_DEVICE void load(const Task& task, int row, int column) {
    MPKC_UNROLL
    for (int i = 0; i < kCount; ++i) {
      bits[i] = ptx::load(operand(task, kFirst + i) + (i < Op::kTensors ? row * row_stride(Op::kWidth) : 0) + column);
    }
  }

  MPKC_DEVICE float apply(const float* products) const {
    float values[kCount + 1];
    MPKC_UNROLL
    for (int i = 0; i < kCount; ++i) values[i] = ptx::widen(typename Op::Type{}, bits[i]);
    return Op::formula(products, values, values + Op::kTensors);
  }
};

}  // namespace mpkc
