// What a task's `run` gets: one of the 256 compute threads, with its view of the ring and the step.
#pragma once

#include "device/functions.cuh"
#include "device/worker/smem.cuh"

namespace mpkc {

struct Page {
  const uint8_t* data;
  uint32_t index;
};

class Compute {
 public:
  MPKC_DEVICE Compute(const Launch& launch, Shared& shared) : launch(launch), shared(shared) {}

  // Reads the thread's place anew, so that the compiler keeps nothing that follows from it in registers until here.
  MPKC_DEVICE void locate() { thread = ptx::thread_index() % kComputeThreads, warp = thread / 32, lane = thread % 32; }

  // The same and the step, in the kernels that spare registers.
  MPKC_DEVICE void spare_registers() {
    if constexpr (ArchTraits::kSparesRegisters) locate(), step = ptx::flag_peek(&shared.steps_planned) - 1;
  }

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

  // Every warp takes and releases every page of the task, and takes them in the order that its `load` filled them.
  MPKC_DEVICE Page take_page() {
    wait_until(shared, [&] { return ptx::mbarrier_try_wait(&shared.full[cursor_.page], cursor_.parity); });
    const Page page = {shared.ring[cursor_.page], cursor_.page};
    cursor_.advance();
    return page;
  }
  template <class... Pages>
  MPKC_DEVICE void release_pages(Pages... pages) {
    // An arrival can overtake the warp's queued reads, and the next copy would then land under them. The
    // emulator can't show that; benchmarks/accuracy.py does, at batch 16.
    ptx::fence_proxy_async_shared();
    ptx::sync_warp();
    if (lane == 0) (ptx::mbarrier_arrive(&shared.empty[pages.index]), ...);
  }

  template <class T>
  MPKC_DEVICE T* scratch(int of_warp) {
    return reinterpret_cast<T*>(shared.warp_scratch[of_warp]);
  }

  // Its waits then fall through, so it must tell nobody that it has results.
  MPKC_DEVICE bool has_halted() const { return ptx::flag_peek(&shared.halted); }

  MPKC_DEVICE int rows() const { return shared.plan.rows; }
  // The end of the task's rows that this step uses; at most `task.row` if it uses none.
  MPKC_DEVICE int row_end(const Task& task) const { return least<int>(task.row + task.rows, rows()); }

  // `Queue` is a launch policy of jit/policy.cuh, which says in what order the tasks of a step come.
  template <class Program, class Queue>
  MPKC_DEVICE void run() {
    for (typename Queue::ComputeSide queue;; ++step) {
      ptx::barrier_meet<kGateBarrier, kControlledThreads>();
      if (rows() == 0) return;
      spare_registers();
      for (queue.begin_step(*this, cursor_); queue.has_task(shared); queue.advance()) {
        const Task& task = queue.begin_task(shared, cursor_);
        if constexpr (ArchTraits::kSparesRegisters) {
          spare_registers();
        } else {
          locate();
        }
        Program::dispatch(task.variant, [&](auto kind) { decltype(kind)::run(task, *this); });
        queue.end_task(cursor_);
        report_done();
      }
    }
  }

  static MPKC_DEVICE void report_done() {
    ptx::sync_warp();
    ptx::barrier_arrive<kDoneBarrier, kControlledThreads>();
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
