// A task's `run` gets a Compute, which is one of the 256 compute threads with its view of the ring and the step.
#pragma once

#include "device/functions.cuh"
#include "device/worker/smem.cuh"

namespace mpkc {

struct RingStage {
  uint8_t* data;
  uint32_t index;
};

// These are the indices of two stages, or twice that of one.
struct StagePair {
  uint32_t first, second;
};

class Compute {
 public:
  MPKC_DEVICE Compute(const Launch& launch, Shared& shared) : launch(launch), shared(shared) {}

  // Reads the thread's index anew, so that the compiler keeps nothing derived from it in registers until here.
  MPKC_DEVICE void locate() { thread = ptx::thread_index() % kComputeThreads, warp = thread / 32, lane = thread % 32; }

  // On architectures that spare registers, this reads both the thread's index and the step anew.
  MPKC_DEVICE void spare_registers() {
    if constexpr (ArchTraits::kSparesRegisters) {
      locate();
      step = ptx::flag_peek(&shared.steps_planned) - 1;
    }
  }

  // Returns once the task's event has fired. Every task calls it exactly once; before it, a task may touch
  // only constants, the plan and its stages.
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

  MPKC_DEVICE void sync_warpgroup() {
    ptx::sync_warp();
    ptx::warpgroup_sync<kFirstWarpgroupBarrier>(warp / 4);
  }

  // Every warp takes and releases every stage of the task, and takes them in the order that its `load` filled them.
  MPKC_DEVICE RingStage take_stage() {
    wait_until(shared, [&] { return ptx::mbarrier_try_wait(&shared.full[cursor_.stage], cursor_.parity); });
    const RingStage stage = {shared.ring[cursor_.stage], cursor_.stage};
    cursor_.advance();
    return stage;
  }
  // Takes one stage or two, with a single wait.
  MPKC_DEVICE StagePair take_stages(bool has_two) {
    const RingCursor first = cursor_;
    if (has_two) cursor_.advance();
    const auto has_landed = [&](RingCursor at) { return ptx::mbarrier_try_wait(&shared.full[at.stage], at.parity); };
    wait_until(shared, [&] { return has_landed(first) & has_landed(cursor_); });
    const StagePair pair = {first.stage, cursor_.stage};
    cursor_.advance();
    return pair;
  }
  template <class... Stages>
  MPKC_DEVICE void release_stages(Stages... stages) {
    // An arrival can overtake the warp's queued reads, and the next copy would then land under them. The
    // emulator can't show that; benchmarks/accuracy.py does, at batch 16.
    ptx::fence_proxy_async_shared();
    release_used_stages(stages...);
  }
  // This needs no fence, so it is for stages whose every read has delivered its value to a later instruction.
  template <class... Stages>
  MPKC_DEVICE void release_used_stages(Stages... stages) {
    ptx::sync_warp();
    if (lane == 0) (ptx::mbarrier_arrive(&shared.empty[stages.index]), ...);
  }
  MPKC_DEVICE void release_used_pair(StagePair pair) {
    ptx::sync_warp();
    if (lane <= (pair.first != pair.second)) ptx::mbarrier_arrive(&shared.empty[lane ? pair.second : pair.first]);
  }

  template <class T>
  MPKC_DEVICE T* scratch(int of_warp) {
    return reinterpret_cast<T*>(shared.warp_scratch[of_warp]);
  }

  // The waits of a halted worker fall through, so it must tell nobody that it has results.
  MPKC_DEVICE bool has_halted() const { return ptx::flag_peek(&shared.halted); }

  MPKC_DEVICE int rows() const { return shared.plan.rows; }
  // Returns the end of the task's rows that this step uses, which is at most `task.row` if it uses none.
  MPKC_DEVICE int row_end(const Task& task) const { return min<int>(task.row + task.rows, rows()); }

  // `Queue` is a launch policy of jit/policy.cuh, which says in what order the tasks of a step come.
  template <class Program, class Queue>
  MPKC_DEVICE void run() {
    typename Queue::ComputeSide queue;
    // Where registers are few, this jump would make the kernel spill.
    if (!ArchTraits::kSparesRegisters && ptx::never()) goto task_ended;
    for (;; ++step) {
      ptx::barrier_meet<kGateBarrier, kControlledThreads>();
      if (rows() == 0) return;
      spare_registers();
      for (queue.begin_step(*this, cursor_); queue.may_have_task(); queue.advance()) {
        if (!queue.await_task(shared)) break;
        run_task<Program>(queue.begin_task(shared, cursor_));
      task_ended:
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
  template <class Program>
  MPKC_DEVICE void run_task(const Task& task) {
    Program::dispatch(task.variant, [&](auto kind) MPKC_INLINE {
      // If the index were read before the dispatch, the compiler would work out there what any task derives from it.
      if constexpr (ArchTraits::kSparesRegisters) {
        spare_registers();
      } else {
        locate();
      }
      decltype(kind)::run(task, *this);
    });
  }

  RingCursor cursor_ = RingCursor::of(false, 0);
};

template <class T = uint16_t>
MPKC_DEVICE T* operand(const Task& task, int index) {
  return static_cast<T*>(task.operands[index]);
}

}  // namespace mpkc
