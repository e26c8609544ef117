// This task is attention for heads of up to 512 values, and for latent attention, in steps of any size.
//
// A block is up to 16 queries of one request, which stay in shared memory; a query is a token and a head of the KV
// head's group. The context goes from global memory to registers, a page at a time. Each warp scores 8 of the page's
// keys, and then sums 64 dimensions of all its values. Where there are more tasks than blocks, several share a block's
// context (split-KV), and the last to finish merges their results in a fixed order.
#pragma once

#include "device/tasks/attention/merge.cuh"
#include "device/tasks/attention/row_cache.cuh"
#include "device/tasks/common/direct_mma.cuh"

namespace mpkc {

template <class Op>
struct LargeHeads : LoadsNothing {
  using T = typename Op::Type;
  using Rows = RowCache<Op>;
  using Cache = KvCache<Op>;
  static constexpr int kDim = Op::kHeadDim, kValueDim = Op::kValueDim, kQueries = 16, kKeys = kKvPagePositions;
  // A partial result has a query's output before its division, and then its top score and its sum.
  static constexpr int kTotalsAt = round_up(kValueDim, 8), kPartialStride = kTotalsAt + 8;

  static MPKC_DEVICE void run(const Task& task, Compute& self) {
    const StepPlan& plan = self.shared.plan;
    // One task merges a block's splits, so for a single token's short context, small blocks are quicker.
    const int size = plan.rows == 1 && plan.segments[0].position < kShortContext ? kQueries / 4 : kQueries;
    const auto blocks_of = [&](const Segment& segment) { return ceil_div(segment.rows * Op::kGqaRatio, size); };
    int blocks = 0;
    MPKC_NO_UNROLL
    for (int i = 0; i < plan.segment_count; ++i) blocks += blocks_of(plan.segments[i]);
    const int max_splits = max(Op::kHeadTasks / blocks, 1);
    const int first_item = task.tile % Op::kHeadTasks;
    if (first_item >= blocks * max_splits) return self.await_inputs();
    int segment = 0, first_block = 0;
    MPKC_NO_UNROLL
    for (int item = first_item; item < blocks * max_splits; item += Op::kHeadTasks) {
      for (; item / max_splits >= first_block + blocks_of(plan.segments[segment]); ++segment)
        first_block += blocks_of(plan.segments[segment]);
      const Block block = {task, self, plan.segments[segment], (item / max_splits - first_block) * size, size};
      block.run(item % max_splits, max_splits, item == first_item);
    }
  }

 private:
  static constexpr int kShortContext = 16384;

  // The paddings avoid bank conflicts. The scores of two pages alternate, so that a page needs only one barrier.
  struct Scratch {
    Words4 queries[kQueries][Rows::kKeyElements / 8 + (Rows::kKeyElements % 64 ? 0 : 4)];
    float scores[2][kQueries][kKeys + 4];
    uint32_t is_last;
  };
  static_assert(sizeof(Scratch) <= sizeof(Shared::warp_scratch) && kValueDim <= 64 * kComputeWarps);

  // A lane has parts of two queries, 8 apart.
  struct Softmax {
    float top[2] = {kNoScore, kNoScore}, sum[2] = {}, outputs[8][4] = {};
  };

  struct Block {
    const Task& task;
    Compute& self;
    const Segment& segment;
    int first_query, size;

    // The task's first block waits for the event, and meanwhile brings its first two pages into L2.
    MPKC_DEVICE void run(int split, int max_splits, bool is_first) const {
      const int first_page = Cache::first_seen_from(kv_index_of(segment, row_of(0))) / kKeys;
      const int end = kv_index_of(segment, row_of(kQueries - 1)) + 1, pages = ceil_div(end, kKeys) - first_page;
      // Merging a split costs about a quarter of a page, so the best count grows as the root of the context.
      int splits = 1;
      while (splits < min(max_splits, pages / 2) && splits * splits < 4 * pages) ++splits;
      const bool has_work = split < splits;
      split = min(split, splits - 1);
      const int own_first = first_page + pages * split / splits, own_end = first_page + pages * (split + 1) / splits;
      const auto page_at = [&](int page) {
        return Cache::page_of(self.launch, segment.slot, min(page, own_end - 1) * kKeys);
      };
      int entry = page_at(own_first), next_entry = page_at(own_first + 1);
      if (has_work) prefetch(entry);
      if (has_work && next_entry != entry) prefetch(next_entry);
      if (is_first) self.await_inputs();
      if (!has_work) return;
      load_queries();
      Softmax softmax;
      MPKC_NO_UNROLL
      for (int page = own_first; page < own_end; ++page) {
        const uint16_t* rows = Rows::row_at(task, entry, kv_head(), 0);
        entry = next_entry;
        next_entry = page_at(page + 2);
        // The rows past the context's end may hold NaN, which a weight of zero wouldn't hide, so they repeat its last.
        const auto row_at = [&](int key) { return rows + min(key, end - 1 - page * kKeys) * Rows::kRowElements; };
        score(page, row_at(self.warp * 8 + self.lane / 4));
        if (page + 2 < own_end) prefetch(next_entry);
        self.sync();
        if (self.warp * 64 < kValueDim) add_values(page, row_at, softmax);
      }
      store(softmax, splits == 1 ? nullptr : partial_of(task.tile));
      if (splits > 1 && is_last_to_store(task.tile - split, splits)) merge(task.tile - split, splits);
    }

    MPKC_DEVICE Scratch& scratch() const { return *self.scratch<Scratch>(0); }
    MPKC_DEVICE int kv_head() const { return task.tile / Op::kHeadTasks; }
    MPKC_DEVICE int queries() const { return min(segment.rows * Op::kGqaRatio - first_query, size); }
    // The queries past the block's end repeat its last.
    MPKC_DEVICE int index_of(int query) const { return first_query + min(query, queries() - 1); }
    MPKC_DEVICE int row_of(int query) const { return segment.row + index_of(query) / Op::kGqaRatio; }
    MPKC_DEVICE int head_of(int query) const { return kv_head() * Op::kGqaRatio + index_of(query) % Op::kGqaRatio; }

    // A prompt's blocks find the pages in L2 already.
    MPKC_DEVICE void prefetch(int entry) const {
      constexpr int kBytes = kKeys * Rows::kRowElements * 2 / kComputeWarps;
      if (!Op::kInPanels && self.lane == 0)
        Copies::prefetch(Rows::row_at(task, entry, kv_head(), self.warp * (kKeys / kComputeWarps)), kBytes);
      ptx::sync_warp();
    }

    MPKC_DEVICE void load_queries() const {
      constexpr int kPieces = Rows::kKeyElements / 8;
      self.sync();
      MPKC_UNROLL
      for (int first = 0; first < kQueries * kPieces; first += kComputeThreads) {
        const int item = min(first + self.thread, kQueries * kPieces - 1), query = item / kPieces;
        const auto from = [&](int dim) {
          return Rows::element(task, Op::kQueries, Rows::kHeads * kDim, row_of(query), head_of(query) * kDim + dim);
        };
        const int dim = item % kPieces * 8;
        if constexpr (kDim % 8 == 0) {
          scratch().queries[query][item % kPieces] = dim < kDim ? load_piece(from(dim).data) : Words4{};
        } else {
          scratch().queries[query][item % kPieces] =
              narrow_piece<T>([&](int i) { return dim + i < kDim ? from(dim + i)[0] : 0.0f; });
        }
      }
      self.sync();
    }

    MPKC_DEVICE void score(int page, const uint16_t* key) const {
      float products[2][4] = {};
      Words4 keys[Rows::kKeyElements / 32];
      MPKC_UNROLL
      for (int step = 0; step < Rows::kKeyElements / 32; ++step)
        keys[step] = load_piece(key + step * 32 + self.lane % 4 * 8);
      ptx::sync_warp();
      MPKC_UNROLL
      for (int step = 0; step < Rows::kKeyElements / 32; ++step) {
        const int piece = step * 4 + self.lane % 4;
        multiply_pieces<T>(products[step % 2], scratch().queries[self.lane / 4][piece],
                           scratch().queries[self.lane / 4 + 8][piece], keys[step]);
      }
      const StepPlan& plan = self.shared.plan;
      MPKC_UNROLL
      for (int half = 0; half < 2; ++half) {
        const int query = self.lane / 4 + 8 * half, row = row_of(query);
        const auto scorer = Cache::scorer_of(task, head_of(query), position_of(plan, segment, row));
        const uint64_t visible = Cache::visible_keys(plan, segment, row, page * kKeys);
        MPKC_UNROLL
        for (int i = 0; i < 2; ++i) {
          const int at = self.warp * 8 + self.lane % 4 * 2 + i,
                    distance = kv_index_of(segment, row) - page * kKeys - at;
          const float score = scorer(products[0][2 * half + i] + products[1][2 * half + i], distance);
          scratch().scores[page % 2][query][at] = visible >> at & 1 ? score : -INFINITY;
        }
      }
    }

    template <class RowAt>
    MPKC_DEVICE void add_values(int page, RowAt row_at, Softmax& softmax) const {
      const auto key_of = [&](int i) { return i / 8 * 32 + self.lane % 4 * 8 + i % 8; };
      const int column = Rows::kValueOffset + min(self.warp * 64 + self.lane / 4 * 8, kTotalsAt - 8);
      Words4 values[2][8], weights[2][2];
      MPKC_UNROLL
      for (int i = 0; i < 16; ++i) values[i / 8][i % 8] = load_piece(row_at(key_of(i)) + column);
      MPKC_UNROLL
      for (int half = 0; half < 2; ++half) {
        float scores[16], top = softmax.top[half];
        MPKC_UNROLL
        for (int i = 0; i < 16; ++i) {
          scores[i] = scratch().scores[page % 2][self.lane / 4 + 8 * half][key_of(i)];
          top = fmaxf(top, scores[i]);
        }
        top = warp_max<4>(top);
        const float keep = ptx::exp2(softmax.top[half] - top);
        softmax.top[half] = top;
        softmax.sum[half] *= keep;
        MPKC_UNROLL
        for (int i = 0; i < 16; ++i) {
          scores[i] = ptx::exp2(scores[i] - top);
          softmax.sum[half] += scores[i];
          softmax.outputs[i / 2][2 * half + i % 2] *= keep;
        }
        MPKC_UNROLL
        for (int step = 0; step < 2; ++step)
          weights[step][half] = narrow_piece<T>([&](int i) { return scores[step * 8 + i]; });
      }
      MPKC_UNROLL
      for (int step = 0; step < 2; ++step)
        multiply_by_columns<T>(softmax.outputs, weights[step][0], weights[step][1], values[step]);
    }

    MPKC_DEVICE View<T> output_at(int query, int dim) const {
      return Rows::element(task, Op::kOutput, Rows::kHeads * kValueDim, row_of(query),
                           head_of(query) * kValueDim + dim);
    }
    MPKC_DEVICE void store_output(int query, int dim, float value) const {
      if (dim < kValueDim) output_at(query, dim).store(0, value);
    }
    MPKC_DEVICE float* partial_of(int tile) const {
      return operand<float>(task, Op::kPartials) + tile * kQueries * kPartialStride;
    }

    // Stores the block's output, or else its `partial` result.
    MPKC_DEVICE void store(const Softmax& softmax, float* partial) const {
      MPKC_UNROLL
      for (int half = 0; half < 2; ++half) {
        const int query = self.lane / 4 + 8 * half;
        const float sum = warp_sum<4>(softmax.sum[half]);
        const float scale = ptx::reciprocal(Cache::with_sink(task, head_of(query), softmax.top[half], sum));
        MPKC_UNROLL
        for (int piece = 0; piece < 2; ++piece) {
          const int dim = self.warp * 64 + self.lane % 4 * 16 + piece * 8;
          const auto value = [&](int i) { return softmax.outputs[i][2 * half + piece]; };
          if (dim >= kTotalsAt || query >= queries()) continue;
          if (partial) {
            MPKC_UNROLL
            for (int i = 0; i < 8; ++i) partial[query * kPartialStride + dim + i] = value(i);
          } else if constexpr (kValueDim % 8 == 0) {
            store_piece(output_at(query, dim).data, narrow_piece<T>([&](int i) { return value(i) * scale; }));
          } else {
            MPKC_UNROLL
            for (int i = 0; i < 8; ++i) store_output(query, dim + i, value(i) * scale);
          }
        }
        if (partial && self.warp == 0 && self.lane % 4 == 0) {
          partial[query * kPartialStride + kTotalsAt] = softmax.top[half];
          partial[query * kPartialStride + kTotalsAt + 1] = sum;
        }
        ptx::sync_warp();
      }
    }

    // The last task to store leaves the count at zero for the next step.
    MPKC_DEVICE bool is_last_to_store(int first_tile, int splits) const {
      self.sync();
      if (self.thread == 0) {
        uint32_t* count = operand<uint32_t>(task, Op::kCounts) + first_tile;
        scratch().is_last = int(ptx::increment_acquire_release(count)) == splits;
        if (scratch().is_last) ptx::store_relaxed(count, 0);
      }
      self.sync();
      return scratch().is_last;
    }

    MPKC_DEVICE void merge(int first_tile, int splits) const {
      constexpr int kBatch = ArchTraits::kMergeBatch, kQuads = ceil_div(kValueDim, 4);
      MPKC_NO_UNROLL
      for (int item = self.thread; item < queries() * kQuads; item += kComputeThreads) {
        const int query = item / kQuads, dim = item % kQuads * 4;
        const auto result_of = [&](int split) { return partial_of(first_tile + split) + query * kPartialStride; };
        PartialMerge<kBatch> merged;
        MPKC_NO_UNROLL
        for (int first = 0; first < splits; first += kBatch) {
          merged.load(result_of, first, splits - 1, dim, kTotalsAt);
          merged.add(first, splits - 1);
        }
        merged.sum = Cache::with_sink(task, head_of(query), merged.top, merged.sum);
        MPKC_UNROLL
        for (int i = 0; i < 4; ++i) store_output(query, dim + i, merged.output(i));
      }
    }
  };
};

}  // namespace mpkc
