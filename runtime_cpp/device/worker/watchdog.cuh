// The watchdog is one thread that gives every wait in its worker a deadline, so that no hot loop reads a clock.
#pragma once

#include "device/worker/smem.cuh"

namespace mpkc {

// Halts the worker when it has stayed at one task for the whole deadline. A stuck task stalls all that
// follow it, so every worker reports and the earliest task is kept: that one is the cause.
MPKC_DEVICE void run_watchdog(const Launch& launch, Shared& shared) {
  uint64_t place = 0, since = ptx::now_ns();
  while (!ptx::flag_peek(&shared.halted)) {
    ptx::sleep_ns(2000);
    const uint64_t now = ptx::now_ns();
    const uint64_t current = uint64_t(ptx::flag_peek(&shared.steps_planned)) << 32 | ptx::flag_peek(&shared.task_index);
    if (launch.ranks.count > 1 && ptx::load_acquire(&launch.signals->fault)) {
      ptx::flag_set(&shared.halted, 1);  // The host may have seen another rank fail.
    }
    if (current != place) {
      place = current;
      since = now;
    } else if (int64_t(now - since) > int64_t(launch.deadline_ns)) {
      ptx::atomic_max(&launch.signals->fault, ~place);
      if (launch.failed) ptx::host_store(launch.failed, 1);
      ptx::flag_set(&shared.halted, 1);
    }
  }
}

}  // namespace mpkc
