// This task is causal grouped-query attention (GQA) for a decode step, with Q/K norm, RoPE and the KV append.
//
// A task has up to Op::kHeads query heads of one KV head, which are the rows of operand A, and one split of the step's
// contexts (split-KV). Warps take tiles in turn, each with its own running softmax. Where tasks share a context, each
// stores its partial result, and the last to do so merges them all, in a fixed order.
//
// The tokens of a decode step belong to different requests, so the only key of this step that a token needs is its own.
#pragma once

#include "device/tasks/attention/split_kv.cuh"
#include "device/tasks/common/polling.cuh"

namespace mpkc {

// DecodeAttentionSettings in mpkc/ops/attention.py describes the settings of Op. The rotary table is
// [position][cos, signed sin][kRotaryDims]. The partial results are [heads' task][split + token][kHeads][kStride], and
// their counts are [heads' task][token].
template <class Op>
struct DecodeAttention {
  using T = typename Op::Type;
  using Cache = KvCache<Op>;
  static constexpr int kDim = Cache::kDim, kPaddedDim = Cache::kPaddedDim, kSteps = Cache::kSteps;
  static constexpr int kTilePositions = Cache::kTilePositions, kSpanTiles = Cache::kSpanTiles;

  // Block scratch holds the new queries, key and value. A partial result has the same stride, with its maximum
  // and sum in the padding.
  static constexpr int kKey = Op::kHeads, kValue = kKey + 1, kStride = kPaddedDim + 8;
  static constexpr int kVectorsAWarp = ceil_div(kValue + 1, kComputeWarps), kDimsALane = ceil_div(kPaddedDim, 32);
  static_assert(Op::kHeads <= 8 && Op::kHeads * kStride * 4 <= kWarpScratchBytes &&
                    (kValue + 1) * kStride * 2 + 4 <= kBlockScratchBytes,
                "a task's heads must fit the scratch areas");

  static MPKC_DEVICE int kv_head_of(const Task& task) { return task.column / (Op::kGqaRatio * kDim); }

  static MPKC_DEVICE void load(const Task& task, Loader& loader) {
    const StepPlan* plan = loader.await_plan();
    if (!plan) return;
    const auto load = [&](const void* from, uint32_t bytes) { return loader.load_stage(from, bytes); };
    KvSplit<Op> split(*plan, task.tile % Op::kKvSplits);
    for (Part part = {}; split.next(part);) {
      const int slot = plan->segments[part.row].slot;
      if (!Cache::load_spans(task, loader.launch, slot, kv_head_of(task), part.first, part.end, load)) return;
    }
  }

  static MPKC_DEVICE void run(const Task& task, Compute& self) {
    const int heads = Op::kGqaRatio % Op::kHeads == 0 ? Op::kHeads : task.columns / kDim;
    KvSplit<Op> split(self.shared.plan, task.tile % Op::kKvSplits);
    bool waited = false;
    for (Part part = {}; split.next(part); waited = true) {
      self.spare_registers();
      prepare_vectors(task, self, part, heads, waited);
      self.sync();
      self.spare_registers();
      attend(task, self, part, heads);
      self.sync();
      self.spare_registers();
      merge_warps(task, self, part, heads);
      if (part.first_split != part.last_split && is_last_to_store(task, self, part))
        merge_parts(task, self, part, heads);
    }
    if (!waited) self.await_inputs();
  }

 private:
  static MPKC_DEVICE uint16_t* vector_at(Compute& self, int index) {
    return reinterpret_cast<uint16_t*>(self.shared.block_scratch) + index * kStride;
  }

  // Normalises and rotates the new queries and key, and appends the key and value to the cache.
  static MPKC_DEVICE void prepare_vectors(const Task& task, Compute& self, const Part& part, int heads, bool waited) {
    // Nothing here depends on the input, so these loads overlap the wait for it.
    const Segment& row = self.shared.plan.segments[part.row];
    const int position = row.position, page = Cache::page_of(self.launch, row.slot, position);
    const float* angles = operand<float>(task, Op::kRotaryTable) + uint64_t(position) * 2 * Op::kRotaryDims;
    float cosines[kDimsALane], sines[kDimsALane];
    uint16_t norm_weights[kVectorsAWarp][kDimsALane][2];
    MPKC_UNROLL
    for (int i = 0; i < kDimsALane; ++i) {
      const int dim = min(i * 32 + self.lane, kDim - 1);
      cosines[i] = dim < Op::kRotaryDims ? load_float(angles + dim) : 1;
      sines[i] = dim < Op::kRotaryDims ? load_float(angles + Op::kRotaryDims + dim) : 0;
      if constexpr (Op::kNorm) {
        MPKC_UNROLL
        for (int v = 0; v < kVectorsAWarp; ++v) {
          const uint16_t* norm_weight =
              operand(task, v * kComputeWarps + self.warp < kKey ? Op::kQueryNormWeight : Op::kKeyNormWeight);
          norm_weights[v][i][0] = ptx::load(norm_weight + dim);
          norm_weights[v][i][1] = ptx::load(norm_weight + Cache::partner_of(dim));
        }
      }
    }
    const int first_head = task.column / kDim % Op::kGqaRatio;
    const uint16_t* segment =
        operand(task, Op::kInput) + (part.row * Op::kKvHeads + kv_head_of(task)) * Cache::kSegment;
    // The other tasks of this KV head and token use their own copy of the key and value.
    const bool appends = first_head == 0 && part.end > position;
    if (!waited) self.await_inputs();

    MPKC_UNROLL
    for (int v = 0; v < kVectorsAWarp; ++v) {
      const int index = v * kComputeWarps + self.warp;
      if (index > kValue || (index >= heads && index < kKey)) continue;
      const uint16_t* source = segment + (index < kKey ? first_head + index : Op::kGqaRatio + index - kKey) * kDim;
      uint16_t bits_at_dim[kDimsALane], bits_at_partner[kDimsALane];
      load_when_written<Op::kPolls>(self, [&] {
        const auto load = [&](int dim) {
          return Op::kPolls ? ptx::load_polled(source + dim) : ptx::load(source + dim);
        };
        uint32_t top = 0;
        MPKC_UNROLL
        for (int i = 0; i < kDimsALane; ++i) {
          const int dim = min(i * 32 + self.lane, kDim - 1);
          bits_at_dim[i] = load(dim);
          bits_at_partner[i] = load(Cache::partner_of(dim));
        }
        MPKC_UNROLL
        for (int i = 0; i < kDimsALane; ++i) top = max<uint32_t>(top, max(bits_at_dim[i], bits_at_partner[i]));
        return top;
      });
      float scale = 1;
      if constexpr (Op::kNorm) {
        float squares = 0;
        MPKC_UNROLL
        for (int i = 0; i < kDimsALane; ++i) {
          if (i * 32 + self.lane < kDim)
            squares += ptx::to_float(T{}, bits_at_dim[i]) * ptx::to_float(T{}, bits_at_dim[i]);
        }
        scale = ptx::rsqrt(warp_sum(squares) * (1.0f / kDim) + Op::kEpsilon);
      }
      uint8_t* tile = Cache::tile_at(task, page, kv_head_of(task), position);
      MPKC_UNROLL
      for (int i = 0; i < kDimsALane; ++i) {
        const int dim = i * 32 + self.lane;
        float straight = ptx::to_float(T{}, bits_at_dim[i]), across = ptx::to_float(T{}, bits_at_partner[i]);
        if constexpr (Op::kNorm) {
          straight *= ptx::to_float(T{}, norm_weights[v][i][0]);
          across *= ptx::to_float(T{}, norm_weights[v][i][1]);
        }
        const uint16_t rotated = ptx::from_float(T{}, (straight * cosines[i] + across * sines[i]) * scale);
        const uint16_t bits = dim >= kDim ? 0 : index == kValue ? bits_at_dim[i] : rotated;
        if (dim < kPaddedDim) {
          vector_at(self, index)[dim] = bits;
          if (appends && index >= kKey) *Cache::element_at(tile, index == kValue, position, dim) = bits;
        }
      }
    }
  }

  // The heads are the upper 8 rows of an mma. Where registers are few, the lower ones take the next 8 dimensions.
  static constexpr int kFold = ArchTraits::kAttentionFold;
  struct Softmax {
    float slope, top = -INFINITY, sum = 0, sums[2 * kSteps / kFold][4] = {};
    MPKC_DEVICE float* output(int piece) { return sums[piece / kFold] + piece % kFold * 2; }
  };

  static MPKC_DEVICE void attend(const Task& task, Compute& self, const Part& part, int heads) {
    const int head = self.lane / 4, position = self.shared.plan.segments[part.row].position;
    Words2 queries[kSteps];
    const uint32_t* query = reinterpret_cast<const uint32_t*>(vector_at(self, min(head, heads - 1))) + self.lane % 4;
    MPKC_UNROLL
    for (int step = 0; step < kSteps; ++step) queries[step] = {query[step * 8], query[step * 8 + 4]};

    Softmax softmax = {Cache::slope_of(task, task.column / kDim + min(head, heads - 1))};
    const uint32_t first_tile = part.first / kTilePositions, end_tile = ceil_div(part.end, kTilePositions);
    MPKC_NO_UNROLL
    for (uint32_t span = first_tile - first_tile % kSpanTiles; span < end_tile; span += kSpanTiles) {
      self.spare_registers();
      const RingStage stage = self.take_stage();
      const uint32_t within = self.warp % kSpanTiles, tile = span + within;
      if (int(tile % kComputeWarps) == self.warp && tile >= first_tile && tile < end_tile) {
        const int start = tile * kTilePositions;
        ptx::sync_warp();
        attend_tile(self, stage.data + within * Cache::kTileBytes, part.first - start, position - start, queries,
                    softmax);
      }
      self.release_stages(stage);
    }

    const float sum = warp_sum<4>(softmax.sum);
    if (head >= heads) return;
    float* partial = self.scratch<float>(self.warp) + head * kStride;
    MPKC_UNROLL
    for (int n = 0; n < 2 * kSteps; ++n) {
      reinterpret_cast<Words2*>(partial)[n * 4 + self.lane % 4] = {ptx::bits_of(softmax.output(n)[0]),
                                                                   ptx::bits_of(softmax.output(n)[1])};
    }
    if (self.lane % 4 == 0) {
      partial[kPaddedDim] = softmax.top;
      partial[kPaddedDim + 1] = sum;
    }
  }

  // `oldest` is the first position seen and `newest` is this step's, both counted from the tile's first.
  static MPKC_DEVICE void attend_tile(Compute& self, const uint8_t* tile, int oldest, int newest,
                                      const Words2 (&queries)[kSteps], Softmax& softmax) {
    // From the newest position on, the copy holds leftovers, perhaps NaN. Those lanes point ldmatrix at the
    // new key and value instead, which supplies the newest position and keeps the masked ones finite.
    const bool cached = self.lane % 16 < newest;
    const auto fresh = [&](int index) {
      return reinterpret_cast<const uint8_t*>(vector_at(self, index) + self.lane / 16 * 8);
    };
    const uint8_t* keys = cached ? tile + self.lane * 16 : fresh(kKey);
    const uint8_t* values = cached ? tile + Cache::kKeyBytes + self.lane * 16 : fresh(kValue);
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
      const int at = i / 2 * 8 + self.lane % 4 * 2 + i % 2;
      const float score = Cache::score_of(dots[i / 2][0][i % 2] + dots[i / 2][1][i % 2], softmax.slope, newest - at);
      scores[i] = at <= newest && (!Op::kWindow || at >= oldest) ? score : -INFINITY;
    }
    const float top = fmaxf(softmax.top, warp_max<4>(fmaxf(fmaxf(scores[0], scores[1]), fmaxf(scores[2], scores[3]))));
    const float keep = ptx::exp2(softmax.top - top);
    MPKC_UNROLL
    for (int i = 0; i < 4; ++i) scores[i] = ptx::exp2(scores[i] - top);
    softmax.top = top;
    softmax.sum = softmax.sum * keep + ((scores[0] + scores[1]) + (scores[2] + scores[3]));

    const Words4 weights = {ptx::from_float_pair(T{}, scores[0], scores[1]), 0,
                            ptx::from_float_pair(T{}, scores[2], scores[3]), 0};
    MPKC_UNROLL
    for (int n = 0; n < 2 * kSteps; ++n) {
      softmax.output(n)[0] *= keep;
      softmax.output(n)[1] *= keep;
    }
    const Words4 folded = kFold > 1 ? Words4{0, weights.x, 0, weights.z} : weights;
    MPKC_UNROLL
    for (int step = 0; step < kSteps; ++step) {
      const Words4 value = ptx::load_matrices_transposed(values + step * step_bytes);
      ptx::mma(T{}, softmax.sums[2 * step / kFold], weights, value.x, value.y);
      ptx::mma(T{}, softmax.sums[(2 * step + 1) / kFold], folded, value.z, value.w);
    }
  }

  static MPKC_DEVICE uint16_t* output_of(const Task& task, const Part& part) {
    return operand(task, Op::kOutput) + part.row * row_stride(Op::kKvHeads * Op::kGqaRatio * kDim) + task.column;
  }
  // Tokens and splits rise together, so their sum tells the parts apart.
  static MPKC_DEVICE float* partial_of(const Task& task, const Part& part, int split) {
    const int index = task.tile / Op::kKvSplits * (Op::kKvSplits + kMaxRows) + split + part.row;
    return operand<float>(task, Op::kPartials) + index * Op::kHeads * kStride;
  }

  static MPKC_DEVICE void merge_warps(const Task& task, Compute& self, const Part& part, int heads) {
    MPKC_UNROLL
    for (int i = 0; i < ceil_div(Op::kHeads * kDim, kComputeThreads); ++i) {
      const int item = i * kComputeThreads + self.thread, head = item / kDim, dim = item % kDim;
      if (item >= heads * kDim) break;
      const auto partial = [&](int warp, int column) { return self.scratch<float>(warp)[head * kStride + column]; };
      float top = -INFINITY, sum = 0, value = 0;
      MPKC_UNROLL
      for (int warp = 0; warp < kComputeWarps; ++warp) top = fmaxf(top, partial(warp, kPaddedDim));
      MPKC_UNROLL
      for (int warp = 0; warp < kComputeWarps; ++warp) {
        const float weight = ptx::exp2(partial(warp, kPaddedDim) - top);
        sum += weight * partial(warp, kPaddedDim + 1);
        value += weight * partial(warp, dim);
      }
      if (part.first_split == part.last_split) {
        ptx::store_polled(output_of(task, part) + item, ptx::from_float(T{}, value * ptx::reciprocal(sum)));
      } else {
        float* stored = partial_of(task, part, task.tile % Op::kKvSplits) + head * kStride;
        stored[dim] = value;
        if (dim == 0) {
          stored[kPaddedDim] = top;
          stored[kPaddedDim + 1] = sum;
        }
      }
    }
  }

  // The last task to store leaves the count at zero for the next step.
  static MPKC_DEVICE bool is_last_to_store(const Task& task, Compute& self, const Part& part) {
    uint32_t& is_last = *reinterpret_cast<uint32_t*>(vector_at(self, kValue + 1));
    self.sync();
    if (self.thread == 0) {
      uint32_t* count = operand<uint32_t>(task, Op::kCounts) + task.tile / Op::kKvSplits * kMaxRows + part.row;
      is_last = int(ptx::increment_acquire_release(count)) == part.last_split - part.first_split + 1;
      if (is_last) ptx::store_relaxed(count, 0);
    }
    self.sync();
    return is_last;
  }

  static MPKC_DEVICE void merge_parts(const Task& task, Compute& self, const Part& part, int heads) {
    constexpr int kBatch = ArchTraits::kMergeBatch, kQuads = ceil_div(kDim, 4);
    MPKC_NO_UNROLL
    for (int item = self.thread; item < heads * kQuads; item += kComputeThreads) {
      const int head = item / kQuads, dim = item % kQuads * 4;
      float top = -INFINITY, sum = 0, values[4] = {};
      MPKC_NO_UNROLL
      for (int first = part.first_split; first <= part.last_split; first += kBatch) {
        Words2 totals[kBatch];
        Words4 quads[kBatch];
        MPKC_UNROLL
        for (int i = 0; i < kBatch; ++i) {
          const float* stored = partial_of(task, part, min(first + i, part.last_split)) + head * kStride;
          totals[i] = ptx::load(reinterpret_cast<const Words2*>(stored + kPaddedDim));
          quads[i] = load_piece(stored + dim);
        }
        const float before = top;
        MPKC_UNROLL
        for (int i = 0; i < kBatch; ++i) top = fmaxf(top, ptx::float_of(totals[i].x));
        const float keep = ptx::exp2(before - top);
        sum *= keep;
        values[0] *= keep;
        values[1] *= keep;
        values[2] *= keep;
        values[3] *= keep;
        MPKC_UNROLL
        for (int i = 0; i < kBatch; ++i) {
          const float weight = first + i <= part.last_split ? ptx::exp2(ptx::float_of(totals[i].x) - top) : 0;
          sum += weight * ptx::float_of(totals[i].y);
          values[0] += weight * ptx::float_of(quads[i].x);
          values[1] += weight * ptx::float_of(quads[i].y);
          values[2] += weight * ptx::float_of(quads[i].z);
          values[3] += weight * ptx::float_of(quads[i].w);
        }
      }
      MPKC_UNROLL
      for (int i = 0; i < 4; ++i) {
        if (dim + i < kDim)
          ptx::store_polled(output_of(task, part) + head * kDim + dim + i,
                            ptx::from_float(T{}, values[i] * ptx::reciprocal(sum)));
      }
    }
  }
};

}  // namespace mpkc
