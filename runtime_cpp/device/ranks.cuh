// Tensor-parallel ranks communicate by stores into a peer's symmetric memory, followed by a signal.
//
// The sender does its stores, a barrier, and a release store at system scope. The receiver does an acquire load, a
// barrier, and its loads. A signal holds the number of its launch and step, so none is ever reset. Stores, unlike
// atomics, work over PCIe too.
#pragma once

#include "abi/serving.h"
#include "device/worker/smem.cuh"

namespace mpkc {

// Returns where this rank's symmetric address lies in another rank.
template <class T>
MPKC_DEVICE T* at_rank(const Launch& launch, T* local, int rank) {
  return reinterpret_cast<T*>(reinterpret_cast<uintptr_t>(local) + launch.ranks.offsets[rank]);
}

MPKC_DEVICE uint64_t stamp_of(const Launch& launch, uint32_t step) { return launch.ranks.launch_stamp + step; }

// `signals` has one entry for each sender.
MPKC_DEVICE void signal_rank(const Launch& launch, uint64_t* signals, int rank, uint32_t step) {
  ptx::peer_release(at_rank(launch, signals + launch.ranks.rank, rank), stamp_of(launch, step));
}

MPKC_DEVICE bool has_signalled(const Launch& launch, const uint64_t* signals, uint32_t rank, uint32_t step) {
  return rank == launch.ranks.rank || ptx::peer_acquire(signals + rank) >= stamp_of(launch, step) || launch.ranks.alone;
}

// Returns the first token of a rank's shard of the LM head. The last shards overlap, so that all have one size.
MPKC_DEVICE int first_token_of(const Launch& launch, int rank) {
  return min(rank * launch.ranks.head_rows, launch.vocabulary - launch.ranks.head_rows);
}

}  // namespace mpkc
