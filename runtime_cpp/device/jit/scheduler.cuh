// A scheduler is one warp that hands the just-in-time tasks of fired events to its workers, one per lane.
#pragma once

#include "device/jit/queues.cuh"
#include "device/manager/smem.cuh"

namespace mpkc {

MPKC_DEVICE void run_scheduler(const Launch& launch, const ManagerSmem& smem, uint32_t scheduler, int lane) {
  const uint32_t worker = lane * launch.schedulers + scheduler;
  const bool has_worker = worker < launch.workers;
  WorkerQueue& queue = launch.jit->workers[has_worker ? worker : 0];
  uint32_t turn = 0, handed = 0;
  Released pending = {0, 0};
  while (!ptx::ballot(ptx::flag_peek(&smem.over))) {
    const uint32_t backlog = has_worker ? handed - ptx::load_relaxed(&queue.done) : kWorkerQueueDepth;
    if (pending.count == 0) {
      if (lane == 0) pending = event_in(launch, scheduler, turn);
      ptx::sync_warp();
      pending = {ptx::shuffle(pending.first, 0), ptx::shuffle(pending.count, 0)};
      turn += pending.count > 0;
    }
    // Each of the least busy workers gets one task.
    const uint32_t lightest = ptx::reduce_min(backlog);
    const bool takes = backlog == lightest && backlog < kWorkerQueueDepth;
    const uint32_t takers = ptx::ballot(takes), rank = ptx::count_bits(takers & ((1u << lane) - 1));
    if (takes && rank < pending.count) assign_task(queue, handed++, pending.first + rank * launch.schedulers);
    const uint32_t given = min<uint32_t>(ptx::count_bits(takers), pending.count);
    pending.first += given * launch.schedulers;
    pending.count -= given;
    if (given == 0) ptx::spin();
  }
}

}  // namespace mpkc
