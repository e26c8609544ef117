// Looks up each row's token. The table lies in fragment order, so a tied output head shares it.
#pragma once

#include "device/loader.cuh"
#include "device/tasks/wide.cuh"

namespace mpkc {

MPKC_DEVICE int token_of(const Segment& segment, int row) {
  const int within = row - segment.row;
  if (within == segment.rows - 1 && segment.last_token >= 0) return segment.last_token;
  return ptx::host_load(segment.tokens + segment.position + within);
}

// Op: kWidth. Operands: table, output.
template <class Op>
struct Embed : LoadsNothing {
  static MPKC_DEVICE void run(const Task& task, Compute& self) {
    self.await_inputs();
    if (int(task.row) >= self.rows()) return;
    const int token = token_of(self.shared.plan.segments[task.row], task.row);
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

template <class Op>
struct WideEmbed : LoadsNothing {
  static MPKC_DEVICE void run(const Task& task, Compute& self) {
    for_each_row(task, self, self.rows(), [&](int row) {
      const int token = token_of(segment_of_row(self.shared.plan, row), row);
      const auto load = [&](int column) {
        const auto pair = [&](int offset) {
          const uint16_t* at = operand(task, 0) + fragment_offset(token, column + offset, Op::kWidth);
          return ptx::load(reinterpret_cast<const uint32_t*>(at));
        };
        return Words4{pair(0), pair(2), pair(4), pair(6)};
      };
      for_each_piece<Op::kWidth>(self, load, [&](int column, Words4 piece) {
        store_piece(operand(task, 1) + wide_offset(row, column, Op::kWidth), piece);
      });
    });
  }
};

}  // namespace mpkc
