// What a task's `run` gets: one of the 256 compute threads, with its view of the ring and the step.
#pragma once

#include "device/shared.cuh"

namespace mpkc {

class Compute {
 public:
  MPKC_DEVICE Compute(const Launch& launch, Shared& shared) : launch(launch), shared(shared) {}

  // Returns once the task's event has fired. Every task calls it exactly once; before it, a task may touch
  // only constants, the plan and its pages.
  MPKC_DEVICE void await_inputs() {
    ptx::sync_warp();
    ptx::barrier_sync<kGateBarrier, kControlledThreads>();
    if (launch.jitter_seed) {
      jitter(launch, step);
      ptx::sync_warp();
    }
  }

  MPKC_DEVICE void sync() {
    ptx::sync_warp();
    ptx::barrier_sync<kComputeBarrier, kComputeThreads>();
  }

  // Every warp takes and releases every page of the task, in the order that its `load` filled them.
  MPKC_DEVICE const uint8_t* take_page() {
    wait_until(shared, [&] { return ptx::mbarrier_try_wait(&shared.full[cursor_.page], cursor_.parity); });
    return shared.ring[cursor_.page];
  }
  MPKC_DEVICE void release_page() {
    // An arrival can overtake the warp's queued reads, and the next copy would then land under them. The
    // emulator can't show that; benchmarks/accuracy.py does, at batch 16.
    ptx::fence_proxy_async_shared();
    ptx::sync_warp();
    if (lane == 0) ptx::mbarrier_arrive(&shared.empty[cursor_.page]);
    cursor_.advance();
  }

  template <class T>
  MPKC_DEVICE T* scratch(int of_warp) {
    return reinterpret_cast<T*>(shared.warp_scratch[of_warp]);
  }

  MPKC_DEVICE int rows() const { return shared.plan.rows; }
  // The end of the task's rows that this step uses; at most `task.row` if it uses none.
  MPKC_DEVICE int row_end(const Task& task) const { return least<int>(task.row + task.rows, rows()); }

  template <class Program>
  MPKC_DEVICE void run(uint32_t queue_length) {
    for (uint32_t slot = 0;; ++step) {
      ptx::barrier_sync<kGateBarrier, kControlledThreads>();
      if (rows() == 0) return;
      for (uint32_t i = 0; i < queue_length; ++i, slot ^= 1) {
        const Task& task = shared.tasks[slot];
        thread = ptx::thread_index() % kComputeThreads, warp = thread / 32, lane = thread % 32;
        Program::dispatch(task.variant, [&](auto kind) { decltype(kind)::run(task, *this); });
        ptx::sync_warp();
        ptx::barrier_arrive<kDoneBarrier, kControlledThreads>();
      }
    }
  }

  const Launch& launch;
  Shared& shared;
  int thread = 0, warp = 0, lane = 0;
  uint32_t step = 0;

 private:
  RingCursor cursor_;
};

template <class T = uint16_t>
MPKC_DEVICE T* operand(const Task& task, int index) {
  return static_cast<T*>(task.operands[index]);
}

}  // namespace mpkc
