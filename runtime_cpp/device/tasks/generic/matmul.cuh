// This task is a batched matmul of two generated operands, with a generated epilogue.
//
// Operands go from global memory straight to registers. A lane loads 8 neighbouring elements along K, which
// isn't the order in which mma takes them, but both operands are permuted alike. Op::kSplitK warps divide K for
// a unit, and add their sums in a fixed order.
#pragma once

#include "device/tasks/generic/frame.cuh"

namespace mpkc {

// Op has the generated functions left(), right() and store(). A task's columns are its units. With kSteps, M is the
// step's tokens, and a task's columns are those of the output.
template <class Op>
struct Matmul : LoadsNothing {
  static constexpr int kHeight = Op::kBlockM, kWidth = Op::kBlockN, kOutputs = kHeight * kWidth;
  static constexpr int kStride = 33, kUnitThreads = 32 * Op::kSplitK;

  static MPKC_DEVICE void run(const Task& task, Compute& self) {
    const int rows = Op::kSteps ? self.rows() : Op::kM, bands = ceil_div(rows, kHeight);
    const int first = Op::kSteps ? task.column / kWidth * bands : task.column;
    const int end = first + (Op::kSteps ? ceil_div(task.columns, kWidth) * bands : task.columns);
    self.await_inputs();
    MPKC_NO_UNROLL
    for (int round = first; round < end; round += kComputeWarps / Op::kSplitK) {
      constexpr int kStrips = ceil_div(Op::kN, kWidth);
      const int index = round + self.warp / Op::kSplitK;
      const Unit unit = {task, self, index / bands / kStrips, index % bands * kHeight, index / bands % kStrips * kWidth,
                         rows};
      if (index < end) {
        if constexpr (Op::kExact) {
          multiply_exactly(self, unit);
        } else {
          multiply(self, unit);
        }
      }
      Op::kSplitK > 1 ? self.sync() : ptx::sync_warp();
      if (index < end) finish(self, unit);
      Op::kSplitK > 1 ? self.sync() : ptx::sync_warp();
    }
  }

 private:
  // Rows and columns past the end repeat the last.
  struct Unit {
    const Task& task;
    const Compute& self;
    int batch, row, column, rows;

    MPKC_DEVICE int row_at(int offset) const { return min(row + offset, rows - 1); }
    MPKC_DEVICE int column_at(int offset) const { return min(column + offset, Op::kN - 1); }
    MPKC_DEVICE Frame frame(int offset) const { return {task, self, row_at(offset)}; }
  };

  // This leaves [kHeight][kWidth] sums in the warp's scratch.
  static MPKC_DEVICE void multiply(Compute& self, const Unit& unit) {
    constexpr int kPieces = ceil_div(Op::kK, 8), kTurns = ceil_div(kPieces, 4 * Op::kSplitK);
    constexpr int kBatch = ceil_div(kTurns, ceil_div(kTurns, 4));
    const Frame frame = unit.frame(0);
    float sums[kHeight / 16][kWidth / 8][4] = {};
    MPKC_NO_UNROLL
    for (int turn = 0; turn < kTurns; turn += kBatch) {
      Words4 left[kBatch][kHeight / 8], right[kBatch][kWidth / 8];
      MPKC_UNROLL
      for (int i = 0; i < kBatch; ++i) {
        const int k_index = ((turn + i) * Op::kSplitK + self.warp % Op::kSplitK) * 4 + self.lane % 4;
        const bool inside = kPieces % (4 * Op::kSplitK * kBatch) == 0 || k_index < kPieces;
        MPKC_UNROLL
        for (int m = 0; m < kHeight / 8; ++m)
          left[i][m] = inside ? Op::left(frame, unit.batch, unit.row_at(m * 8 + self.lane / 4), k_index) : Words4{};
        MPKC_UNROLL
        for (int n = 0; n < kWidth / 8; ++n)
          right[i][n] =
              inside ? Op::right(frame, unit.batch, unit.column_at(n * 8 + self.lane / 4), k_index) : Words4{};
      }
      ptx::sync_warp();
      MPKC_UNROLL
      for (int i = 0; i < kBatch * kOutputs / 128; ++i) {
        const int step = i / (kOutputs / 128), m = i / (kWidth / 8) % (kHeight / 16), n = i % (kWidth / 8);
        multiply_pieces<typename Op::Type>(sums[m][n], left[step][2 * m], left[step][2 * m + 1], right[step][n]);
      }
    }
    float* mine = self.scratch<float>(self.warp) + self.lane / 4 * kStride + self.lane % 4 * 2;
    MPKC_UNROLL
    for (int i = 0; i < kOutputs / 32; ++i) {
      const int m = i / (kWidth / 2), n = i / 4 % (kWidth / 8);
      mine[(m * 16 + i % 4 / 2 * 8) * kStride + n * 8 + i % 2] = sums[m][n][i % 4];
    }
  }

  // This leaves [lane][kOutputs] sums in the warp's scratch.
  static MPKC_DEVICE void multiply_exactly(Compute& self, const Unit& unit) {
    constexpr int kTurns = ceil_div(Op::kK, kUnitThreads), kBatch = ceil_div(kTurns, ceil_div(kTurns, 8));
    float sums[kOutputs] = {};
    MPKC_NO_UNROLL
    for (int turn = 0; turn < kTurns; turn += kBatch) {
      float left[kBatch][kHeight], right[kBatch][kWidth];
      MPKC_UNROLL
      for (int i = 0; i < kBatch; ++i) {
        const int k_index = (turn + i) * kUnitThreads + self.thread % kUnitThreads;
        const bool inside = Op::kK % (kUnitThreads * kBatch) == 0 || k_index < Op::kK;
        MPKC_UNROLL
        for (int m = 0; m < kHeight; ++m)
          left[i][m] = inside ? Op::left(unit.frame(m), unit.batch, unit.row_at(m), k_index) : 0;
        MPKC_UNROLL
        for (int n = 0; n < kWidth; ++n)
          right[i][n] = inside ? Op::right(unit.frame(0), unit.batch, unit.column_at(n), k_index) : 0;
      }
      MPKC_UNROLL
      for (int i = 0; i < kBatch * kOutputs; ++i)
        sums[i % kOutputs] += left[i / kOutputs][i % kOutputs / kWidth] * right[i / kOutputs][i % kWidth];
    }
    MPKC_UNROLL
    for (int i = 0; i < kOutputs; ++i) self.scratch<float>(self.warp)[self.lane * kStride + i] = sums[i];
  }

  static MPKC_DEVICE void finish(Compute& self, const Unit& unit) {
    const auto item_of = [&](int turn) { return turn * kUnitThreads + self.thread % kUnitThreads; };
    if (item_of(0) >= kOutputs) return;
    store_in_batches<ceil_div(kOutputs, kUnitThreads)>(
        [&](int turn) {
          const int item = item_of(turn), m = item / kWidth, n = item % kWidth;
          float product = 0;
          MPKC_UNROLL
          for (int part = 0; part < Op::kSplitK; ++part) {
            const float* sums = self.scratch<float>(self.warp - self.warp % Op::kSplitK + part);
            float partial = Op::kExact ? 0 : sums[m * kStride + n];
            MPKC_UNROLL
            for (int lane = 0; lane < (Op::kExact ? 32 : 0); ++lane) partial += sums[lane * kStride + item];
            product += partial;
          }
          return Op::store(unit.frame(m), unit.batch, unit.row_at(m), unit.column_at(n), product);
        },
        [&](int turn) {
          return unit.row + item_of(turn) / kWidth < unit.rows && unit.column + item_of(turn) % kWidth < Op::kN;
        });
  }
};

}  // namespace mpkc
