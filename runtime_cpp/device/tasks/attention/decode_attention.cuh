// This task is grouped-query attention (GQA) for a decode step, with Q/K norm, RoPE and the KV append.
//
// A task has up to Op::kHeads query heads of one KV head, and one split of the step's contexts (split-KV). The rows of
// operand A are the queries: those heads of up to Op::kTokens tokens of one request. Warps take tiles in turn, each
// with its own running softmax. Where tasks share a context, each stores its partial result, and the last to do so
// merges them all, in a fixed order.
//
// The keys and values of this step come from shared memory, under the token table's mask. Each task makes those that it
// needs, so the loader reads only the KV of earlier steps, and waits for no event.
#pragma once

#include "device/tasks/attention/merge.cuh"
#include "device/tasks/attention/split_kv.cuh"
#include "device/tasks/common/polling.cuh"

namespace mpkc {

// DecodeAttentionSettings in mpkc/ops/attention.py describes the settings of Op. The rotary table is
// [position][cos, signed sin][kRotaryDims]. The partial results are [heads' task][split + token][kQueries][kStride],
// and their counts are [heads' task][token].
template <class Op>
struct DecodeAttention {
  using T = typename Op::Type;
  using Cache = KvCache<Op>;
  static constexpr int kDim = Cache::kDim, kPaddedDim = Cache::kPaddedDim, kSteps = Cache::kSteps;
  static constexpr int kTilePositions = Cache::kTilePositions, kSpanTiles = Cache::kSpanTiles;

  static_assert(Cache::kTileBytes <= kStageBytes, "a larger head needs large_heads.cuh");

  // Scratch holds the new vectors: the queries, and then a key and a value for each of the request's tokens. A partial
  // result has the same stride, with its maximum and sum in the padding.
  static constexpr int kQueries = Op::kTokens * Op::kHeads, kStride = kPaddedDim + 8;
  static constexpr int kDimsALane = ceil_div(kPaddedDim, 32);
  static_assert(kQueries <= 8 && kQueries * kStride * 4 <= kWarpScratchBytes &&
                    (Op::kHeads + 2) * kStride * 2 + 4 <= kBlockScratchBytes &&
                    (kQueries + 2 * kMaxRows) * kStride * 2 <= sizeof(Shared::warp_scratch),
                "a task's heads must fit the scratch areas");

  static MPKC_DEVICE int kv_head_of(const Task& task) { return task.column / (Op::kGqaRatio * kDim); }

  static MPKC_DEVICE void load(const Task& task, Loader& loader) {
    const StepPlan* plan = loader.await_plan();
    if (!plan) return;
    const auto load = [&](const void* from, int tiles, int) {
      return loader.load_stage(from, tiles * Cache::kTileBytes);
    };
    KvSplit<Op> split(*plan, task.tile % Op::kKvSplits);
    for (Part part = {}; split.next(part);) {
      const int slot = plan->segments[part.segment].slot;
      if (!Cache::template load_spans<Cache::kSpanPositions>(task, loader.launch, slot, kv_head_of(task), part.first,
                                                             part.end, load))
        return;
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
  // The vectors of several tokens need the warps' scratch, and so barriers between them and the partial results there.
  static MPKC_DEVICE uint16_t* vector_at(Compute& self, int index) {
    uint8_t* const scratch = Op::kIsOneToken ? self.shared.block_scratch : self.shared.warp_scratch[0];
    return reinterpret_cast<uint16_t*>(scratch) + index * kStride;
  }
  static MPKC_DEVICE int queries_of(const Part& part) { return part.tokens * Op::kHeads; }
  // Returns how many of the request's tokens in this step have keys before the part's end.
  static MPKC_DEVICE int new_keys_of(const Part& part, const Segment& segment) {
    return Op::kIsOneToken ? 1 : max(part.end - segment.position, 0);
  }

  // This is one of the new vectors. All but its bits can be loaded before the input is there.
  struct Vector {
    int row, head;  // The head counts within the KV head's projection, which ends with the key and the value.
    float cosines[kDimsALane], sines[kDimsALane];
    uint16_t norm_weights[kDimsALane][2];
    int page, place;  // Its place is among the vectors in scratch.
    uint16_t bits_at_dim[kDimsALane], bits_at_partner[kDimsALane];
  };

  // The queries come first, then the keys, and then the values, which are the least work.
  static MPKC_DEVICE Vector describe_vector(const Task& task, Compute& self, const Part& part, int heads, int index) {
    const StepPlan& plan = self.shared.plan;
    const Segment& segment = plan.segments[part.segment];
    const int past_queries = index - queries_of(part), keys = new_keys_of(part, segment);
    const bool is_value = past_queries >= keys;
    const int token = past_queries - (is_value ? keys : 0);
    Vector vector = {};
    vector.place = past_queries < 0 ? index : queries_of(part) + 2 * token + is_value;
    vector.row = Op::kIsOneToken ? 0 : past_queries < 0 ? part.row + index / Op::kHeads : segment.row + token;
    vector.head = past_queries < 0 ? task.column / kDim % Op::kGqaRatio + min(index % Op::kHeads, heads - 1)
                                   : Op::kGqaRatio + is_value;
    vector.page = Cache::page_of(self.launch, segment.slot, kv_index_of(segment, vector.row));
    if (!Op::kIsOneToken && is_value) return vector;
    const float* angles =
        operand<float>(task, Op::kRotaryTable) + uint64_t(plan.table[vector.row].position) * 2 * Op::kRotaryDims;
    MPKC_UNROLL
    for (int i = 0; i < kDimsALane; ++i) {
      const int dim = min(i * 32 + self.lane, kDim - 1);
      vector.cosines[i] = dim < Op::kRotaryDims ? load_float(angles + dim) : 1;
      vector.sines[i] = dim < Op::kRotaryDims ? load_float(angles + Op::kRotaryDims + dim) : 0;
      if constexpr (Op::kNorm) {
        const uint16_t* norm_weight = operand(task, past_queries < 0 ? Op::kQueryNormWeight : Op::kKeyNormWeight);
        vector.norm_weights[i][0] = ptx::load(norm_weight + dim);
        vector.norm_weights[i][1] = ptx::load(norm_weight + Cache::partner_of(dim));
      }
    }
    return vector;
  }

  // Normalises and rotates the new queries and keys, and appends the keys and values to the cache. A warp loads its
  // next vector while it works on one.
  static MPKC_DEVICE void prepare_vectors(const Task& task, Compute& self, const Part& part, int heads, bool waited) {
    const int count = queries_of(part) + 2 * new_keys_of(part, self.shared.plan.segments[part.segment]);
    Vector next = describe_vector(task, self, part, heads, min(self.warp, count - 1));
    if (!waited) self.await_inputs();
    if (waited && !Op::kIsOneToken) self.sync();
    if (self.warp >= count) return;
    load_bits(task, self, next);
    MPKC_NO_UNROLL
    for (int index = self.warp;; index += kComputeWarps) {
      const Vector vector = next;
      const bool has_next = (!Op::kIsOneToken || Op::kHeads + 2 > kComputeWarps) && index + kComputeWarps < count;
      if (has_next) {
        next = describe_vector(task, self, part, heads, index + kComputeWarps);
        load_bits(task, self, next);
      }
      prepare_vector(task, self, part, vector);
      if (!has_next) return;
    }
  }

  static MPKC_DEVICE void load_bits(const Task& task, Compute& self, Vector& vector) {
    const uint16_t* source = operand(task, Op::kInput) +
                             (vector.row * Op::kKvHeads + kv_head_of(task)) * Cache::kSegment + vector.head * kDim;
    load_when_written<Op::kPolls>(self, [&] {
      const auto load = [&](int dim) { return Op::kPolls ? ptx::load_polled(source + dim) : ptx::load(source + dim); };
      uint32_t top = 0;
      MPKC_UNROLL
      for (int i = 0; i < kDimsALane; ++i) {
        const int dim = min(i * 32 + self.lane, kDim - 1);
        vector.bits_at_dim[i] = load(dim);
        vector.bits_at_partner[i] = load(Cache::partner_of(dim));
      }
      MPKC_UNROLL
      for (int i = 0; i < kDimsALane; ++i)
        top = max<uint32_t>(top, max(vector.bits_at_dim[i], vector.bits_at_partner[i]));
      return top;
    });
  }

  static MPKC_DEVICE void normalise_and_rotate(const Compute& self, Vector& vector) {
    float scale = 1;
    if constexpr (Op::kNorm) {
      float squares = 0;
      MPKC_UNROLL
      for (int i = 0; i < kDimsALane; ++i) {
        const float value = ptx::to_float(T{}, vector.bits_at_dim[i]);
        if (i * 32 + self.lane < kDim) squares += value * value;
      }
      scale = ptx::rsqrt(warp_sum(squares) * (1.0f / kDim) + Op::kEpsilon);
    }
    MPKC_UNROLL
    for (int i = 0; i < kDimsALane; ++i) {
      float straight = ptx::to_float(T{}, vector.bits_at_dim[i]),
            across = ptx::to_float(T{}, vector.bits_at_partner[i]);
      if constexpr (Op::kNorm) {
        straight *= ptx::to_float(T{}, vector.norm_weights[i][0]);
        across *= ptx::to_float(T{}, vector.norm_weights[i][1]);
      }
      vector.bits_at_dim[i] = ptx::from_float(T{}, (straight * vector.cosines[i] + across * vector.sines[i]) * scale);
    }
  }

  static MPKC_DEVICE void prepare_vector(const Task& task, Compute& self, const Part& part, Vector vector) {
    const bool is_value = vector.head > Op::kGqaRatio;
    if (!is_value) normalise_and_rotate(self, vector);
    // One task appends a token's key and value: the one with the token's first heads, and its own position. No later
    // step sees the tokens of a two-way block.
    const int kv_index = kv_index_of(self.shared.plan.segments[part.segment], vector.row);
    const bool appends = !Op::kIsTwoWay && vector.head >= Op::kGqaRatio && task.column / kDim % Op::kGqaRatio == 0 &&
                         vector.row >= part.row && kv_index >= part.first && kv_index < part.end;
    uint8_t* tile = Cache::tile_at(task, vector.page, kv_head_of(task), kv_index);
    MPKC_UNROLL
    for (int i = 0; i < kDimsALane; ++i) {
      const int dim = i * 32 + self.lane;
      const uint16_t bits = dim < kDim ? vector.bits_at_dim[i] : 0;
      if (dim < kPaddedDim) {
        vector_at(self, vector.place)[dim] = bits;
        if (appends) *Cache::element_at(tile, is_value, kv_index, dim) = bits;
      }
    }
  }

  // The queries are the upper 8 rows of an mma. Where registers are few, the lower ones take the next 8 dimensions.
  static constexpr int kFold = kPaddedDim > 128 ? 2 : ArchTraits::kAttentionFold;
  struct Softmax {
    typename Cache::Scorer scorer;
    float top = kNoScore, sum = 0, sums[2 * kSteps / kFold][4] = {};
    MPKC_DEVICE float* output(int piece) { return sums[piece / kFold] + piece % kFold * 2; }
  };

  static MPKC_DEVICE void attend(const Task& task, Compute& self, const Part& part, int heads) {
    const int query_index = min(self.lane / 4, queries_of(part) - 1), row = part.row + query_index / Op::kHeads;
    Words2 queries[kSteps];
    const uint32_t* query = reinterpret_cast<const uint32_t*>(vector_at(self, query_index)) + self.lane % 4;
    MPKC_UNROLL
    for (int step = 0; step < kSteps; ++step) queries[step] = {query[step * 8], query[step * 8 + 4]};

    Softmax softmax = {Cache::scorer_of(task, task.column / kDim + min(query_index % Op::kHeads, heads - 1),
                                        self.shared.plan.table[row].position)};
    const uint32_t first_tile = part.first / kTilePositions, end_tile = ceil_div(part.end, kTilePositions);
    MPKC_NO_UNROLL
    for (uint32_t span = first_tile - first_tile % kSpanTiles; span < end_tile; span += kSpanTiles) {
      self.spare_registers();
      const RingStage stage = self.take_stage();
      const uint32_t within = self.warp % kSpanTiles, tile = span + within;
      if (int(tile % kComputeWarps) == self.warp && tile >= first_tile && tile < end_tile) {
        ptx::sync_warp();
        attend_tile(self, part, row, stage.data + within * Cache::kTileBytes, tile * kTilePositions, queries, softmax);
        self.release_stages(stage);
      } else {
        self.release_used_stages(stage);
      }
    }

    const float sum = warp_sum<4>(softmax.sum);
    if constexpr (!Op::kIsOneToken) self.sync();
    if (self.lane / 4 >= queries_of(part)) return;
    float* partial = self.scratch<float>(self.warp) + query_index * kStride;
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

  // The lane's query belongs to the token in `row`, and the tile begins at position `start`.
  static MPKC_DEVICE void attend_tile(Compute& self, const Part& part, int row, const uint8_t* tile, int start,
                                      const Words2 (&queries)[kSteps], Softmax& softmax) {
    // From this step's first position on, the copy holds leftovers, perhaps NaN. Those lanes point ldmatrix at the new
    // keys and values instead, which supplies the step's own positions and keeps the masked ones finite.
    const Segment& segment = self.shared.plan.segments[part.segment];
    const int new_key = start + self.lane % 16 - segment.position;
    const bool cached = new_key < 0;
    const uint16_t* fresh = vector_at(self, queries_of(part) + 2 * min(new_key, new_keys_of(part, segment) - 1));
    const uint8_t* keys =
        cached ? tile + self.lane / 8 % 2 * Cache::kEightPositionsBytes + self.lane / 16 * 128 + self.lane % 8 * 16
               : reinterpret_cast<const uint8_t*>(fresh + self.lane / 16 * 8);
    const uint8_t* values = keys + (cached ? Cache::kKeyBytes : 2 * kStride);
    const int step_bytes = cached ? 256 : 32, newest = kv_index_of(segment, row) - start;
    uint32_t visible = 0xFFFF;
    if constexpr (Op::kIsOneToken) {
      visible = ((2u << min(newest, 15)) - 1) & ~0u << (Op::kWindow ? max(part.first - start, 0) : 0);
    } else if (Op::kIsChunked || start + kTilePositions > segment.position ||
               (Op::kWindow && start < part.first + Op::kTokens)) {
      visible = Cache::visible_keys(self.shared.plan, segment, row, start);
    }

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
      const float score = softmax.scorer(dots[i / 2][0][i % 2] + dots[i / 2][1][i % 2], newest - at);
      scores[i] = visible >> at & 1 ? score : -INFINITY;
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

  static MPKC_DEVICE uint16_t* output_of(const Task& task, const Part& part, int query) {
    const int row = part.row + (Op::kTokens > 1 ? query / Op::kHeads : 0),
              head = Op::kTokens > 1 ? query % Op::kHeads : query;
    return operand(task, Op::kOutput) + row * row_stride(Op::kKvHeads * Op::kGqaRatio * kDim) + task.column +
           head * kDim;
  }
  // Tokens and splits rise together, so their sum tells the parts apart.
  static MPKC_DEVICE float* partial_of(const Task& task, const Part& part, int split) {
    const int index = task.tile / Op::kKvSplits * (Op::kKvSplits + kMaxRows) + split + part.row;
    return operand<float>(task, Op::kPartials) + index * kQueries * kStride;
  }

  static MPKC_DEVICE void merge_warps(const Task& task, Compute& self, const Part& part, int heads) {
    MPKC_UNROLL
    for (int i = 0; i < ceil_div(kQueries * kDim, kComputeThreads); ++i) {
      const int item = i * kComputeThreads + self.thread, query = item / kDim, dim = item % kDim;
      if (query >= queries_of(part)) break;
      if (query % Op::kHeads >= heads) continue;
      const auto partial = [&](int warp, int column) { return self.scratch<float>(warp)[query * kStride + column]; };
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
        sum = Cache::with_sink(task, task.column / kDim + query % Op::kHeads, top, sum);
        ptx::store_polled(output_of(task, part, query) + dim, ptx::from_float(T{}, value * ptx::reciprocal(sum)));
      } else {
        float* stored = partial_of(task, part, task.tile % Op::kKvSplits) + query * kStride;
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
    uint32_t& is_last = *reinterpret_cast<uint32_t*>(self.shared.block_scratch + kBlockScratchBytes - 4);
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
    for (int item = self.thread; item < queries_of(part) * kQuads; item += kComputeThreads) {
      const int query = item / kQuads, dim = item % kQuads * 4;
      if (query % Op::kHeads >= heads) continue;
      const auto result_of = [&](int split) { return partial_of(task, part, split) + query * kStride; };
      PartialMerge<kBatch> merged;
      MPKC_NO_UNROLL
      for (int first = part.first_split; first <= part.last_split; first += kBatch) {
        merged.load(result_of, first, part.last_split, dim, kPaddedDim);
        merged.add(first, part.last_split);
      }
      merged.sum = Cache::with_sink(task, task.column / kDim + query % Op::kHeads, merged.top, merged.sum);
      MPKC_UNROLL
      for (int i = 0; i < 4; ++i) {
        if (dim + i < kDim)
          ptx::store_polled(output_of(task, part, query) + dim + i, ptx::from_float(T{}, merged.output(i)));
      }
    }
  }
};

}  // namespace mpkc
