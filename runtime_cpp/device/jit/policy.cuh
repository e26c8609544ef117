// A launch policy says how tasks reach the roles of a worker. The roles' main loops are the same for both policies.
//
// A policy has a Control class for the controller warp, a ComputeSide that gives the compute warps each task of a step,
// and a LoaderSide that gives a loader each task to load.
#pragma once

#include "device/jit/controller.cuh"
#include "device/worker/compute.cuh"
#include "device/worker/loader.cuh"

namespace mpkc {

// A loader serves either the worker's queue or its just-in-time tasks.
// Both loaders run the same instructions, so that the kernel has each task's `load` only once.
template <bool kHasJit>
class LoaderSource {
 public:
  MPKC_DEVICE explicit LoaderSource(bool is_jit) : is_jit_(is_jit) {}
  MPKC_DEVICE int index() const { return is_jit_; }
  MPKC_DEVICE RingCursor first_cursor(const Shared& shared) const {
    return RingCursor::of(is_jit_, kHasJit ? shared.jit_stages : 0);
  }
  MPKC_DEVICE bool await_task(Loader& loader, uint32_t& i) const {
    return is_jit_ ? await_jit_task(loader) : loader.reach(i);
  }
  MPKC_DEVICE const Task* descriptor(const Loader& loader, uint32_t i) const {
    return is_jit_ ? &loader.shared_.tasks[kJitSlot] : loader.queued(i);
  }
  // A loader that is not handed its tasks follows the queue, and fetches each descriptor a task ahead.
  MPKC_DEVICE bool is_handed_tasks() const { return is_jit_; }
  MPKC_DEVICE const Task& handed_task(const Shared& shared) const { return shared.tasks[kJitSlot]; }
  MPKC_DEVICE void end_task(Shared& shared) const {
    if (is_jit_) ptx::flag_release(&shared.jit_loaded, shared.jit_loaded + 1);
  }

 private:
  // The controller issues a task within its step, so the plan is there, but it may be newer than the last fence.
  static MPKC_DEVICE bool await_jit_task(Loader& loader) {
    const Shared& shared = loader.shared_;
    if (!loader.wait([&] { return ptx::flag_acquire(&shared.jit_issued) != shared.jit_loaded; })) return false;
    loader.step_ = ptx::flag_acquire(&shared.steps_planned) - 1;
    return true;
  }

  bool is_jit_;
};

// The compiler has dealt every task to a worker's queue.
struct StaticQueue {
  using Control = Controller;
  using LoaderSide = LoaderSource<false>;
  static constexpr int kLoaders = 1;

  class ComputeSide {
   public:
    MPKC_DEVICE void begin_step(const Compute& self, RingCursor& cursor) {
      if (self.shared.generation_step == self.step) cursor = RingCursor::of(false, 0);
      // The bounds never change. Setting them here lets the compiler treat them as constants.
      cursor.first = 0;
      cursor.end = kUsedStages;
      left_ = self.shared.queue_length;
      // The controller waits for this, because it could otherwise replace what was just read.
      if (left_ == 0) Compute::report_done();
    }
    MPKC_DEVICE bool may_have_task() const { return left_; }
    MPKC_DEVICE bool await_task(const Shared&) const { return true; }
    MPKC_DEVICE const Task& begin_task(const Shared& shared, RingCursor&) const { return shared.tasks[slot_]; }
    MPKC_DEVICE void end_task(RingCursor&) { slot_ ^= 1; }
    MPKC_DEVICE void advance() { --left_; }

   private:
    uint32_t slot_ = 0, left_ = 0;
  };
};

// Schedulers hand out some tasks just in time, and those overtake a worker's queue. They have their own loader, and
// their own part of the ring. A graph without such tasks has no stages in that part, and runs as with StaticQueue.
struct JitQueue {
  using Control = JitController;
  using LoaderSide = LoaderSource<true>;
  static constexpr int kLoaders = 2;

  class ComputeSide {
   public:
    MPKC_DEVICE void begin_step(const Compute& self, RingCursor& cursor) {
      jit_stages_ = self.shared.jit_stages;
      if (self.shared.generation_step == self.step) {
        cursor = RingCursor::of(false, jit_stages_);
        idle_cursor_ = RingCursor::of(true, jit_stages_);
      }
      left_ = self.shared.queue_length;
      if (left_ == 0 && !jit_stages_) Compute::report_done();
    }
    MPKC_DEVICE bool may_have_task() const { return jit_stages_ || left_; }
    // Returns false if the controller has ended the step instead of choosing a task.
    MPKC_DEVICE bool await_task(const Shared& shared) {
      running_ = slot_;
      if (jit_stages_) {
        ptx::barrier_meet<kGateBarrier, kControlledThreads>();
        running_ = shared.next_slot;
        if (running_ == kNone) return false;
      }
      return true;
    }
    MPKC_DEVICE const Task& begin_task(const Shared& shared, RingCursor& cursor) {
      if (running_ == kJitSlot) swap_cursors(cursor);
      return shared.tasks[running_];
    }
    MPKC_DEVICE void end_task(RingCursor& cursor) {
      if (running_ == kJitSlot) {
        swap_cursors(cursor);
      } else {
        slot_ ^= 1;
      }
    }
    MPKC_DEVICE void advance() { --left_; }

   private:
    MPKC_DEVICE void swap_cursors(RingCursor& cursor) {
      const RingCursor kept = cursor;
      cursor = idle_cursor_;
      idle_cursor_ = kept;
    }

    uint32_t slot_ = 0, left_ = 0, running_ = 0, jit_stages_ = 0;
    RingCursor idle_cursor_;  // This is in the part of the ring that the running task doesn't use.
  };
};

}  // namespace mpkc
