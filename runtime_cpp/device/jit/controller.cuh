// This controller takes just-in-time tasks from a scheduler, besides the tasks of its worker's queue.
#pragma once

#include "device/jit/queues.cuh"
#include "device/worker/controller.cuh"

namespace mpkc {

class JitController : Controller {
 public:
  MPKC_DEVICE JitController(const Launch& launch, Shared& shared) : Controller(launch, shared) {}

  MPKC_DEVICE void run() {
    for (; begin_step<2>(); ++step_) {
      if (shared_.jit_stages) {
        run_with_jit();
      } else {
        run_queue();
      }
    }
  }

 private:
  MPKC_DEVICE bool is_ready(const Task& task) const {
    return task.wait_event == kNone || has_fired(launch_, task.wait_event, task.wait_count, epoch_);
  }

  // The compute warps get a task only once it is ready, because while they waited they couldn't take a just-in-time
  // task that it depends on.
  MPKC_DEVICE void run_with_jit() {
    WorkerQueue& queue = launch_.jit->workers[ptx::block_index()];
    if (ptx::block_index() == 0) announce(launch_, launch_.jit_events[launch_.graphs[graph_].end_event], lane_);
    for (uint32_t left = length_;;) {
      const uint32_t slot = choose_task(queue, left);
      if (lane_ == 0) shared_.next_slot = slot;
      ptx::sync_warp();
      ptx::barrier_meet<kGateBarrier, kControlledThreads>();
      if (slot == kNone) return;
      ptx::barrier_arrive<kGateBarrier, kControlledThreads>();
      if (slot != kJitSlot) {
        slot_ ^= 1;
        prefetch(slot_);
        --left;
      }

      const uint32_t event = shared_.tasks[slot].trigger_event;
      const JitEvent released = launch_.jit_events[event];
      note(&TaskTimes::begun);
      await_task();
      jitter(launch_, left);
      bool fires = false;
      if (lane_ == 0 && !halted()) {
        uint32_t* const counter = launch_.counters + event * kCounterStride;
        if (released.tasks == 0 || event == launch_.graphs[graph_].end_event) {
          ptx::increment_release(counter);
        } else {
          fires = ptx::increment_acquire_release(counter) == epoch_ * released.trigger_count;
        }
      }
      ptx::sync_warp();
      if (ptx::ballot(fires)) announce(launch_, released, lane_);
      if (lane_ == 0 && slot == kJitSlot) {
        ptx::store_relaxed(&queue.done, jit_taken_);
        wait_until(shared_, [&] { return ptx::flag_acquire(&shared_.jit_loaded) == jit_taken_; });
      }
      ptx::sync_warp();
    }
  }

  // Returns the slot of a task that is ready, a just-in-time one first, or kNone once the step has ended.
  MPKC_DEVICE uint32_t choose_task(const WorkerQueue& queue, uint32_t left) {
    uint32_t handed = kNone;
    bool ready = false;
    if (lane_ == 0) {
      const Task& task = shared_.tasks[slot_];
      ptx::flag_set(&shared_.task_index, left ? task.index : kNone);
      wait_until(shared_, [&] {
        return (handed = task_in(queue, jit_taken_)) != kNone || (left ? (ready = is_ready(task)) : has_ended(step_));
      });
    }
    ptx::sync_warp();
    if (ptx::ballot(halted())) return kNone;
    if ((handed = ptx::shuffle(handed, 0)) == kNone) return ptx::ballot(ready) ? slot_ : kNone;
    const uint32_t word = fetch_word(handed);
    // A pending task would keep its step from ending. So if this step has ended, the task belongs to the next.
    if (ptx::ballot(lane_ == 0 && !left && has_ended(step_))) return kNone;
    publish(kJitSlot, word);
    ptx::sync_warp();
    ++jit_taken_;
    if (lane_ == 0) {
      ptx::flag_set(&shared_.task_index, shared_.tasks[kJitSlot].index);
      ptx::flag_release(&shared_.jit_issued, jit_taken_);
    }
    return kJitSlot;
  }

  uint32_t jit_taken_ = 0;
};

}  // namespace mpkc
