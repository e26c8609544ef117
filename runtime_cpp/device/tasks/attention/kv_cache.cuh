// This file has the paged KV cache, and the other code that the attention tasks share.
//
// The cache is [page][KV head][tile][K, V][8 dimensions at a time][16 positions][8], so a run of tiles is one TMA
// bulk copy and ldmatrix reads it without bank conflicts.
#pragma once

#include "abi/layout.h"
#include "device/worker/compute.cuh"
#include "device/worker/loader.cuh"

namespace mpkc {

// KvCacheSettings in mpkc/ops/attention.py describes the settings of Op. A window of 0 means that a query sees all
// earlier positions.
template <class Op>
struct KvCache {
  static constexpr int kDim = Op::kHeadDim, kPaddedDim = round_up(kDim, 16), kSteps = kPaddedDim / 16;
  // The projection has, for each KV head, its queries, key and value, padded to 8 columns.
  static constexpr int kSegment = row_stride((Op::kGqaRatio + 2) * kDim);

  static constexpr int kTilePositions = 16, kKvPageTiles = kKvPagePositions / kTilePositions;
  static constexpr int kKeyBytes = kTilePositions * kPaddedDim * 2, kTileBytes = 2 * kKeyBytes;
  static_assert(kTileBytes <= kStageBytes, "a head may have 256 dimensions at max");
  // A span is the tiles that share a stage of the ring.
  static constexpr int kSpanTiles = kTileBytes * 4 <= kStageBytes ? 4 : kTileBytes * 2 <= kStageBytes ? 2 : 1;
  static constexpr int kSpanPositions = kSpanTiles * kTilePositions;

  static MPKC_DEVICE int first_seen_from(int position) { return Op::kWindow ? max(position - Op::kWindow + 1, 0) : 0; }

  static MPKC_DEVICE int page_of(const Launch& launch, int slot, int position) {
    return load_int(launch.page_table + slot * launch.pages_per_slot + position / kKvPagePositions);
  }
  static MPKC_DEVICE uint8_t* tile_at(const Task& task, int page, int kv_head, int position) {
    const uint64_t head = uint64_t(page) * Op::kKvHeads + kv_head;
    return operand<uint8_t>(task, Op::kCache) +
           (head * kKvPageTiles + position % kKvPagePositions / kTilePositions) * kTileBytes;
  }
  static MPKC_DEVICE uint16_t* element_at(uint8_t* tile, bool is_value, int position, int dim) {
    uint16_t* first = reinterpret_cast<uint16_t*>(tile + (is_value ? kKeyBytes : 0));
    return first + (dim / 8 * kTilePositions + position % kTilePositions) * 8 + dim % 8;
  }

  // Calls `load(from, bytes)` for each span from that of `first` until `end`, and stops when that returns false.
  template <class Load>
  static MPKC_DEVICE bool load_spans(const Task& task, const Launch& launch, int slot, int kv_head, int first, int end,
                                     Load load) {
    int page = 0, next_page = page_of(launch, slot, first);
    MPKC_NO_UNROLL
    for (int position = first - first % kSpanPositions; position < end; position += kSpanPositions) {
      if (position <= first || position % kKvPagePositions == 0) {
        page = next_page;
        next_page = page_of(launch, slot, min(position + kKvPagePositions, end - 1));
      }
      const int tiles = min(ceil_div(end - position, kTilePositions), +kSpanTiles);
      if (!load(tile_at(task, page, kv_head, position), tiles * kTileBytes)) return false;
    }
    return true;
  }

  // Scores are scaled by log2(e), so that the softmax can use exp2.
  static MPKC_DEVICE float score_of(float product, float slope, int distance) {
    const float score =
        Op::kSoftCap != 0 ? tanhf(product * Op::kScale) * (Op::kSoftCap * kLog2E) : product * (Op::kScale * kLog2E);
    return Op::kHasSlopes ? score - slope * distance : score;
  }
  static MPKC_DEVICE float slope_of(const Task& task, int head) {
    return Op::kHasSlopes ? operand<float>(task, Op::kSlopes)[head] * kLog2E : 0;
  }

  // Returns the dimension that RoPE mixes into this one.
  static MPKC_DEVICE int partner_of(int dim) {
    constexpr int kHalf = Op::kRotaryDims / 2;
    return dim >= Op::kRotaryDims ? dim : Op::kInterleaved ? dim ^ 1 : dim < kHalf ? dim + kHalf : dim - kHalf;
  }
};

}  // namespace mpkc
