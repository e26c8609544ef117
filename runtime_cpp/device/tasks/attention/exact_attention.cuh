// This task computes a decoder's attention in float32, for steps of any size. It is plain rather than fast.
#pragma once

#include "device/tasks/attention/row_cache.cuh"

namespace mpkc {

// The queries are those of RowAppend. A task is some tokens of one KV head. Each lane scores one of 32 keys, and then
// sums some dimensions of their values.
template <class Op>
struct ExactAttention : LoadsNothing {
  using Rows = RowCache<Op>;
  using Cache = KvCache<Op>;
  static constexpr int kDim = Op::kHeadDim, kValueDim = Op::kValueDim, kDimsALane = ceil_div(kValueDim, 32);

  static MPKC_DEVICE void run(const Task& task, Compute& self) {
    const int kv_head = task.column / (Op::kGqaRatio * kValueDim);
    float* const weights = self.scratch<float>(self.warp);
    Rows::for_each_item(task, self, Op::kGqaRatio, [&](const Segment& segment, int row, int index) {
      const int head = kv_head * Op::kGqaRatio + index, newest = kv_index_of(segment, row);
      const int oldest = Cache::first_seen_from(newest);
      const float* query = Rows::element(task, Op::kQueries, Rows::kHeads * kDim, row, head * kDim).data;
      float top = -INFINITY, sum = 0, output[kDimsALane] = {};
      MPKC_NO_UNROLL
      for (int first = oldest / 32 * 32; first <= newest; first += 32) {
        const float* rows = Rows::row_at(task, Cache::page_of(self.launch, segment.slot, first), kv_head, first);
        const int at = first + self.lane;
        float score = -INFINITY;
        if (at >= oldest && at <= newest) {
          score = 0;
          for (int dim = 0; dim < kDim; ++dim) score += query[dim] * rows[self.lane * Rows::kRowElements + dim];
          score = Cache::scorer_of(task, head, newest)(score, newest - at);
        }
        ptx::sync_warp();
        const float before = top;
        top = fmaxf(top, warp_max(score));
        const float keep = ptx::exp2(before - top);
        sum = sum * keep + (weights[self.lane] = ptx::exp2(score - top));
        ptx::sync_warp();
        const int end = min(newest - first + 1, 32);
        MPKC_UNROLL
        for (int i = 0; i < kDimsALane; ++i) {
          output[i] *= keep;
          const float* values = rows + Rows::kValueOffset + min(i * 32 + self.lane, kValueDim - 1);
          for (int key = max(oldest - first, 0); key < end; ++key)
            output[i] += weights[key] * values[key * Rows::kRowElements];
        }
      }
      ptx::sync_warp();
      sum = Cache::with_sink(task, head, top, warp_sum(sum));
      MPKC_UNROLL
      for (int i = 0; i < kDimsALane; ++i) {
        if (const int dim = i * 32 + self.lane; dim < kValueDim)
          Rows::element(task, Op::kOutput, Rows::kHeads * kValueDim, row, head * kValueDim + dim)
              .store(0, output[i] / sum);
      }
    });
  }
};

}  // namespace mpkc
