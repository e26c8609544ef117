// Tracing records when the tasks of one step wait, load and compute, if the launch asks for that.
#pragma once

#include "abi/launch.h"
#include "device/arch/ptx.cuh"

namespace mpkc {

MPKC_DEVICE bool is_traced(const Launch& launch, uint32_t step) {
  return __builtin_expect(step + 1 == launch.trace_step, 0);
}

// If several threads stamp one moment, the latest time stays.
MPKC_DEVICE void stamp(const Launch& launch, uint32_t task, uint64_t TaskTimes::* moment) {
  ptx::atomic_max(&(launch.trace[task].*moment), ptx::now_ns());
}

}  // namespace mpkc
