// This file has the manager's shared memory, and its waits.
#pragma once

#include "abi/serving.h"
#include "device/worker/smem.cuh"

namespace mpkc {

struct ManagerSmem {
  Record next;        // This is a copy of the request at the head of the inbox.
  uint32_t doorbell;  // The listener copies Mailbox::doorbell here.
  uint32_t over;      // This is set once the launch has ended or a worker's deadline has passed.
};

// A whole warp calls this, and gets false if the launch ends first. Every worker waits for the manager under a
// deadline, which bounds this wait too.
template <class Ready>
MPKC_DEVICE bool warp_wait(const ManagerSmem& smem, int lane, Ready ready) {
  bool in_time = true;
  while (lane == 0 && !ready() && (in_time = !ptx::flag_peek(&smem.over))) ptx::spin();
  ptx::sync_warp();
  return ptx::shuffle(in_time, 0);
}

// Waits for the end of a decoder's step. A worker without tasks doesn't trigger the end event, so this also waits until
// every worker has read the plan.
MPKC_DEVICE bool await_end(const Launch& launch, const ManagerSmem& smem, int lane, uint32_t step, uint32_t graph,
                           uint32_t epoch) {
  const uint32_t readers = (step + 1) * launch.workers;
  const uint32_t event = launch.graphs[graph].end_event, count = launch.graphs[graph].end_count;
  return warp_wait(smem, lane, [&] { return ptx::load_acquire(&launch.signals->plans_read) == readers; }) &&
         warp_wait(smem, lane, [&] { return has_fired(launch, event, count, epoch); });
}

}  // namespace mpkc
