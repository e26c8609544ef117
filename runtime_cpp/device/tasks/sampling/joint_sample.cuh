// This task samples under tensor parallelism. Rank 0 alone chooses, so the ranks can't disagree.
//
// The other ranks' LM heads have stored any logits that are needed into rank 0's memory. Here those ranks add their
// best token, and a signal.
#pragma once

#include "device/ranks.cuh"
#include "device/tasks/sampling/sample.cuh"

namespace mpkc {

template <class Op>
struct JointSample : LoadsNothing {
  static MPKC_DEVICE void run(const Task& task, Compute& self) {
    if (self.launch.ranks.rank == 0) return Sample<Op>::run(task, self, [](auto&&... row) { return collect(row...); });
    self.await_inputs();
    Sample<Op>::for_each_output(task, self, [&](int output, const Segment&) {
      const Candidate best =
          Sample<Op>::is_prefill_step(self) ? Candidate{} : Sample<Op>::best_of_tiles(task, self, output);
      Exchange::Offers& offers = self.launch.ranks.exchange->offers[output];
      if (self.thread != 0 || self.has_halted()) return;
      at_rank(self.launch, offers.best, 0)[self.launch.ranks.rank] = best.key;
      signal_rank(self.launch, offers.signals, 0, self.step);
    });
  }

 private:
  // Completes the row's logits, if it has any. In a decode step it also gives the best of all ranks.
  static MPKC_DEVICE Candidate collect(Compute& self, int output, float* logits, Candidate best) {
    const Launch& launch = self.launch;
    const Exchange::Offers& offers = launch.ranks.exchange->offers[output];
    if (self.thread < Op::kRanks)
      wait_until(self.shared, [&] { return has_signalled(launch, offers.signals, self.thread, self.step); });
    self.sync();
    if (const float* received = launch.sampled_logits + int64_t(output) * launch.vocabulary;
        logits && logits != received) {
      for (int token = launch.ranks.head_rows + self.thread; token < launch.vocabulary; token += kComputeThreads)
        logits[token] = load_float(received + token);
      self.sync();
    }
    if (self.lane > 0 && self.lane < Op::kRanks && !launch.ranks.alone) {
      const Words2 key = ptx::load(reinterpret_cast<const Words2*>(offers.best + self.lane));
      best.key = uint64_t(key.y) << 32 | ~(~key.x + first_token_of(launch, self.lane));
    }
    best.keep_best_of_warp();
    return best;
  }
};

}  // namespace mpkc
