// This file has every instruction, atomic and fence that plain C++ can't express. The emulator implements the same
// functions in emulator/ptx.h. No other device code differs between the two, except two helpers in packed.h.
#pragma once

#include "abi/layout.h"

namespace mpkc {
struct Bf16 {};
struct Fp16 {};

// These are `count` pieces of `bytes` each, on their way from global memory to a stage of the ring.
struct CopyPieces {
  const uint8_t* from;
  uint32_t bytes;
  int32_t count;
  uint32_t from_stride, to_stride;
  uint32_t to_offset;  // The first piece lands this far into the stage.
};
}  // namespace mpkc

#ifndef __CUDACC__
#include "emulator/ptx.h"
#else

#include <cuda_bf16.h>
#include <cuda_fp16.h>

#define MPKC_DEVICE __device__ __forceinline__
// This marks a lambda that may be large. A call would serialise every wgmma of the kernel.
#define MPKC_INLINE __attribute__((always_inline))
#define MPKC_KERNEL(threads) __global__ __launch_bounds__(threads, 1)
#define MPKC_GRID_CONSTANT __grid_constant__

namespace mpkc::ptx {

#if __CUDA_ARCH__ >= 900
constexpr bool kSinceHopper = true;
#else
constexpr bool kSinceHopper = false;
#endif
// TMA bulk copies stay within their block, and on sm_120 the instruction says so.
#if __CUDA_ARCH__ >= 1200
#define MPKC_BULK_COPY "cp.async.bulk.shared::cta.global.mbarrier::complete_tx::bytes"
#else
#define MPKC_BULK_COPY "cp.async.bulk.shared::cluster.global.mbarrier::complete_tx::bytes"
#endif

// Each call reads the index anew. Otherwise the compiler keeps all tasks' addresses live at once, and spills.
MPKC_DEVICE int thread_index() {
  int index;
  asm volatile("mov.u32 %0, %%tid.x;" : "=r"(index));
  __builtin_assume(index >= 0 && index < 1024);
  return index;
}
// Returns false, which only ptxas finds out. A `goto` under it gives the loop over all tasks a second entry, so that
// nvcc's optimiser sees no loop there. Otherwise it would analyse that whole loop again after each small one that it
// unrolls, and take twice as long.
MPKC_DEVICE bool never() {
  uint32_t zero;
  asm("mov.u32 %0, 0;" : "=r"(zero));
  return zero;
}
MPKC_DEVICE int block_index() { return blockIdx.x; }
MPKC_DEVICE void* shared_memory() {
  extern __shared__ __align__(1024) uint8_t dynamic_shared[];  // wgmma needs this alignment.
  return dynamic_shared;
}
MPKC_DEVICE uint32_t shared_address(const void* p) { return __cvta_generic_to_shared(p); }

template <int kCount>
MPKC_DEVICE void grow_registers() {
  if constexpr (kSinceHopper) asm volatile("setmaxnreg.inc.sync.aligned.u32 %0;" ::"n"(kCount));
}
template <int kCount>
MPKC_DEVICE void shrink_registers() {
  if constexpr (kSinceHopper) asm volatile("setmaxnreg.dec.sync.aligned.u32 %0;" ::"n"(kCount));
}

// ---- Time ----

MPKC_DEVICE uint64_t now_ns() {
  uint64_t time;
  asm volatile("mov.u64 %0, %%globaltimer;" : "=l"(time));
  return time;
}
MPKC_DEVICE uint32_t cycles() {
  uint32_t count;
  asm volatile("mov.u32 %0, %%clock;" : "=r"(count));
  return count;
}
MPKC_DEVICE void sleep_ns(uint32_t ns) { __nanosleep(ns); }
// Marks one turn of a polling loop, where the emulator runs other threads.
MPKC_DEVICE void spin() {}

// ---- Warps and barriers ----

MPKC_DEVICE void sync_warp() { __syncwarp(); }
// Returns true in one lane of a whole warp. Unlike a test of the lane, it lets the compiler issue that lane's copies
// directly.
MPKC_DEVICE bool elect() {
  if constexpr (!kSinceHopper) return thread_index() % 32 == 0;
  uint32_t chosen;
  asm volatile("{ .reg .pred p; elect.sync _|p, 0xFFFFFFFF; selp.u32 %0, 1, 0, p; }" : "=r"(chosen));
  return chosen;
}
MPKC_DEVICE uint32_t shuffle_xor(uint32_t value, int mask) { return __shfl_xor_sync(~0u, value, mask); }
MPKC_DEVICE uint32_t shuffle(uint32_t value, int lane) { return __shfl_sync(~0u, value, lane); }
MPKC_DEVICE uint32_t ballot(bool vote) { return __ballot_sync(~0u, vote); }
MPKC_DEVICE uint32_t reduce_add(uint32_t value) { return __reduce_add_sync(~0u, value); }
MPKC_DEVICE uint32_t reduce_min(uint32_t value) { return __reduce_min_sync(~0u, value); }
MPKC_DEVICE int count_bits(uint32_t bits) { return __popc(bits); }
MPKC_DEVICE int lowest_bit(uint32_t bits) { return __ffs(bits) - 1; }

// All threads that wait here together must have come through the same call site.
template <int kId, int kCount>
MPKC_DEVICE void barrier_sync() {
  asm volatile("bar.sync %0, %1;" ::"n"(kId), "n"(kCount) : "memory");
}
// The same holds here. Each of two warpgroups has a barrier of its own, from kFirstId on.
template <int kFirstId>
MPKC_DEVICE void warpgroup_sync(int warpgroup) {
  asm volatile("bar.sync %0, 128;" ::"r"(kFirstId + warpgroup) : "memory");
}
// This barrier is for warps that wait for each other in different code. It costs registers.
template <int kId, int kCount>
MPKC_DEVICE void barrier_meet() {
  asm volatile("barrier.sync %0, %1;" ::"n"(kId), "n"(kCount) : "memory");
}
template <int kId, int kCount>
MPKC_DEVICE void barrier_arrive() {
  asm volatile("bar.arrive %0, %1;" ::"n"(kId), "n"(kCount) : "memory");
}

// ---- TMA bulk copies ----

MPKC_DEVICE void mbarrier_init(uint64_t* barrier, uint32_t count) {
  asm volatile("mbarrier.init.shared::cta.b64 [%0], %1;" ::"r"(shared_address(barrier)), "r"(count) : "memory");
}
MPKC_DEVICE void mbarrier_invalidate(uint64_t* barrier) {
  asm volatile("mbarrier.inval.shared::cta.b64 [%0];" ::"r"(shared_address(barrier)) : "memory");
}
MPKC_DEVICE void mbarrier_arrive(uint64_t* barrier) {
  asm volatile("mbarrier.arrive.shared::cta.b64 _, [%0];" ::"r"(shared_address(barrier)) : "memory");
}
// Returns true once the phase of this parity has completed. It may block for a short while first.
MPKC_DEVICE bool mbarrier_try_wait(uint64_t* barrier, uint32_t parity) {
  uint32_t done;
  if constexpr (kSinceHopper) {
    asm volatile("{ .reg .pred p; mbarrier.try_wait.parity.shared::cta.b64 p, [%1], %2; selp.u32 %0, 1, 0, p; }"
                 : "=r"(done)
                 : "r"(shared_address(barrier)), "r"(parity)
                 : "memory");
  } else {
    // For a parity in a register, ptxas 13.0 keeps another register at each call, through the whole kernel.
    asm volatile(
        "{ .reg .pred odd, p, q; setp.ne.u32 odd, %2, 0;"
        "mbarrier.test_wait.parity.shared::cta.b64 p, [%1], 0;"
        "mbarrier.test_wait.parity.shared::cta.b64 q, [%1], 1;"
        "and.pred p, p, !odd; and.pred q, q, odd; or.pred p, p, q; selp.u32 %0, 1, 0, p; }"
        : "=r"(done)
        : "r"(shared_address(barrier)), "r"(parity)
        : "memory");
  }
  return done;
}
// Streamed data is read once a step, so it is evicted from L2 first and activations stay.
MPKC_DEVICE uint64_t streaming_policy() {
  uint64_t policy;
  asm("createpolicy.fractional.L2::evict_first.b64 %0, 1.0;" : "=l"(policy));
  return policy;
}
template <bool kStreamed>
MPKC_DEVICE void start_copy(uint32_t to, const void* from, uint32_t bytes, uint32_t barrier) {
  if constexpr (kStreamed) {
    asm volatile(MPKC_BULK_COPY ".L2::cache_hint [%0], [%1], %2, [%3], %4;" ::"r"(to), "l"(from), "r"(bytes),
                 "r"(barrier), "l"(streaming_policy())
                 : "memory");
  } else {
    asm volatile(MPKC_BULK_COPY " [%0], [%1], %2, [%3];" ::"r"(to), "l"(from), "r"(bytes), "r"(barrier) : "memory");
  }
}
// Arrives on `barrier`, whose phase then completes when the bytes have landed.
MPKC_DEVICE void bulk_copy(void* to, const void* from, uint32_t bytes, uint64_t* barrier) {
  asm volatile("mbarrier.arrive.expect_tx.shared::cta.b64 _, [%0], %1;" ::"r"(shared_address(barrier)), "r"(bytes)
               : "memory");
  start_copy<true>(shared_address(to), from, bytes, shared_address(barrier));
}
// Copies min(pieces.count, kMax) pieces. Unless they are kStreamed, other workers read them too, and they stay in L2.
// Don't clamp the count first: ptxas 13.0 folds the clamp into the test, which then misfires.
template <int kMax, bool kStreamed>
MPKC_DEVICE void bulk_gather(void* to, const CopyPieces& pieces, uint64_t* barrier) {
  const uint32_t signal = shared_address(barrier), target = shared_address(to) + pieces.to_offset;
  const auto expect = [&](uint32_t total) {
    asm volatile("mbarrier.arrive.expect_tx.shared::cta.b64 _, [%0], %1;" ::"r"(signal), "r"(total) : "memory");
  };
  const auto copy = [&](uint32_t piece) {
    start_copy<kStreamed>(target + piece * pieces.to_stride, pieces.from + uint64_t(piece) * pieces.from_stride,
                          pieces.bytes, signal);
  };
  if (pieces.count >= kMax) {
    expect(pieces.bytes * kMax);
    MPKC_UNROLL
    for (int piece = 0; piece < kMax; ++piece) copy(piece);
  } else {
    expect(pieces.count > 0 ? pieces.bytes * pieces.count : 0);
    MPKC_NO_UNROLL
    for (int piece = 0; piece < pieces.count; ++piece) copy(piece);
  }
}
// Prefetches into L2.
MPKC_DEVICE void prefetch(const void* from, uint32_t bytes) {
  asm volatile("cp.async.bulk.prefetch.L2.global [%0], %1;" ::"l"(from), "r"(bytes) : "memory");
}
// Orders ordinary accesses before it with TMA bulk copies after it.
MPKC_DEVICE void fence_proxy_async() {
  if constexpr (kSinceHopper) asm volatile("fence.proxy.async;" ::: "memory");
}
// These fences order one kind of memory alone, which costs less.
MPKC_DEVICE void fence_proxy_async_global() {
  if constexpr (kSinceHopper) asm volatile("fence.proxy.async.global;" ::: "memory");
}
MPKC_DEVICE void fence_proxy_async_shared() {
  if constexpr (kSinceHopper) asm volatile("fence.proxy.async.shared::cta;" ::: "memory");
}

// ---- Copies before Hopper ----

// Copies 16 bytes from L2.
MPKC_DEVICE void copy_async(void* to, const void* from) {
  asm volatile("cp.async.cg.shared.global [%0], [%1], 16;" ::"r"(shared_address(to)), "l"(from) : "memory");
}
// The thread's arrival happens once its copies have landed.
MPKC_DEVICE void arrive_after_copies(uint64_t* barrier) {
  asm volatile("cp.async.mbarrier.arrive.noinc.shared::cta.b64 [%0];" ::"r"(shared_address(barrier)) : "memory");
}

// ---- Global memory ----

MPKC_DEVICE uint32_t load_acquire(const uint32_t* p) {
  uint32_t value;
  asm volatile("ld.acquire.gpu.global.u32 %0, [%1];" : "=r"(value) : "l"(p) : "memory");
  return value;
}
MPKC_DEVICE uint64_t load_acquire(const uint64_t* p) {
  uint64_t value;
  asm volatile("ld.acquire.gpu.global.u64 %0, [%1];" : "=l"(value) : "l"(p) : "memory");
  return value;
}
MPKC_DEVICE uint32_t load_relaxed(const uint32_t* p) {
  uint32_t value;
  asm volatile("ld.relaxed.gpu.global.u32 %0, [%1];" : "=r"(value) : "l"(p) : "memory");
  return value;
}
MPKC_DEVICE void store_relaxed(uint32_t* p, uint32_t value) {
  asm volatile("st.relaxed.gpu.global.u32 [%0], %1;" ::"l"(p), "r"(value) : "memory");
}
MPKC_DEVICE void store_release(uint64_t* p, uint64_t value) {
  asm volatile("st.release.gpu.global.u64 [%0], %1;" ::"l"(p), "l"(value) : "memory");
}
MPKC_DEVICE void count_relaxed(uint32_t* p, uint32_t amount = 1) {
  asm volatile("red.relaxed.gpu.global.add.u32 [%0], %1;" ::"l"(p), "r"(amount) : "memory");
}
// These two return the new count.
MPKC_DEVICE uint32_t increment_relaxed(uint32_t* p) {
  uint32_t before;
  asm volatile("atom.relaxed.gpu.global.add.u32 %0, [%1], 1;" : "=r"(before) : "l"(p) : "memory");
  return before + 1;
}
MPKC_DEVICE uint32_t increment_acquire_release(uint32_t* p) {
  uint32_t before;
  asm volatile("atom.acq_rel.gpu.global.add.u32 %0, [%1], 1;" : "=r"(before) : "l"(p) : "memory");
  return before + 1;
}
MPKC_DEVICE void increment_release(uint32_t* p) {
  asm volatile("red.release.gpu.global.add.u32 [%0], 1;" ::"l"(p) : "memory");
}
// Returns the count before the increment. Only the jobs that run at load use it.
MPKC_DEVICE uint32_t take_number(uint32_t* p) { return atomicAdd(p, 1); }
MPKC_DEVICE void atomic_max(uint64_t* p, uint64_t value) {
  asm volatile("red.relaxed.gpu.global.max.u64 [%0], %1;" ::"l"(p), "l"(value) : "memory");
}
template <class T>
MPKC_DEVICE T* in_global(T* p) {
  __builtin_assume(__isGlobal(p));
  return p;
}
// Loads from L2. The compiler doesn't move the load, so one placed before a wait is a prefetch.
MPKC_DEVICE uint16_t load(const uint16_t* p) {
  uint16_t value;
  asm volatile("ld.global.cg.u16 %0, [%1];" : "=h"(value) : "l"(p) : "memory");
  return value;
}
MPKC_DEVICE uint32_t load(const uint32_t* p) {
  uint32_t value;
  asm volatile("ld.global.cg.u32 %0, [%1];" : "=r"(value) : "l"(p) : "memory");
  return value;
}
MPKC_DEVICE Words2 load(const Words2* p) {
  Words2 value;
  asm volatile("ld.global.cg.v2.u32 {%0, %1}, [%2];" : "=r"(value.x), "=r"(value.y) : "l"(p) : "memory");
  return value;
}
MPKC_DEVICE Words4 load(const Words4* p) {
  Words4 value;
  asm volatile("ld.global.cg.v4.u32 {%0, %1, %2, %3}, [%4];"
               : "=r"(value.x), "=r"(value.y), "=r"(value.z), "=r"(value.w)
               : "l"(p)
               : "memory");
  return value;
}

// ---- Data that is polled ----

MPKC_DEVICE uint16_t load_polled(const uint16_t* p) {
  uint16_t value;
  asm volatile("ld.relaxed.gpu.global.u16 %0, [%1];" : "=h"(value) : "l"(p) : "memory");
  return value;
}
MPKC_DEVICE uint32_t load_polled(const uint32_t* p) { return load_relaxed(p); }
MPKC_DEVICE Words2 load_polled(const Words2* p) {
  Words2 value;
  asm volatile("ld.relaxed.gpu.global.v2.u32 {%0, %1}, [%2];" : "=r"(value.x), "=r"(value.y) : "l"(p) : "memory");
  return value;
}
MPKC_DEVICE Words4 load_polled(const Words4* p) {
  Words4 value;
  asm volatile("ld.relaxed.gpu.global.v4.u32 {%0, %1, %2, %3}, [%4];"
               : "=r"(value.x), "=r"(value.y), "=r"(value.z), "=r"(value.w)
               : "l"(p)
               : "memory");
  return value;
}
MPKC_DEVICE void store_polled(uint16_t* p, uint16_t value) {
  asm volatile("st.relaxed.gpu.global.u16 [%0], %1;" ::"l"(p), "h"(value));
}
MPKC_DEVICE void store_polled(uint32_t* p, uint32_t value) {
  asm volatile("st.relaxed.gpu.global.u32 [%0], %1;" ::"l"(p), "r"(value));
}
MPKC_DEVICE uint32_t max_of_halves(uint32_t a, uint32_t b) { return __vmaxu2(a, b); }

// ---- Words in mapped host memory ----

MPKC_DEVICE uint32_t host_load(const void* p) {
  uint32_t value;
  asm volatile("ld.relaxed.sys.global.u32 %0, [%1];" : "=r"(value) : "l"(p) : "memory");
  return value;
}
MPKC_DEVICE uint32_t host_acquire(const void* p) {
  uint32_t value;
  asm volatile("ld.acquire.sys.global.u32 %0, [%1];" : "=r"(value) : "l"(p) : "memory");
  return value;
}
MPKC_DEVICE void host_store(void* p, uint32_t value) {
  asm volatile("st.relaxed.sys.global.u32 [%0], %1;" ::"l"(p), "r"(value) : "memory");
}
MPKC_DEVICE void host_release(void* p, uint32_t value) {
  asm volatile("st.release.sys.global.u32 [%0], %1;" ::"l"(p), "r"(value) : "memory");
}
MPKC_DEVICE void host_store_64(uint64_t* p, uint64_t value) {
  asm volatile("st.relaxed.sys.global.u64 [%0], %1;" ::"l"(p), "l"(value) : "memory");
}

// ---- Signals between GPUs ----

MPKC_DEVICE uint64_t peer_acquire(const uint64_t* p) {
  uint64_t value;
  asm volatile("ld.acquire.sys.global.u64 %0, [%1];" : "=l"(value) : "l"(p) : "memory");
  return value;
}
MPKC_DEVICE void peer_release(uint64_t* p, uint64_t value) {
  asm volatile("st.release.sys.global.u64 [%0], %1;" ::"l"(p), "l"(value) : "memory");
}

// ---- Flags in shared memory ----

// Returns the value before the addition.
MPKC_DEVICE uint32_t shared_add(uint32_t* p, uint32_t value) { return atomicAdd(p, value); }

MPKC_DEVICE uint32_t flag_peek(const uint32_t* flag) {
  uint32_t value;
  asm volatile("ld.relaxed.cta.shared.u32 %0, [%1];" : "=r"(value) : "r"(shared_address(flag)) : "memory");
  return value;
}
MPKC_DEVICE void flag_set(uint32_t* flag, uint32_t value) {
  asm volatile("st.relaxed.cta.shared.u32 [%0], %1;" ::"r"(shared_address(flag)), "r"(value) : "memory");
}
MPKC_DEVICE uint32_t flag_acquire(const uint32_t* flag) {
  uint32_t value;
  asm volatile("ld.acquire.cta.shared.u32 %0, [%1];" : "=r"(value) : "r"(shared_address(flag)) : "memory");
  return value;
}
MPKC_DEVICE void flag_release(uint32_t* flag, uint32_t value) {
  asm volatile("st.release.cta.shared.u32 [%0], %1;" ::"r"(shared_address(flag)), "r"(value) : "memory");
}

// ---- Tensor cores ----

// Loads four 8x8 matrices of 16-bit elements; lane i gives the address of row i % 8 of matrix i / 8.
MPKC_DEVICE Words4 load_matrices(const void* row) {
  Words4 m;
  asm volatile("ldmatrix.sync.aligned.m8n8.x4.shared.b16 {%0, %1, %2, %3}, [%4];"
               : "=r"(m.x), "=r"(m.y), "=r"(m.z), "=r"(m.w)
               : "r"(shared_address(row))
               : "memory");
  return m;
}
MPKC_DEVICE Words4 load_matrices_transposed(const void* row) {
  Words4 m;
  asm volatile("ldmatrix.sync.aligned.m8n8.x4.trans.shared.b16 {%0, %1, %2, %3}, [%4];"
               : "=r"(m.x), "=r"(m.y), "=r"(m.z), "=r"(m.w)
               : "r"(shared_address(row))
               : "memory");
  return m;
}

// c[16x8] += a[16x16] b[16x8]
#define MPKC_MMA(Tag, type)                                                             \
  MPKC_DEVICE void mma(Tag, float (&c)[4], Words4 a, uint32_t b0, uint32_t b1) {        \
    asm volatile("mma.sync.aligned.m16n8k16.row.col.f32." type "." type                 \
                 ".f32 {%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, {%0, %1, %2, %3};" \
                 : "+f"(c[0]), "+f"(c[1]), "+f"(c[2]), "+f"(c[3])                       \
                 : "r"(a.x), "r"(a.y), "r"(a.z), "r"(a.w), "r"(b0), "r"(b1));           \
  }
MPKC_MMA(Bf16, "bf16")
MPKC_MMA(Fp16, "f16")
#undef MPKC_MMA

// ---- Warpgroup MMA, on sm_90a alone; see warpgroup_mma.cuh ----

// Keeps the compiler from moving a register's reads and writes across the asynchronous instructions below.
MPKC_DEVICE void pin(float& value) { asm volatile("" : "+f"(value)::"memory"); }
MPKC_DEVICE void pin(int& value) { asm volatile("" : "+r"(value)::"memory"); }
MPKC_DEVICE void pin(uint32_t& value) { asm volatile("" : "+r"(value)::"memory"); }

MPKC_DEVICE void wgmma_fence() { asm volatile("wgmma.fence.sync.aligned;" ::: "memory"); }
MPKC_DEVICE void wgmma_commit() { asm volatile("wgmma.commit_group.sync.aligned;" ::: "memory"); }
template <int kPending>
MPKC_DEVICE void wgmma_wait() {
  asm volatile("wgmma.wait_group.sync.aligned %0;" ::"n"(kPending) : "memory");
}

// A warpgroup starts c[64 x kN] = a[64 x 16] b[16 x kN], and adds the old c if kAccumulates is set. Each warp has 16
// rows, in the fragments of an mma, and `b` is a descriptor of shared memory.
#define MPKC_SUMS_8(i) "+f"(c[i][0]), "+f"(c[i][1]), "+f"(c[i][2]), "+f"(c[i][3])
#define MPKC_SUMS_16(i) MPKC_SUMS_8(i), MPKC_SUMS_8(i + 1)
#define MPKC_SUMS_32(i) MPKC_SUMS_16(i), MPKC_SUMS_16(i + 2)
#define MPKC_SUMS_64(i) MPKC_SUMS_32(i), MPKC_SUMS_32(i + 4)
#define MPKC_SUMS_128(i) MPKC_SUMS_64(i), MPKC_SUMS_64(i + 8)
#define MPKC_NAMES_8 "%0, %1, %2, %3"
#define MPKC_NAMES_16 MPKC_NAMES_8 ", %4, %5, %6, %7"
#define MPKC_NAMES_32 MPKC_NAMES_16 ", %8, %9, %10, %11, %12, %13, %14, %15"
#define MPKC_NAMES_64 MPKC_NAMES_32 ", %16, %17, %18, %19, %20, %21, %22, %23, %24, %25, %26, %27, %28, %29, %30, %31"
#define MPKC_NAMES_128                                                               \
  MPKC_NAMES_64                                                                      \
  ", %32, %33, %34, %35, %36, %37, %38, %39, %40, %41, %42, %43, %44, %45, %46, %47" \
  ", %48, %49, %50, %51, %52, %53, %54, %55, %56, %57, %58, %59, %60, %61, %62, %63"
#define MPKC_WGMMA_OF_WIDTH(n, type, others)                                                                       \
  if constexpr (kN == n) {                                                                                         \
    asm volatile("wgmma.mma_async.sync.aligned.m64n" #n "k16.f32." type "." type " {" MPKC_NAMES_##n "}, " others  \
                 : MPKC_SUMS_##n(0)                                                                                \
                 : "r"(a.x), "r"(a.y), "r"(a.z), "r"(a.w), "l"(b), "n"(int(kAccumulates)), "n"(int(kTransposed))); \
  }
#define MPKC_WGMMA(Tag, type)                                                    \
  template <int kN, bool kTransposed, bool kAccumulates>                         \
  MPKC_DEVICE void wgmma(Tag, float (*c)[4], Words4 a, uint64_t b) {             \
    MPKC_WGMMA_OF_WIDTH(8, type, "{%4, %5, %6, %7}, %8, %9, 1, 1, %10;")         \
    MPKC_WGMMA_OF_WIDTH(16, type, "{%8, %9, %10, %11}, %12, %13, 1, 1, %14;")    \
    MPKC_WGMMA_OF_WIDTH(32, type, "{%16, %17, %18, %19}, %20, %21, 1, 1, %22;")  \
    MPKC_WGMMA_OF_WIDTH(64, type, "{%32, %33, %34, %35}, %36, %37, 1, 1, %38;")  \
    MPKC_WGMMA_OF_WIDTH(128, type, "{%64, %65, %66, %67}, %68, %69, 1, 1, %70;") \
  }
MPKC_WGMMA(Bf16, "bf16")
MPKC_WGMMA(Fp16, "f16")

// ---- Arithmetic ----

MPKC_DEVICE uint32_t bits_of(float value) { return __float_as_uint(value); }
MPKC_DEVICE float float_of(uint32_t bits) { return __uint_as_float(bits); }
MPKC_DEVICE float to_float(Bf16, uint16_t bits) { return __uint_as_float(uint32_t(bits) << 16); }
MPKC_DEVICE float to_float(Fp16, uint16_t bits) { return __half2float(__ushort_as_half(bits)); }
MPKC_DEVICE uint16_t from_float(Bf16, float value) { return __bfloat16_as_ushort(__float2bfloat16(value)); }
MPKC_DEVICE uint16_t from_float(Fp16, float value) { return __half_as_ushort(__float2half(value)); }
MPKC_DEVICE uint32_t from_float_pair(Bf16, float low, float high) {
  uint32_t pair;
  asm("cvt.rn.bf16x2.f32 %0, %1, %2;" : "=r"(pair) : "f"(high), "f"(low));
  return pair;
}
MPKC_DEVICE uint32_t from_float_pair(Fp16, float low, float high) {
  uint32_t pair;
  asm("cvt.rn.f16x2.f32 %0, %1, %2;" : "=r"(pair) : "f"(high), "f"(low));
  return pair;
}
// Each half is a * b + c, rounded once. Subnormal numbers are kept.
MPKC_DEVICE uint32_t fma_pair(Bf16, uint32_t a, uint32_t b, uint32_t c) {
  uint32_t pair;
  asm("fma.rn.bf16x2 %0, %1, %2, %3;" : "=r"(pair) : "r"(a), "r"(b), "r"(c));
  return pair;
}
MPKC_DEVICE uint32_t fma_pair(Fp16, uint32_t a, uint32_t b, uint32_t c) {
  uint32_t pair;
  asm("fma.rn.f16x2 %0, %1, %2, %3;" : "=r"(pair) : "r"(a), "r"(b), "r"(c));
  return pair;
}
// Returns (a & b) | c. With two constants, the compiler would take two instructions.
MPKC_DEVICE uint32_t and_or(uint32_t a, uint32_t b, uint32_t c) {
  uint32_t result;
  asm("lop3.b32 %0, %1, %2, %3, 0xEA;" : "=r"(result) : "r"(a), "r"(b), "r"(c));
  return result;
}
MPKC_DEVICE float exp2(float x) {
  float y;
  asm("ex2.approx.ftz.f32 %0, %1;" : "=f"(y) : "f"(x));
  return y;
}
MPKC_DEVICE float log2(float x) {
  float y;
  asm("lg2.approx.ftz.f32 %0, %1;" : "=f"(y) : "f"(x));
  return y;
}
MPKC_DEVICE float reciprocal(float x) {
  float y;
  asm("rcp.approx.ftz.f32 %0, %1;" : "=f"(y) : "f"(x));
  return y;
}
// This is never fused with an addition, so that an expression gives the same bits wherever it is repeated.
MPKC_DEVICE float multiply(float a, float b) { return __fmul_rn(a, b); }
MPKC_DEVICE float rsqrt(float x) { return rsqrtf(x); }

}  // namespace mpkc::ptx
#endif
