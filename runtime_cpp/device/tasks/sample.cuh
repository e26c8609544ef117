// The last tasks of a decoder's step: each checks rows of logits, and chooses their tokens for the planner.
#pragma once

#include "device/loader.cuh"
#include "device/tasks/logits.cuh"
#include "device/tasks/wide.cuh"

namespace mpkc {

// Op: kTiles, kWorkers. Operands: the candidates of a narrow step's head, which spare a pass over the logits.
// A step has a task for each row, or for each worker if those are fewer.
template <class Op>
struct Sample : LoadsNothing {
  static MPKC_DEVICE void run(const Task& task, Compute& self) {
    run(task, self, [](Compute&, int, float*, Candidate best) { return best; });
  }

  // `complete(self, output, logits, best)` adds what other ranks have of a row.
  template <class Complete>
  static MPKC_DEVICE void run(const Task& task, Compute& self, Complete complete) {
    bool waited = false;
    for_each_output(task, self, [&](int output, const Segment& segment) {
      const Sampling& sampling = self.launch.serving->sampling[segment.slot];
      const Purpose purpose = Purpose(ptx::load(reinterpret_cast<const uint32_t*>(&sampling.purpose)));
      const float temperature = load_float(&sampling.temperature);
      const int32_t stop_token = load_int(sampling.stop_tokens + self.lane % kMaxStopTokens);
      if (!waited) self.await_inputs();
      waited = true;

      const int within = output - segment.output, position = segment.position + segment.rows - segment.outputs + within;
      float* const row = segment.logits + int64_t(within) * self.launch.vocabulary;
      const bool wide = task.rows > kMaxRows;
      Candidate best = complete(self, output, row, wide ? Candidate{} : best_of_tiles(task, self, output));
      Logits logits(self, row, self.launch.vocabulary);
      if (wide) best = logits.best();
      Choice& choice = self.launch.serving->choices[segment.slot];
      if (!best.finite() || best.token() >= uint32_t(self.launch.vocabulary)) {
        if (self.thread == 0) ptx::atomic_max(&choice.not_finite, ~uint64_t(position));
      } else if (purpose == Purpose::kLogProbabilities) {
        logits.to_log_probabilities(best.logit());
      } else if (purpose == Purpose::kTokens) {
        const int32_t token = temperature > 0 ? logits.draw(best.logit(), sampling, position) : best.token();
        const bool stops = ptx::ballot(token == stop_token);
        if (self.thread == 0) choice.token = token, choice.stops = stops;
      }
    });
    if (!waited) self.await_inputs();
  }

  template <class Visit>
  static MPKC_DEVICE void for_each_output(const Task& task, const Compute& self, Visit visit) {
    const StepPlan& plan = self.shared.plan;
    MPKC_NO_UNROLL
    for (int output = task.tile; output < plan.outputs; output += least<int>(task.rows, Op::kWorkers)) {
      if (const Segment* segment = segment_of_output(plan, output)) visit(output, *segment);
    }
  }

  static MPKC_DEVICE Candidate best_of_tiles(const Task& task, Compute& self, int row) {
    const Words2* candidates = operand<Words2>(task, 0) + row * row_stride(Op::kTiles);
    Candidate best;
    MPKC_UNROLL
    for (int tile = 0; tile < Op::kTiles; tile += 32) {
      const Words2 words = ptx::load(candidates + least(tile + self.lane, Op::kTiles - 1));
      best.keep_best({uint64_t(words.y) << 32 | words.x});
    }
    best.keep_best_of_warp();
    return best;
  }
};

}  // namespace mpkc
