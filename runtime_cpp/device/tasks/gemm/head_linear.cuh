// This task multiplies each head's part of an activation by that head's matrix. A warp takes 16 tokens and a chunk of
// columns, and loads both operands from global memory. HeadLinearSettings in mpkc/ops/head_linear.py has the settings.
#pragma once

#include "device/tasks/common/direct_mma.cuh"
#include "device/worker/loader.cuh"

namespace mpkc {

template <class Op>
struct HeadLinear {
  using T = typename Op::Type;
  static constexpr int kGroups = Op::kChunkColumns / 8;
  // This many steps of 32 along K have their loads in flight together.
  static constexpr int kBatch = kGroups == 1 ? 8 : kGroups == 2 ? 6 : 2;

  // The tasks of the first tokens bring the matrices into L2, each a share as large as that of its columns.
  static MPKC_DEVICE void load(const Task& task, Loader&) {
    if (task.row == 0) Copies::prefetch(operand(task, Op::kMatrices) + task.column * Op::kK, task.columns * Op::kK * 2);
  }

  static MPKC_DEVICE void run(const Task& task, Compute& self) {
    const int end = self.row_end(task), chunks = ceil_div(task.columns, Op::kChunkColumns);
    const int head = task.column / Op::kN, end_column = task.column % Op::kN + task.columns;
    self.await_inputs();
    MPKC_NO_UNROLL
    for (int item = self.warp; int(task.row) + item / chunks * 16 < end; item += kComputeWarps) {
      const int row = task.row + item / chunks * 16 + self.lane / 4;
      const int column = task.column % Op::kN + item % chunks * Op::kChunkColumns;
      float sums[kGroups][4] = {};
      MPKC_NO_UNROLL
      for (int first = 0; first < Op::kK; first += 32 * kBatch) {
        MPKC_UNROLL
        for (int step = 0; step < min(ceil_div(Op::kK, 32), +kBatch); ++step)
          multiply(task, self, head, {min(row, end - 1), min(row + 8, end - 1)}, column, first + 32 * step, sums);
      }
      MPKC_UNROLL
      for (int i = 0; i < kGroups * 4; ++i) {
        const int pair = self.lane % 4 * 2 + i % 2, token = row + i % 4 / 2 * 8;
        const int at = column + (Op::kIsTransposed ? pair * kGroups + i / 4 : i / 4 * 8 + pair);
        if (token < end && at < end_column) {
          const uint64_t place = activation_offset<Op::kInPanels>(token, head * Op::kN + at, Op::kHeads * Op::kN);
          ptx::store_polled(operand(task, Op::kOutput) + place, ptx::from_float(T{}, sums[i / 4][i % 4]));
        }
      }
      ptx::sync_warp();
    }
  }

 private:
  static MPKC_DEVICE void multiply(const Task& task, const Compute& self, int head, const int (&rows)[2], int column,
                                   int first_k, float (&sums)[kGroups][4]) {
    // Past the end of K, zeros meet weights that are read again.
    const int wanted_k = first_k + self.lane % 4 * 8, k = min(wanted_k, Op::kK - 8);
    const auto input = [&](int row) {
      const Words4 piece = load_piece(operand(task, Op::kInput) +
                                      activation_offset<Op::kInPanels>(row, head * Op::kK + k, Op::kHeads * Op::kK));
      return wanted_k == k ? piece : Words4{};
    };
    const Words4 upper = input(rows[0]), lower = input(rows[1]);
    const uint16_t* const matrix = operand(task, Op::kMatrices) + head * Op::kK * Op::kN;
    if constexpr (Op::kIsTransposed && kGroups == 2) {
      // Each word has two columns of one value of K.
      uint32_t weights[8];
      MPKC_UNROLL
      for (int i = 0; i < 8; ++i) {
        const uint16_t* from = matrix + (k + i) * Op::kN + min(column + self.lane / 4 * 2, Op::kN - 2);
        weights[i] = *ptx::in_global(reinterpret_cast<const uint32_t*>(from));
      }
      MPKC_UNROLL
      for (int i = 0; i < kGroups; ++i) {
        const auto pair = [&](int k) { return (weights[k] >> 16 * i & 0xFFFF) | weights[k + 1] >> 16 * i << 16; };
        multiply_pieces<T>(sums[i], upper, lower, {pair(0), pair(2), pair(4), pair(6)});
      }
    } else if constexpr (Op::kIsTransposed) {
      Words4 weights[8];
      MPKC_UNROLL
      for (int i = 0; i < 8; ++i)
        weights[i] = load_piece(matrix + (k + i) * Op::kN + min(column + self.lane / 4 * 8, Op::kN - 8));
      multiply_by_columns<T>(sums, upper, lower, weights);
    } else {
      MPKC_UNROLL
      for (int i = 0; i < kGroups; ++i) {
        const int n = min(column + i * 8 + self.lane / 4, Op::kN - 1);
        multiply_pieces<T>(sums[i], upper, lower, load_piece(matrix + n * Op::kK + k));
      }
    }
  }
};

}  // namespace mpkc
