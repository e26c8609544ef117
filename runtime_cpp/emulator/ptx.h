// device/ptx.cuh for the CPU. Threads are fibers that switch only inside these functions.
#pragma once

#include <cmath>

#include "emulator/halves.h"

#define MPKC_DEVICE inline
#define MPKC_KERNEL(threads)
#define MPKC_GRID_CONSTANT
#define MPKC_UNROLL
#define MPKC_NO_UNROLL

namespace mpkc::emulator {
void barrier(int id, int threads, bool wait);
}

namespace mpkc::ptx {

int thread_index();
int block_index();
void* shared_memory();

template <int kCount>
void grow_registers() {}
template <int kCount>
void shrink_registers() {}

uint64_t now_ns();
void sleep_ns(uint32_t ns);
void spin();

void sync_warp();
uint32_t shuffle_xor(uint32_t value, int mask);

template <int kId, int kCount>
void barrier_sync() {
  emulator::barrier(kId, kCount, true);
}
template <int kId, int kCount>
void barrier_arrive() {
  emulator::barrier(kId, kCount, false);
}

void mbarrier_init(uint64_t* barrier, uint32_t count);
void mbarrier_arrive(uint64_t* barrier);
bool mbarrier_try_wait(uint64_t* barrier, uint32_t parity);
void bulk_copy(void* to, const void* from, uint32_t bytes, uint64_t* barrier);
inline void fence_proxy_async() {}
inline void fence_proxy_async_shared() {}

inline uint32_t load_acquire(const uint32_t* p) { return *p; }
void increment_release(uint32_t* p);
inline void atomic_min(uint64_t* p, uint64_t value) { *p = value < *p ? value : *p; }
template <class T>
T load(const T* p) {
  return *p;
}

inline uint32_t flag_peek(const uint32_t* flag) { return *flag; }
inline uint32_t flag_acquire(const uint32_t* flag) { return *flag; }
void flag_set(uint32_t* flag, uint32_t value);
inline void flag_release(uint32_t* flag, uint32_t value) { flag_set(flag, value); }

Words4 load_matrices(const void* row);
Words4 load_matrices_transposed(const void* row);
void mma(Bf16, float (&c)[4], Words4 a, uint32_t b0, uint32_t b1);
void mma(Fp16, float (&c)[4], Words4 a, uint32_t b0, uint32_t b1);

inline float exp2(float x) { return std::exp2(x); }
inline float reciprocal(float x) { return 1.0f / x; }
inline float rsqrt(float x) { return 1.0f / std::sqrt(x); }

}  // namespace mpkc::ptx
