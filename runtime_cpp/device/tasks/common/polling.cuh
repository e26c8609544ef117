// Polling is a dependency without an event: the consumer reads its input until it has been written.
//
// Until then a polled buffer has all its bits set, which is a NaN that no conversion gives. Such a wait orders that
// data alone; see mpkc/passes/tasks/lower_events.py.
#pragma once

#include "device/worker/compute.cuh"
#include "device/worker/loader.cuh"

namespace mpkc {

constexpr uint32_t kUnwritten = 0xFFFF, kUnwrittenFloat = 0xFFFFFFFF;

// Bits that are copied, rather than converted, could equal that NaN. Here it loses its sign.
MPKC_DEVICE uint32_t as_written(uint32_t pair) {
  return pair ^ (pair % 0x10000 == kUnwritten ? 0x8000u : 0) ^ (pair >> 16 == kUnwritten ? 0x80000000u : 0);
}

MPKC_DEVICE void store_polled_float(float* to, float value) {
  const uint32_t bits = ptx::bits_of(value);
  ptx::store_polled(reinterpret_cast<uint32_t*>(to), bits == kUnwrittenFloat ? bits >> 1 : bits);
}
// Gives a float32 the form that `load_when_written` expects of 16-bit elements.
MPKC_DEVICE uint32_t unwritten_if_float_is(uint32_t bits) { return bits == kUnwrittenFloat ? kUnwritten : 0; }

// `load` reads the thread's input, and returns the greatest of its elements' bits, in either half.
template <bool kPolls, class Load>
MPKC_DEVICE void load_when_written(Compute& self, Load load) {
  if constexpr (kPolls) {
    bool has_waited = false;
    wait_until(self.shared, [&] {
      const uint32_t top = load();
      const bool is_there = top % 0x10000 != kUnwritten && top >> 16 != kUnwritten;
      has_waited |= !is_there;
      return is_there;
    });
    if (is_traced(self.launch, self.step) && has_waited) stamp(self.launch, self.shared.task_index, &TaskTimes::ready);
  } else {
    load();
  }
}

// Makes the polled buffers unwritten again, while the step's token is chosen.
template <class Op>
struct Rearm : LoadsNothing {
  static MPKC_DEVICE void run(const Task& task, Compute& self) {
    self.await_inputs();
    MPKC_NO_UNROLL
    for (uint32_t i = task.tile * kComputeThreads + self.thread; i < self.launch.polled_pieces;
         i += Op::kTasks * kComputeThreads)
      ptx::in_global(self.launch.polled)[i] = {~0u, ~0u, ~0u, ~0u};
  }
};

}  // namespace mpkc
