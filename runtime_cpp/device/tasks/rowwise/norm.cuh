// This task computes the LayerNorm or RMSNorm of one row, where no linear task can absorb it.
#pragma once

#include "device/tasks/common/epilogue.cuh"
#include "device/worker/loader.cuh"

namespace mpkc {

// The epilogue gets the normalised value as its product.
template <class Op>
struct Norm : LoadsNothing {
  using T = typename Op::Type;

  static MPKC_DEVICE void run(const Task& task, Compute& self) {
    self.await_inputs();
    if (int(task.row) >= self.rows()) return;
    const int offset = task.row * row_stride(Op::kWidth);
    const auto input = [&](int column) { return ptx::to_float(T{}, operand(task, Op::kInput)[offset + column]); };

    // The row takes two passes, because the mean of squares minus the squared mean would cancel when the mean is large.
    const float mean = Op::kCentered ? mean_of(self, 0, input) : 0;
    const float variance =
        mean_of(self, 1, [&](int column) { return (input(column) - mean) * (input(column) - mean); });
    const float scale = ptx::rsqrt(variance + Op::kEpsilon);
    for (int column = self.thread; column < Op::kWidth; column += kComputeThreads) {
      EpilogueOperands<Op> operands;
      operands.load(task, task.row, column);
      const float normalised = (input(column) - mean) * scale;
      operand(task, Op::kOutput)[offset + column] = ptx::from_float(T{}, operands.apply(&normalised));
    }
  }

 private:
  template <class Value>
  static MPKC_DEVICE float mean_of(Compute& self, int slot, Value value) {
    float sum = 0;
    for (int column = self.thread; column < Op::kWidth; column += kComputeThreads) sum += value(column);
    sum = warp_sum(sum);
    if (self.lane == 0) self.scratch<float>(self.warp)[slot] = sum;
    self.sync();
    float total = 0;
    for (int warp = 0; warp < kComputeWarps; ++warp) total += self.scratch<float>(warp)[slot];
    return total / Op::kWidth;
  }
};

}  // namespace mpkc
