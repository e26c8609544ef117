// The last task of a decoder's step: finishes each row's argmax, advances its request and plans the next step.
#pragma once

#include "device/compute.cuh"
#include "device/layout.h"
#include "device/loader.cuh"

namespace mpkc {

// Op: kTiles. Operands: the output head's candidates.
template <class Op>
struct Sample : LoadsNothing {
  static MPKC_DEVICE void run(const Task& task, Compute& self) {
    Row* next = reinterpret_cast<Row*>(self.shared.block_scratch);
    const int rows = self.rows();
    self.await_inputs();
    for (int row = self.warp; row < rows; row += kComputeWarps) {
      const Words2* candidates = operand<Words2>(task, 0) + row * row_stride(Op::kTiles);
      const Sequence sequence = self.launch.state->sequences[self.shared.plan.row[row].slot];
      Candidate best;
      MPKC_UNROLL
      for (int tile = 0; tile < Op::kTiles; tile += 32) {
        const Words2 words = ptx::load(candidates + least(tile + self.lane, Op::kTiles - 1));
        best.keep_best({uint64_t(words.y) << 32 | words.x});
      }
      best.keep_best_of_warp();
      if (self.lane == 0) next[row] = advance(self.launch, self.shared.plan.row[row], sequence, best);
    }
    self.sync();
    if (self.thread != 0) return;
    State& state = *self.launch.state;
    int running = 0;
    for (int row = 0; row < rows; ++row) {
      if (next[row].slot >= 0) state.plan.row[running++] = next[row];
    }
    state.plan.rows = running;
    state.steps = self.step + 1;
  }

 private:
  // Returns the request's next row, with a negative slot if it has finished.
  static MPKC_DEVICE Row advance(const Launch& launch, Row row, const Sequence& before, Candidate best) {
    Sequence& sequence = launch.state->sequences[row.slot];
    int32_t* token = launch.tokens + row.slot * launch.tokens_per_slot + ++row.position;
    Finish finish = Finish::kRunning;
    if (!best.finite() || best.token() >= uint32_t(launch.vocabulary)) {
      finish = Finish::kNotFinite;
    } else if (row.position < before.length) {
      row.token = *token;  // still within the prompt
    } else if (before.length == before.limit) {
      finish = Finish::kLength;
    } else {
      *token = row.token = best.token();
      sequence.length = before.length + 1;
      if (before.length + 1 == before.limit) finish = Finish::kLength;
      MPKC_UNROLL
      for (int i = 0; i < kMaxStopTokens; ++i) {
        if (before.stop_tokens[i] == row.token) finish = Finish::kStop;
      }
    }
    sequence.position = row.position;
    sequence.finish = finish;
    if (row.logits) row.logits += launch.vocabulary;
    if (finish != Finish::kRunning) row.slot = -1;
    return row;
  }
};

}  // namespace mpkc
