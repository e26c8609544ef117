// In a step of one token, a generic task polls its inputs and copies them to the warps' scratch. The generated code
// then reads them there, in any order.
//
// Such a task's Op has two more generated functions. copy_inputs(task, compute) calls `copy_when_written`, and
// for_each_constant(visit) calls `visit(slot, bytes)` for each constant that is small enough to be prefetched.
#pragma once

#include "device/tasks/generic/frame.cuh"

namespace mpkc {

// This is one thread's share of the operand kSlot, whose copy begins at byte kOffset.
template <class T, int kWidth, int kSlot, int kOffset>
class PolledRow {
 public:
  MPKC_DEVICE void load(const Task& task, int thread) {
    MPKC_UNROLL
    for (int turn = 0; turn < kTurns; ++turn)
      pieces_[turn] = ptx::load_polled(operand<Words4>(task, kSlot) + piece_of(thread, turn));
  }

  // Returns what `load_when_written` expects. Nobody writes the padding of the last piece.
  MPKC_DEVICE uint32_t top(int thread) const {
    uint32_t top = 0;
    MPKC_UNROLL
    for (int turn = 0; turn < kTurns; ++turn) {
      const uint32_t words[] = {pieces_[turn].x, pieces_[turn].y, pieces_[turn].z, pieces_[turn].w};
      MPKC_UNROLL
      for (int i = 0; i < 4; ++i) {
        const int bytes_left = kBytes % 16 ? kBytes - piece_of(thread, turn) * 16 - i * 4 : 4;
        const uint32_t word = bytes_left >= 4 ? words[i] : bytes_left == 2 ? words[i] & 0xFFFF : 0;
        top = ptx::max_of_halves(top, View<T>::kHalf ? word : unwritten_if_float_is(word));
      }
    }
    return top;
  }

  MPKC_DEVICE void store(Compute& self) const {
    MPKC_UNROLL
    for (int turn = 0; turn < kTurns; ++turn) {
      if (const int piece = turn * kComputeThreads + self.thread; piece < kPieces)
        self.scratch<Words4>(0)[kOffset / 16 + piece] = pieces_[turn];
    }
  }

 private:
  static constexpr int kBytes = kWidth * sizeof(typename View<T>::Stored), kPieces = ceil_div(kBytes, 16);
  static constexpr int kTurns = ceil_div(kPieces, kComputeThreads);
  static_assert(kOffset + kPieces * 16 <= sizeof(Shared::warp_scratch), "mpkc/ops/generated.py must agree");

  static MPKC_DEVICE int piece_of(int thread, int turn) { return min(turn * kComputeThreads + thread, kPieces - 1); }

  Words4 pieces_[kTurns];
};

// The loads of all rows are under way together.
template <class... Rows>
MPKC_DEVICE void copy_when_written(const Task& task, Compute& self, Rows... rows) {
  load_when_written<true>(self, [&] {
    uint32_t top = 0;
    (rows.load(task, self.thread), ...);
    ((top = ptx::max_of_halves(top, rows.top(self.thread))), ...);
    return top;
  });
  (rows.store(self), ...);
  self.sync();
}

template <class Op>
MPKC_DEVICE void await_generic_inputs(const Task& task, Compute& self) {
  self.await_inputs();
  if constexpr (Op::kPolls) Op::copy_inputs(task, self);
}

// The weights that stream through L2 have evicted the constants since the last step. Each task brings back the share
// that its columns have of the kWidth of all tasks.
template <class Op, int kWidth>
MPKC_DEVICE void prefetch_constants(const Task& task, Loader& loader) {
  if constexpr (Op::kPolls) {
    Op::for_each_constant([&](int slot, uint32_t bytes) {
      const auto offset_of = [&](uint32_t column) { return uint32_t(uint64_t(bytes / 16) * column / kWidth) * 16; };
      const uint32_t first = offset_of(task.column), end = offset_of(task.column + task.columns);
      if (first < end) Copies::prefetch(static_cast<uint8_t*>(loader.descriptor().operands[slot]) + first, end - first);
    });
  }
}

}  // namespace mpkc
