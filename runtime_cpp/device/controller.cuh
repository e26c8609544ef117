// The controller: one warp that reads each step's plan, prefetches descriptors, polls events and signals
// them. The compute warps meanwhile fetch what the next task needs besides its inputs.
//
// Ordering. Producer: stores, done barrier, release add. Consumer: acquire load, gate barrier, loads.
#pragma once

#include "device/shared.cuh"

namespace mpkc {

class Controller {
 public:
  MPKC_DEVICE Controller(const Launch& launch, Shared& shared)
      : launch_(launch), shared_(shared), lane_(ptx::thread_index() % 32) {}

  MPKC_DEVICE void run(const Task* queue, uint32_t length) {
    uint32_t ahead = 0, slot = 0;
    const auto fetch_word = [&] {
      const uint32_t word = ptx::load(reinterpret_cast<const uint32_t*>(queue + ahead) + lane_);
      if (++ahead == length) ahead = 0;
      return word;
    };
    publish(0, fetch_word());
    uint32_t word = fetch_word();

    for (uint32_t step = 0; begin_step(step); ++step) {
      for (uint32_t i = 0; i < length; ++i, slot ^= 1) {
        const Task& task = shared_.tasks[slot];
        publish(slot ^ 1, word);
        word = fetch_word();
        uint32_t* const trigger = counter(task.trigger_event);
        if (lane_ == 0) {
          ptx::flag_set(&shared_.task_index, task.index);
          if (task.wait_event != kNone) wait_event(task.wait_event, task.wait_count, step);
        }
        ptx::sync_warp();
        ptx::barrier_arrive<kGateBarrier, kControlledThreads>();
        ptx::barrier_sync<kDoneBarrier, kControlledThreads>();
        jitter(launch_, i);
        if (lane_ == 0 && !ptx::flag_peek(&shared_.halted)) ptx::increment_release(trigger);
        ptx::sync_warp();
      }
    }
  }

 private:
  MPKC_DEVICE uint32_t* counter(uint32_t event) const { return launch_.counters + event * kCounterStride; }

  MPKC_DEVICE void publish(uint32_t slot, uint32_t word) {
    reinterpret_cast<uint32_t*>(&shared_.tasks[slot])[lane_] = word;
  }

  MPKC_DEVICE void wait_event(uint32_t event, uint32_t count, uint32_t step) {
    const uint32_t goal = (launch_.epoch + step + 1) * count;
    const uint32_t* const value = counter(event);
    // The signed difference stays right when the counter wraps around.
    wait_until(shared_, [&] { return int32_t(ptx::load_acquire(value) - goal) >= 0; });
  }

  // Waits for the previous step to end everywhere, and shares the new plan. False if it has no rows.
  MPKC_DEVICE bool begin_step(uint32_t step) {
    if (lane_ == 0) {
      ptx::flag_set(&shared_.task_index, kNone);
      if (step > 0) wait_event(launch_.end_event, launch_.end_count, step - 1);
      // A loader with nothing left to load for that step may still be reading its plan.
      wait_until(shared_, [&] { return ptx::flag_acquire(&shared_.steps_loaded) >= step; });
    }
    ptx::sync_warp();
    if (step == launch_.max_steps || ptx::flag_peek(&shared_.halted)) {
      if (lane_ == 0) shared_.plan.rows = 0;
    } else if (launch_.total_rows) {
      if (lane_ == 0) shared_.plan.rows = least(launch_.bucket_rows, launch_.total_rows - step * launch_.bucket_rows);
    } else {
      copy_plan();
    }
    ptx::sync_warp();
    const bool running = shared_.plan.rows > 0;
    if (lane_ == 0) {
      if (running) {
        ptx::flag_release(&shared_.steps_planned, step + 1);
      } else {
        ptx::flag_set(&shared_.halted, 1);
      }
    }
    ptx::sync_warp();
    ptx::barrier_sync<kGateBarrier, kControlledThreads>();
    return running;
  }

  MPKC_DEVICE void copy_plan() {
    constexpr int kWords = sizeof(StepPlan) / 4, kPerLane = (kWords + 31) / 32;
    const uint32_t* from = reinterpret_cast<const uint32_t*>(&launch_.state->plan);
    uint32_t words[kPerLane];
    MPKC_UNROLL
    for (int i = 0; i < kPerLane; ++i) words[i] = ptx::load(from + least(i * 32 + lane_, kWords - 1));
    MPKC_UNROLL
    for (int i = 0; i < kPerLane; ++i) {
      if (i * 32 + lane_ < kWords) reinterpret_cast<uint32_t*>(&shared_.plan)[i * 32 + lane_] = words[i];
    }
  }

  const Launch& launch_;
  Shared& shared_;
  const int lane_;
};

}  // namespace mpkc
