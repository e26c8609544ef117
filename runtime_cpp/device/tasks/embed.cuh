// Looks up each row's token. The table lies in fragment order, so a tied output head shares it.
#pragma once

#include "device/compute.cuh"
#include "device/layout.h"
#include "device/loader.cuh"

namespace mpkc {

// Op: kWidth. Operands: table, output.
template <class Op>
struct Embed : LoadsNothing {
  static MPKC_DEVICE void run(const Task& task, Compute& self) {
    self.await_inputs();
    if (int(task.row) >= self.rows()) return;
    const int token = self.shared.plan.row[task.row].token;
    uint32_t* output = reinterpret_cast<uint32_t*>(operand(task, 1) + task.row * row_stride(Op::kWidth));
    // Each 16 bytes of the table are pairs of columns, 8 columns apart.
    for (int piece = self.thread; piece < ceil_div(Op::kWidth, kBlockColumns) * 4; piece += kComputeThreads) {
      const int column = piece / 4 * kBlockColumns + piece % 4 * 2;
      const Words4 words =
          *reinterpret_cast<const Words4*>(operand(task, 0) + fragment_offset(token, column, Op::kWidth));
      const uint32_t pairs[] = {words.x, words.y, words.z, words.w};
      MPKC_UNROLL
      for (int i = 0; i < 4; ++i) {
        if (column + i * 8 < Op::kWidth) output[column / 2 + i * 4] = pairs[i];
      }
    }
  }
};

}  // namespace mpkc
