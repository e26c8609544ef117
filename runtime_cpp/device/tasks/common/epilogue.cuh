// This file loads the operands of a generated epilogue, for one element.
#pragma once

#include <type_traits>

#include "device/tasks/common/polling.cuh"

namespace mpkc {

// From Op::kEpilogueOperands on, a task has Op::kTensors activations of Op::kWidth columns, then Op::kVectors
// constants of one value a column. Bit i of Op::kFloatOperands is set if the i-th of those is float32.
// Loading and using are separate so that the latency can be hidden.
template <class Op>
struct EpilogueOperands {
  static constexpr int kCount = Op::kTensors + Op::kVectors;
  std::conditional_t<Op::kFloatOperands != 0, uint32_t, uint16_t> bits[kCount + 1];

  template <bool kPolls = false>
  MPKC_DEVICE void load(const Task& task, int row, int column) {
    MPKC_UNROLL
    for (int i = 0; i < kCount; ++i) {
      const int row_start = i < Op::kTensors ? row * row_stride(Op::kWidth) : 0;
      if (Op::kFloatOperands >> i & 1) {
        const uint32_t* from = operand<uint32_t>(task, Op::kEpilogueOperands + i) + row_start + column;
        bits[i] = kPolls ? ptx::load_polled(from) : ptx::load(from);
      } else {
        const uint16_t* from = operand(task, Op::kEpilogueOperands + i) + row_start + column;
        bits[i] = kPolls ? ptx::load_polled(from) : ptx::load(from);
      }
    }
  }

  // This follows a load that polls. Mostly the operands come from earlier operators than the input does.
  MPKC_DEVICE void await(const Task& task, const Compute& self, int row, int column) {
    wait_until(self.shared, [&] {
      bool is_there = true;
      MPKC_UNROLL
      for (int i = 0; i < Op::kTensors; ++i)
        is_there &= bits[i] != (Op::kFloatOperands >> i & 1 ? kUnwrittenFloat : kUnwritten);
      if (!is_there) load<true>(task, row, column);
      return is_there;
    });
  }

  MPKC_DEVICE float apply(const float* products) const {
    float values[kCount + 1];
    MPKC_UNROLL
    for (int i = 0; i < kCount; ++i) {
      values[i] = Op::kFloatOperands >> i & 1 ? ptx::float_of(bits[i]) : ptx::to_float(typename Op::Type{}, bits[i]);
    }
    return Op::epilogue(products, values, values + Op::kTensors);
  }
};

}  // namespace mpkc
