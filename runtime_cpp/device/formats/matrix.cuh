// How tasks find the fragments of a weight matrix, which is plain or packed.
#pragma once

#include "device/worker/smem.cuh"

namespace mpkc {

template <int kDepth, bool kPacked>
struct Matrix {
  static constexpr int kBlocks = ceil_div(kDepth, kBlockColumns), kUnits = ceil_div(kDepth, kUnitColumns);
  static constexpr int kUnitBytes = group_bytes(kUnitColumns, kPacked), kGroupBytes = group_bytes(kDepth, kPacked);

  // Of up to kMost units of a group. A plain group may end within a unit.
  template <int kMost>
  static MPKC_DEVICE uint32_t bytes_from(int unit) {
    return kGroupBytes % (kMost * kUnitBytes) ? least(kGroupBytes - unit * kUnitBytes, kMost * kUnitBytes)
                                              : kMost * kUnitBytes;
  }

  // From a page of the ring, where blocks past the depth may hold anything.
  static MPKC_DEVICE void read(const uint8_t* unit, int lane, const Launch& launch, Words4 (&blocks)[kUnitBlocks]) {
    if constexpr (kPacked) {
      widen_unit(*reinterpret_cast<const PackedUnit*>(unit), lane, launch.spills, blocks);
    } else {
      MPKC_UNROLL
      for (int b = 0; b < kUnitBlocks; ++b) blocks[b] = reinterpret_cast<const Words4*>(unit)[b * 32 + lane];
    }
  }
};

}  // namespace mpkc
