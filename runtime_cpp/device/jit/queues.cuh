// Just-in-time tasks pass through circular queues. An entry holds its turn, so one load tells whether it has arrived.
#pragma once

#include "abi/launch.h"
#include "device/math.cuh"

namespace mpkc {

// Task i belongs to scheduler i % schedulers. These are one scheduler's tasks of an event.
struct Released {
  uint32_t first, count;
};

MPKC_DEVICE uint64_t* scheduler_entry(const Launch& launch, uint32_t scheduler, uint32_t turn) {
  uint64_t* entries = reinterpret_cast<uint64_t*>(launch.jit + 1);
  return entries + scheduler * launch.scheduler_capacity + (turn & (launch.scheduler_capacity - 1));
}
// The capacity is a power of two, and holds a whole step's events.
MPKC_DEVICE uint64_t lap_of(const Launch& launch, uint32_t turn) { return 1 + !!(turn & launch.scheduler_capacity); }

// A whole warp calls this, to tell each scheduler that has a part in the event.
MPKC_DEVICE void announce(const Launch& launch, const JitEvent& event, uint32_t lane) {
  if (lane < min(event.tasks, launch.schedulers)) {
    const uint32_t first = event.first + lane, scheduler = first % launch.schedulers;
    const uint64_t count = (event.tasks - lane + launch.schedulers - 1) / launch.schedulers;
    const uint32_t turn = ptx::increment_relaxed(launch.jit->scheduler_tails[scheduler]) - 1;
    ptx::store_release(scheduler_entry(launch, scheduler, turn), lap_of(launch, turn) << 60 | count << 32 | first);
  }
  ptx::sync_warp();
}

// Returns a count of 0 while the turn hasn't come.
MPKC_DEVICE Released event_in(const Launch& launch, uint32_t scheduler, uint32_t turn) {
  const uint64_t entry = ptx::load_acquire(scheduler_entry(launch, scheduler, turn));
  return {uint32_t(entry), entry >> 60 == lap_of(launch, turn) ? uint32_t(entry << 4 >> 36) : 0};
}

MPKC_DEVICE void assign_task(WorkerQueue& queue, uint32_t turn, uint32_t task) {
  ptx::store_release(&queue.entries[turn % kWorkerQueueDepth], uint64_t(turn + 1) << 32 | task);
}

MPKC_DEVICE uint32_t task_in(const WorkerQueue& queue, uint32_t turn) {
  const uint64_t entry = ptx::load_acquire(&queue.entries[turn % kWorkerQueueDepth]);
  return entry >> 32 == turn + 1 ? uint32_t(entry) : kNone;
}

}  // namespace mpkc
