// The manager's shared memory.
#pragma once

#include "device/math.cuh"
#include "device/serving.h"

namespace mpkc {

struct Desk {
  Record next;    // a copy of the request at the head of the inbox
  uint32_t bell;  // as last heard
  uint32_t over;  // the launch has ended, or a worker's deadline has passed
};

// By a whole warp. Every worker waits for the manager under its own deadline, so that bounds this wait too.
template <class Ready>
MPKC_DEVICE bool warp_wait(const Desk& desk, int lane, Ready ready) {
  bool in_time = true;
  while (lane == 0 && !ready() && (in_time = !ptx::flag_peek(&desk.over))) ptx::spin();
  ptx::sync_warp();
  return ptx::shuffle(in_time, 0);
}

}  // namespace mpkc
