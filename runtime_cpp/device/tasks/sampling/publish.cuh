// This task ends a decoder whose logits lie in a buffer, because no linear task computed them.
#pragma once

#include "device/tasks/generic/frame.cuh"

namespace mpkc {

// The output is one Candidate a row. A task's rows are those of the LM head.
template <class Op>
struct Publish : LoadsNothing {
  static MPKC_DEVICE void run(const Task& task, Compute& self) {
    self.await_inputs();
    const StepPlan& plan = self.shared.plan;
    MPKC_NO_UNROLL
    for (int output = task.row; output < min<int>(task.row + task.rows, plan.outputs); ++output) {
      const Segment* segment = segment_of_output(plan, output);
      if (!segment) continue;
      const int within = output - segment->output;
      const Frame frame = {task, self, segment->row + segment->rows - segment->outputs + within};
      Candidate best;
      for (int token = self.thread; token < Op::kWidth; token += kComputeThreads) {
        const float logit = Op::kInPanels && !Op::kFloatLogits
                                ? frame.panel_row<typename Op::Type, Op::kWidth>(Op::kInput)[token]
                                : frame.row_of<BufferType<Op, Op::kFloatLogits>, Op::kWidth>(Op::kInput)[token];
        best.keep_best(Candidate::of(logit, token));
        if (segment->logits) segment->logits[int64_t(within) * Op::kWidth + token] = logit;
      }
      self.sync();
      best.keep_best_of_warp();
      if (self.lane == 0) *self.scratch<Candidate>(self.warp) = best;
      self.sync();
      for (int warp = 0; warp < kComputeWarps; ++warp) best.keep_best(*self.scratch<Candidate>(warp));
      if (self.thread == 0) operand<Candidate>(task, Op::kCandidates)[output * row_stride(1)] = best;
    }
  }
};

}  // namespace mpkc
