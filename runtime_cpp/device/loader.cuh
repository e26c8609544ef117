// The loader: one thread that streams weights and cached KV into the ring. It never waits for an event,
// so the memory bus stays busy while the compute warps do.
#pragma once

#include "device/shared.cuh"

namespace mpkc {

class Loader {
 public:
  MPKC_DEVICE Loader(const Launch& launch, Shared& shared) : launch(launch), shared_(shared) {}

  // Fills the next page. False when the worker has halted.
  MPKC_DEVICE bool load_page(const void* from, uint32_t bytes) {
    // More loads in flight than the bus needs would only queue ahead of the small, urgent hand-overs.
    // Past a ring's worth of pages the task's own hand-over is done, and one more keeps the bus full.
    const uint32_t most = launch.loads_in_flight + (++task_pages_ > kRingPages);
    while (flying_ >= most) {
      if (!wait_until(shared_, [&] { return oldest_landed(); })) return false;
      retire_oldest();
    }
    if (!wait_until(shared_, [&] { return ptx::mbarrier_try_wait(&shared_.empty[next_.page], next_.parity ^ 1); })) {
      return false;
    }
    ptx::bulk_copy(shared_.ring[next_.page], from, bytes, &shared_.full[next_.page]);
    next_.advance();
    ++flying_;
    return true;
  }

  // The plan of the step being loaded, for loads that depend on it; null when the worker has halted.
  // The controller publishes it after the previous step's end event, so that step's KV is visible too.
  MPKC_DEVICE const StepPlan* await_plan() {
    if (!has_plan_) {
      if (!wait_until(shared_, [&] { return ptx::flag_acquire(&shared_.steps_planned) > step_; })) return nullptr;
      ptx::fence_proxy_async();  // ordinary stores wrote that KV, and bulk copies will read it
      has_plan_ = true;
    }
    return &shared_.plan;
  }

  template <class Program>
  MPKC_DEVICE void run(const Task* queue, uint32_t length) {
    Task next = queue[0];
    for (; step_ < launch.max_steps && !ptx::flag_peek(&shared_.halted); has_plan_ = false) {
      for (uint32_t i = 0; i < length; ++i) {
        const Task task = next;
        next = queue[i + 1 < length ? i + 1 : 0];
        jitter(launch, i);
        task_pages_ = 0;
        Program::dispatch(task.variant, [&](auto kind) { decltype(kind)::load(task, *this); });
      }
      ptx::flag_release(&shared_.steps_loaded, ++step_);
    }
    drain();
  }

  const Launch& launch;

 private:
  MPKC_DEVICE bool oldest_landed() { return ptx::mbarrier_try_wait(&shared_.full[oldest_.page], oldest_.parity); }
  MPKC_DEVICE void retire_oldest() { oldest_.advance(), --flying_; }

  // A block must not exit with copies into its shared memory under way. The watchdog may be gone by now.
  MPKC_DEVICE void drain() {
    const uint64_t start = ptx::now_ns();
    while (flying_ && ptx::now_ns() - start < launch.deadline_ns + 1000000000) {
      if (oldest_landed()) {
        retire_oldest();
      } else {
        ptx::spin();
      }
    }
  }

  Shared& shared_;
  RingCursor next_, oldest_;
  uint32_t flying_ = 0, task_pages_ = 0, step_ = 0;
  bool has_plan_ = false;
};

// For tasks that take no pages.
struct LoadsNothing {
  static MPKC_DEVICE void load(const Task&, Loader&) {}
};

}  // namespace mpkc
