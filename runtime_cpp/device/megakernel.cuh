// The persistent kernel. Each block is a worker that runs its queue of tasks once a step.
#pragma once

#include "device/compute.cuh"
#include "device/controller.cuh"
#include "device/loader.cuh"
#include "device/watchdog.cuh"

namespace mpkc {

// `Program::dispatch(variant, visit)` calls `visit` with a value of that variant's task type. A task type
// has `load(task, loader)`, which fills its pages, and `run(task, compute)`.
template <class Program>
MPKC_KERNEL(kThreads)
void megakernel(const MPKC_GRID_CONSTANT Launch launch) {
  Shared& shared = *static_cast<Shared*>(ptx::shared_memory());
  const int thread = ptx::thread_index();
  const uint32_t first = launch.queue_start[ptx::block_index()];
  const uint32_t length = launch.queue_start[ptx::block_index() + 1] - first;
  if (length == 0) return;

  if (thread == 0) {
    for (int page = 0; page < kRingPages; ++page) {
      ptx::mbarrier_init(&shared.full[page], 1);
      ptx::mbarrier_init(&shared.empty[page], kComputeWarps);
    }
    shared.steps_planned = shared.steps_loaded = shared.halted = 0;
    shared.task_index = kNone;
    ptx::fence_proxy_async();
  }
  ptx::sync_warp();
  ptx::barrier_sync<kStartBarrier, kThreads>();

  // 384 threads start with 168 registers each. The helpers hand theirs to the compute warps.
  if (thread < kComputeThreads) {
    ptx::grow_registers<224>();
    Compute(launch, shared).run<Program>(length);
  } else {
    ptx::shrink_registers<56>();
    if (thread < kComputeThreads + 32) {
      Controller(launch, shared).run(launch.tasks + first, length);
    } else if (thread == kComputeThreads + 32) {
      Loader(launch, shared).run<Program>(launch.tasks + first, length);
    } else if (thread == kComputeThreads + 64) {
      run_watchdog(launch, shared);
    }
  }
}

template <class Program>
Kernel kernel_of() {
  return {megakernel<Program>, sizeof(Shared), Program::kVariants};
}

}  // namespace mpkc
