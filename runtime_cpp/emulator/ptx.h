// This is device/arch/ptx.cuh for the CPU. Threads are fibers that switch only inside these functions.
#pragma once

#include <algorithm>
#include <cmath>
#include <type_traits>

#include "emulator/halves.h"

#define MPKC_DEVICE inline
#define MPKC_INLINE
#define MPKC_KERNEL(threads)
#define MPKC_GRID_CONSTANT

namespace mpkc::emulator {
// `site` is the source line at which all threads must wait, or 0.
void barrier(int id, int threads, bool wait, int site = 0);
// Wakes whoever polls global memory.
void signal();

// A wgmma takes effect only at the wait for its group, so that an early use of its sums or its stage shows.
struct Wgmma {
  float (*sums)[4];
  Words4 a;
  uint64_t descriptor;
  int width;  // A width of 0 marks a commit.
  bool is_fp16, transposed, accumulates;
};
void start_wgmma(const Wgmma& wgmma);
void finish_wgmmas(int pending_groups);

// A misaligned access would fault on the GPU, but go unnoticed on a CPU.
[[noreturn]] void report_misalignment(int bytes, const char* instruction);
inline void require_alignment(uintptr_t value, int bytes, const char* instruction) {
  if (value % bytes) report_misalignment(bytes, instruction);
}
}  // namespace mpkc::emulator

namespace mpkc::ptx {

int thread_index();
inline bool never() { return false; }
int block_index();
void* shared_memory();
uint32_t shared_address(const void* p);

template <int kCount>
void grow_registers() {}
template <int kCount>
void shrink_registers() {}

uint64_t now_ns();
inline uint32_t cycles() { return now_ns(); }
void sleep_ns(uint32_t ns);
void spin();

void sync_warp();
uint32_t shuffle(uint32_t value, int lane);
inline uint32_t shuffle_xor(uint32_t value, int mask) { return shuffle(value, thread_index() % 32 ^ mask); }
inline bool elect() { return thread_index() % 32 == 0; }
uint32_t ballot(bool vote);
uint32_t reduce_add(uint32_t value);
uint32_t reduce_min(uint32_t value);
inline int count_bits(uint32_t bits) { return __builtin_popcount(bits); }
inline int lowest_bit(uint32_t bits) { return __builtin_ffs(bits) - 1; }

template <int kId, int kCount>
void barrier_sync(int line = __builtin_LINE()) {
  emulator::barrier(kId, kCount, true, line);
}
template <int kFirstId>
void warpgroup_sync(int warpgroup, int line = __builtin_LINE()) {
  emulator::barrier(kFirstId + warpgroup, 128, true, line);
}
template <int kId, int kCount>
void barrier_meet() {
  emulator::barrier(kId, kCount, true);
}
template <int kId, int kCount>
void barrier_arrive() {
  emulator::barrier(kId, kCount, false);
}

void mbarrier_init(uint64_t* barrier, uint32_t count);
inline void mbarrier_invalidate(uint64_t* barrier) { *barrier = ~0ull; }
void mbarrier_arrive(uint64_t* barrier);
bool mbarrier_try_wait(uint64_t* barrier, uint32_t parity);
void copy_pieces(void* to, uint32_t to_stride, const void* from, uint32_t from_stride, uint32_t bytes, uint32_t pieces,
                 uint64_t* barrier);
inline void bulk_copy(void* to, const void* from, uint32_t bytes, uint64_t* barrier) {
  copy_pieces(to, 0, from, 0, bytes, 1, barrier);
}
template <int kMax, bool kStreamed>
void bulk_gather(void* to, const CopyPieces& pieces, uint64_t* barrier) {
  copy_pieces(static_cast<uint8_t*>(to) + pieces.to_offset, pieces.to_stride, pieces.from, pieces.from_stride,
              pieces.bytes, std::clamp(pieces.count, 0, kMax), barrier);
}
// It touches the last byte, so that ASan checks the range.
inline void prefetch(const void* from, uint32_t bytes) {
  emulator::require_alignment(reinterpret_cast<uintptr_t>(from) | bytes, 16, "cp.async.bulk.prefetch");
  static_cast<void>(static_cast<const volatile char*>(from)[bytes - 1]);
}
void copy_async(void* to, const void* from);
void arrive_after_copies(uint64_t* barrier);
inline void fence_proxy_async() {}
inline void fence_proxy_async_global() {}
inline void fence_proxy_async_shared() {}

template <class T>
T* in_global(T* p) {
  emulator::require_alignment(reinterpret_cast<uintptr_t>(p), sizeof(T), "a load");
  return p;
}
template <class T>
T load(const T* p) {
  emulator::require_alignment(reinterpret_cast<uintptr_t>(p), sizeof(T), "a load");
  return *p;
}
template <class T>
T load_acquire(const T* p) {
  return *p;
}
inline uint32_t load_relaxed(const uint32_t* p) { return *p; }
inline void store_relaxed(uint32_t* p, uint32_t value) { *p = value, emulator::signal(); }
inline void store_release(uint64_t* p, uint64_t value) { *p = value, emulator::signal(); }
inline uint32_t increment_relaxed(uint32_t* p) { return emulator::signal(), ++*p; }
inline uint32_t increment_acquire_release(uint32_t* p) { return increment_relaxed(p); }
inline void count_relaxed(uint32_t* p, uint32_t amount = 1) { *p += amount, emulator::signal(); }
inline void increment_release(uint32_t* p) { increment_relaxed(p); }
inline uint32_t take_number(uint32_t* p) { return (*p)++; }
inline void atomic_max(uint64_t* p, uint64_t value) { *p = value > *p ? value : *p; }

// A thread that polls data wakes when nothing else can run.
template <class T>
T load_polled(const T* p) {
  return load(p);
}
template <class T>
void store_polled(T* p, T value) {
  *in_global(p) = value;
}
inline uint32_t max_of_halves(uint32_t a, uint32_t b) {
  return (std::max(a, b) & ~0xFFFFu) | std::max(a & 0xFFFF, b & 0xFFFF);
}

// These are real atomics, because the host's threads run concurrently.
inline uint32_t host_load(const void* p) { return __atomic_load_n(static_cast<const uint32_t*>(p), __ATOMIC_RELAXED); }
inline uint32_t host_acquire(const void* p) {
  return __atomic_load_n(static_cast<const uint32_t*>(p), __ATOMIC_ACQUIRE);
}
inline void host_store(void* p, uint32_t value) {
  __atomic_store_n(static_cast<uint32_t*>(p), value, __ATOMIC_RELAXED);
}
inline void host_release(void* p, uint32_t value) {
  __atomic_store_n(static_cast<uint32_t*>(p), value, __ATOMIC_RELEASE);
}
inline void host_store_64(uint64_t* p, uint64_t value) { __atomic_store_n(p, value, __ATOMIC_RELAXED); }

// These are real atomics, because the other ranks run concurrently.
inline uint64_t peer_acquire(const uint64_t* p) { return __atomic_load_n(p, __ATOMIC_ACQUIRE); }
inline void peer_release(uint64_t* p, uint64_t value) { __atomic_store_n(p, value, __ATOMIC_RELEASE); }

inline uint32_t shared_add(uint32_t* p, uint32_t value) { return (*p += value) - value; }
inline uint32_t flag_peek(const uint32_t* flag) { return *flag; }
inline uint32_t flag_acquire(const uint32_t* flag) { return *flag; }
void flag_set(uint32_t* flag, uint32_t value);
inline void flag_release(uint32_t* flag, uint32_t value) { flag_set(flag, value); }

Words4 load_matrices(const void* row);
Words4 load_matrices_transposed(const void* row);
void mma(Bf16, float (&c)[4], Words4 a, uint32_t b0, uint32_t b1);
void mma(Fp16, float (&c)[4], Words4 a, uint32_t b0, uint32_t b1);

template <class T>
void pin(T&) {}
inline void wgmma_fence() {}
inline void wgmma_commit() { emulator::start_wgmma({}); }
template <int kPending>
void wgmma_wait() {
  emulator::finish_wgmmas(kPending);
}
template <int kN, bool kTransposed, bool kAccumulates, class T>
void wgmma(T, float (*c)[4], Words4 a, uint64_t b) {
  emulator::start_wgmma({c, a, b, kN, std::is_same_v<T, Fp16>, kTransposed, kAccumulates});
}

inline uint32_t and_or(uint32_t a, uint32_t b, uint32_t c) { return (a & b) | c; }
inline float exp2(float x) { return std::exp2(x); }
inline float log2(float x) { return std::log2(x); }
inline float reciprocal(float x) { return 1.0f / x; }
inline float multiply(float a, float b) { return a * b; }
inline float rsqrt(float x) { return 1.0f / std::sqrt(x); }

}  // namespace mpkc::ptx
