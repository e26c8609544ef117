// This task looks up each token's embedding. The table has a matrix's layout, so a tied LM head shares it.
#pragma once

#include "device/formats/quantised_matrix.cuh"
#include "device/tasks/common/pieces.cuh"
#include "device/tasks/common/polling.cuh"
#include "device/tasks/common/segments.cuh"
#include "device/worker/loader.cuh"

namespace mpkc {

// kThreads threads copy a row. Each takes what a lane has of a unit: pairs of columns, 8 columns apart.
template <class Op, bool kInPanels, int kThreads>
MPKC_DEVICE void embed_row(const Task& task, const Compute& self, int row, int token) {
  using Table = WeightMatrix<Op, Op::kWidth>;
  const uint8_t* group = operand<uint8_t>(task, Op::kTable) + uint64_t(token / kGroupRows) * Table::kGroupBytes;
  MPKC_NO_UNROLL
  for (int item = self.thread % kThreads; item < Table::kUnits * 4; item += kThreads) {
    const int unit = item / 4, lane = token % kGroupRows * 4 + item % 4, first = unit * kUnitColumns + item % 4 * 2;
    const uint8_t* from = ptx::in_global(group + unit * Table::kUnitBytes);
    Words4 blocks[kUnitBlocks] = {};
    Table::decode_global(from, unit, lane, self.launch, blocks);
    MPKC_UNROLL
    for (int i = 0; i < 4 * kUnitBlocks; ++i) {
      const Words4 words = blocks[i / 4];
      const uint32_t pair = i % 4 == 0 ? words.x : i % 4 == 1 ? words.y : i % 4 == 2 ? words.z : words.w;
      if (const int column = first + i * 8; column < Op::kWidth) {
        uint16_t* const to = operand(task, Op::kOutput) + activation_offset<kInPanels>(row, column, Op::kWidth);
        ptx::store_polled(reinterpret_cast<uint32_t*>(to), as_written(pair));
      }
    }
  }
}

// Waits for the task's inputs, and returns its tokens. A prompt lies in host memory, where the reads of one line take a
// microsecond each, one after another. So one load of a warp serves 32 tokens.
MPKC_DEVICE const int32_t* await_tokens(const Task& task, Compute& self) {
  static_assert(kMaxPrefillTokens * sizeof(int32_t) <= sizeof(Shared::warp_scratch));
  int32_t* const tokens = self.scratch<int32_t>(0);
  self.await_inputs();
  MPKC_NO_UNROLL
  for (int row = task.row + self.thread; row < self.row_end(task); row += kComputeThreads)
    tokens[row - task.row] = token_of(segment_of_row(self.shared.plan, row), row);
  self.sync();
  return tokens;
}

template <class Op>
struct Embed : LoadsNothing {
  static MPKC_DEVICE void run(const Task& task, Compute& self) {
    const int32_t* const tokens = await_tokens(task, self);
    if (int(task.row) < self.rows()) embed_row<Op, false, kComputeThreads>(task, self, task.row, tokens[0]);
  }
};

template <class Op>
struct PrefillEmbed : LoadsNothing {
  static MPKC_DEVICE void run(const Task& task, Compute& self) {
    const int32_t* const tokens = await_tokens(task, self);
    MPKC_NO_UNROLL
    for (int row = task.row + self.warp; row < self.row_end(task); row += kComputeWarps)
      embed_row<Op, true, 32>(task, self, row, tokens[row - task.row]);
  }
};

}  // namespace mpkc
