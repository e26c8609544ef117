// Causal grouped-query attention of one row over its paged cache, with Q/K norm, RoPE and the KV append.
//
// A task is up to Op::kHeads query heads of one KV head; they are the rows of operand A. The cache is
// [page][KV head][tile][K, V][8 dimensions at a time][16 positions][8], so a run of tiles is one bulk copy
// and ldmatrix reads it without bank conflicts. Warps take tiles in turn, each with its own running softmax.
//
// Rows of one step belong to different requests, so the only key of this step that a row needs is its own.
#pragma once

#include "device/compute.cuh"
#include "device/layout.h"
#include "device/loader.cuh"

namespace mpkc {

// Op: Type, kHeadDim, kKvHeads, kGroup (query heads a KV head), kHeads, kScale, kNorm, kEpsilon,
//     kRotaryDims, kInterleaved.
// Operands: cache, input, output, rotary table [position][cos, signed sin][kRotaryDims], Q gain, K gain.
// An input row has, for each KV head, its queries, key and value, padded to 8 columns.
template <class Op>
struct Attention {
  using T = typename Op::Type;
  static constexpr int kDim = Op::kHeadDim, kPaddedDim = round_up(kDim, 16), kSteps = kPaddedDim / 16;
  static constexpr int kSegment = row_stride((Op::kGroup + 2) * kDim);

  static constexpr int kTilePositions = 16, kKvPageTiles = kKvPagePositions / kTilePositions;
  static constexpr int kKeyBytes = kTilePositions * kPaddedDim * 2, kTileBytes = 2 * kKeyBytes;
  static constexpr int kRingPageTiles = kTileBytes * 4 <= kPageBytes ? 4 : kTileBytes * 2 <= kPageBytes ? 2 : 1;

  // The new vectors in block scratch: queries, key, value. A warp's partial result has the same stride, with
  // its maximum and sum in the padding.
  static constexpr int kKey = Op::kHeads, kValue = kKey + 1, kStride = kPaddedDim + 8;
  static constexpr int kVectorsAWarp = ceil_div(kValue + 1, kComputeWarps), kDimsALane = ceil_div(kPaddedDim, 32);
  static_assert(kTileBytes <= kPageBytes, "a head may have 256 dimensions at most");
  static_assert(Op::kHeads <= 8 && Op::kHeads * kStride * 4 <= kWarpScratchBytes &&
                    (kValue + 1) * kStride * 2 <= kBlockScratchBytes,
                "a task's heads must fit the scratch areas");

  static MPKC_DEVICE int kv_head_of(const Task& task) { return task.column / (Op::kGroup * kDim); }
  static MPKC_DEVICE int tiles_of(const Row& row) { return row.position / kTilePositions + 1; }
  static MPKC_DEVICE const int32_t* pages_of(const Launch& launch, const Row& row) {
    return launch.page_table + row.slot * launch.pages_per_slot;
  }
  static MPKC_DEVICE uint8_t* tile_at(const Task& task, int page, int tile) {
    const uint64_t head = uint64_t(page) * Op::kKvHeads + kv_head_of(task);
    return operand<uint8_t>(task, 0) + (head * kKvPageTiles + tile % kKvPageTiles) * kTileBytes;
  }

  static MPKC_DEVICE void load(const Task& task, Loader& loader) {
    const StepPlan* plan = loader.await_plan();
    if (!plan || int(task.row) >= plan->rows) return;
    const int32_t* pages = pages_of(loader.launch, plan->row[task.row]);
    const int tiles = tiles_of(plan->row[task.row]);
    int page = 0, next_page = *pages;
    MPKC_NO_UNROLL
    for (int tile = 0; tile < tiles; tile += kRingPageTiles) {
      if (tile % kKvPageTiles == 0) {
        page = next_page;
        if (tile + kKvPageTiles < tiles) next_page = *++pages;
      }
      if (!loader.load_page(tile_at(task, page, tile), least(tiles - tile, +kRingPageTiles) * kTileBytes)) return;
    }
  }

  static MPKC_DEVICE void run(const Task& task, Compute& self) {
    if (int(task.row) >= self.rows()) return self.await_inputs();
    const Row& row = self.shared.plan.row[task.row];
    const int heads = Op::kGroup % Op::kHeads == 0 ? Op::kHeads : task.columns / kDim;
    prepare_vectors(task, self, row, heads);
    self.sync();
    attend(self, row, heads);
    self.sync();
    merge(task, self, heads);
  }

 private:
  static MPKC_DEVICE uint16_t* vector_at(Compute& self, int index) {
    return reinterpret_cast<uint16_t*>(self.shared.block_scratch) + index * kStride;
  }

  // The dimension that RoPE mixes into this one.
  static MPKC_DEVICE int partner_of(int dim) {
    constexpr int kHalf = Op::kRotaryDims / 2;
    return dim >= Op::kRotaryDims ? dim : Op::kInterleaved ? dim ^ 1 : dim < kHalf ? dim + kHalf : dim - kHalf;
  }

  // Normalises and rotates the new queries and key, and appends the key and value to the cache.
  static MPKC_DEVICE void prepare_vectors(const Task& task, Compute& self, const Row& row, int heads) {
    // Nothing here depends on the input, so it is loaded while waiting for it.
    const int page = load_int(pages_of(self.launch, row) + row.position / kKvPagePositions);
    const float* angles = operand<float>(task, 3) + uint64_t(row.position) * 2 * Op::kRotaryDims;
    float cosines[kDimsALane], sines[kDimsALane];
    uint16_t gains[kVectorsAWarp][kDimsALane][2];
    MPKC_UNROLL
    for (int i = 0; i < kDimsALane; ++i) {
      const int dim = least(i * 32 + self.lane, kDim - 1);
      cosines[i] = dim < Op::kRotaryDims ? load_float(angles + dim) : 1;
      sines[i] = dim < Op::kRotaryDims ? load_float(angles + Op::kRotaryDims + dim) : 0;
      if constexpr (Op::kNorm) {
        MPKC_UNROLL
        for (int v = 0; v < kVectorsAWarp; ++v) {
          const uint16_t* gain = operand(task, v * kComputeWarps + self.warp < kKey ? 4 : 5);
          gains[v][i][0] = ptx::load(gain + dim), gains[v][i][1] = ptx::load(gain + partner_of(dim));
        }
      }
    }
    const int first_head = task.column / kDim % Op::kGroup;
    const uint16_t* segment = operand(task, 1) + (task.row * Op::kKvHeads + kv_head_of(task)) * kSegment;
    self.await_inputs();

    MPKC_UNROLL
    for (int v = 0; v < kVectorsAWarp; ++v) {
      const int index = v * kComputeWarps + self.warp;
      if (index > kValue || (index >= heads && index < kKey)) continue;
      const uint16_t* source = segment + (index < kKey ? first_head + index : Op::kGroup + index - kKey) * kDim;
      uint16_t own[kDimsALane], other[kDimsALane];
      MPKC_UNROLL
      for (int i = 0; i < kDimsALane; ++i) {
        const int dim = least(i * 32 + self.lane, kDim - 1);
        own[i] = ptx::load(source + dim), other[i] = ptx::load(source + partner_of(dim));
      }
      float scale = 1;
      if constexpr (Op::kNorm) {
        float squares = 0;
        MPKC_UNROLL
        for (int i = 0; i < kDimsALane; ++i) {
          if (i * 32 + self.lane < kDim) squares += ptx::widen(T{}, own[i]) * ptx::widen(T{}, own[i]);
        }
        scale = ptx::rsqrt(warp_sum(squares) * (1.0f / kDim) + Op::kEpsilon);
      }
      // The group's other tasks use their own copy of the key and value.
      const bool appends = index >= kKey && first_head == 0;
      uint16_t* cached = reinterpret_cast<uint16_t*>(tile_at(task, page, row.position / kTilePositions) +
                                                     (index == kValue ? kKeyBytes : 0)) +
                         row.position % kTilePositions * 8;
      MPKC_UNROLL
      for (int i = 0; i < kDimsALane; ++i) {
        const int dim = i * 32 + self.lane;
        float straight = ptx::widen(T{}, own[i]), across = ptx::widen(T{}, other[i]);
        if constexpr (Op::kNorm) straight *= ptx::widen(T{}, gains[v][i][0]), across *= ptx::widen(T{}, gains[v][i][1]);
        const uint16_t rotated = ptx::narrow(T{}, (straight * cosines[i] + across * sines[i]) * scale);
        const uint16_t bits = dim >= kDim ? 0 : index == kValue ? own[i] : rotated;
        if (dim < kPaddedDim) {
          vector_at(self, index)[dim] = bits;
          if (appends) cached[dim / 8 * kTilePositions * 8 + dim % 8] = bits;
        }
      }
    }
  }

  struct Softmax {
    float top = -INFINITY, sum = 0, output[2 * kSteps][4] = {};
  };

  static MPKC_DEVICE void attend(Compute& self, const Row& row, int heads) {
    const int head = self.lane / 4, tiles = tiles_of(row), position = row.position;
    Words2 queries[kSteps];
    const uint32_t* query = reinterpret_cast<const uint32_t*>(vector_at(self, least(head, heads - 1))) + self.lane % 4;
    MPKC_UNROLL
    for (int step = 0; step < kSteps; ++step) queries[step] = {query[step * 8], query[step * 8 + 4]};

    Softmax softmax;
    MPKC_NO_UNROLL
    for (int first = 0; first < tiles; first += kRingPageTiles) {
      const uint8_t* page = self.take_page();
      const int within = self.warp % kRingPageTiles, tile = first + within;
      if (tile % kComputeWarps == self.warp && tile < tiles) {
        ptx::sync_warp();
        attend_tile(self, page + within * kTileBytes, position - tile * kTilePositions, queries, softmax);
      }
      self.release_page();
    }

    const float sum = warp_sum<4>(softmax.sum);
    if (head >= heads) return;
    float* partial = self.scratch<float>(self.warp) + head * kStride;
    MPKC_UNROLL
    for (int n = 0; n < 2 * kSteps; ++n) {
      reinterpret_cast<Words2*>(partial)[n * 4 + self.lane % 4] = {ptx::bits_of(softmax.output[n][0]),
                                                                   ptx::bits_of(softmax.output[n][1])};
    }
    if (self.lane % 4 == 0) partial[kPaddedDim] = softmax.top, partial[kPaddedDim + 1] = sum;
  }

  // `newest` is this step's position, counted from the tile's first.
  static MPKC_DEVICE void attend_tile(Compute& self, const uint8_t* tile, int newest, const Words2 (&queries)[kSteps],
                                      Softmax& softmax) {
    // From the newest position on, the copy holds leftovers, perhaps NaN. Those lanes point ldmatrix at the
    // new key and value instead, which supplies the newest position and keeps the masked ones finite.
    const bool cached = self.lane % 16 < newest;
    const auto fresh = [&](int index) {
      return reinterpret_cast<const uint8_t*>(vector_at(self, index) + self.lane / 16 * 8);
    };
    const uint8_t* keys = cached ? tile + self.lane * 16 : fresh(kKey);
    const uint8_t* values = cached ? tile + kKeyBytes + self.lane * 16 : fresh(kValue);
    const int step_bytes = cached ? 512 : 32;

    float dots[2][2][4] = {};
    MPKC_UNROLL
    for (int step = 0; step < kSteps; ++step) {
      const Words4 key = ptx::load_matrices(keys + step * step_bytes), query = {queries[step].x, 0, queries[step].y, 0};
      ptx::mma(T{}, dots[0][step % 2], query, key.x, key.z);
      ptx::mma(T{}, dots[1][step % 2], query, key.y, key.w);
    }
    float scores[4];
    MPKC_UNROLL
    for (int i = 0; i < 4; ++i) {
      const float score = (dots[i / 2][0][i % 2] + dots[i / 2][1][i % 2]) * (Op::kScale * kLog2E);
      scores[i] = i / 2 * 8 + self.lane % 4 * 2 + i % 2 <= newest ? score : -INFINITY;
    }
    const float top = fmaxf(softmax.top, warp_max<4>(fmaxf(fmaxf(scores[0], scores[1]), fmaxf(scores[2], scores[3]))));
    const float keep = ptx::exp2(softmax.top - top);
    MPKC_UNROLL
    for (int i = 0; i < 4; ++i) scores[i] = ptx::exp2(scores[i] - top);
    softmax.top = top;
    softmax.sum = softmax.sum * keep + ((scores[0] + scores[1]) + (scores[2] + scores[3]));

    const Words4 weights = {ptx::narrow_pair(T{}, scores[0], scores[1]), 0, ptx::narrow_pair(T{}, scores[2], scores[3]),
                            0};
    MPKC_UNROLL
    for (int n = 0; n < 2 * kSteps; ++n) softmax.output[n][0] *= keep, softmax.output[n][1] *= keep;
    MPKC_UNROLL
    for (int step = 0; step < kSteps; ++step) {
      const Words4 value = ptx::load_matrices_transposed(values + step * step_bytes);
      ptx::mma(T{}, softmax.output[2 * step], weights, value.x, value.y);
      ptx::mma(T{}, softmax.output[2 * step + 1], weights, value.z, value.w);
    }
  }

  static MPKC_DEVICE void merge(const Task& task, Compute& self, int heads) {
    uint16_t* output = operand(task, 2) + task.row * row_stride(Op::kKvHeads * Op::kGroup * kDim) + task.column;
    MPKC_UNROLL
    for (int i = 0; i < ceil_div(Op::kHeads * kDim, kComputeThreads); ++i) {
      const int item = i * kComputeThreads + self.thread;
      if (item >= heads * kDim) break;
      const auto partial = [&](int warp, int column) {
        return self.scratch<float>(warp)[item / kDim * kStride + column];
      };
      float top = -INFINITY, sum = 0, value = 0;
      MPKC_UNROLL
      for (int warp = 0; warp < kComputeWarps; ++warp) top = fmaxf(top, partial(warp, kPaddedDim));
      MPKC_UNROLL
      for (int warp = 0; warp < kComputeWarps; ++warp) {
        const float weight = ptx::exp2(partial(warp, kPaddedDim) - top);
        sum += weight * partial(warp, kPaddedDim + 1);
        value += weight * partial(warp, item % kDim);
      }
      output[item] = ptx::narrow(T{}, value * ptx::reciprocal(sum));
    }
  }
};

}  // namespace mpkc
