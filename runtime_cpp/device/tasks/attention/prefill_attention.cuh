// This task is tiled causal attention for a prefill step, whose keys and values are already in the KV cache.
//
// A query is a token and a head of one KV head's group. Each segment's queries are cut into blocks of 128, and the
// tasks of that KV head take the blocks in turn. A warp keeps 16 queries in registers while the context streams past.
#pragma once

#include "device/tasks/attention/kv_cache.cuh"
#include "device/tasks/common/pieces.cuh"

namespace mpkc {

// The queries are those that Append has rotated.
template <class Op>
struct PrefillAttention {
  using T = typename Op::Type;
  using Cache = KvCache<Op>;
  static constexpr int kDim = Cache::kDim, kPaddedDim = Cache::kPaddedDim, kSteps = Cache::kSteps;
  static constexpr int kSpan = Cache::kSpanPositions;
  // This many tiles of a span have their scores in registers together.
  static constexpr int kTiles = kPaddedDim > ArchTraits::kMaxDimOfWholeStage ? 1 : Cache::kSpanTiles,
                       kTilesPositions = 16 * kTiles;
  static constexpr int kWarpQueries = 16, kBlockQueries = kWarpQueries * kComputeWarps,
                       kHeads = Op::kKvHeads * Op::kGqaRatio;

  static MPKC_DEVICE void load(const Task& task, Loader& loader) {
    const StepPlan* plan = loader.await_plan();
    if (!plan || !loader.await_inputs()) return;
    const auto load = [&](const void* from, uint32_t bytes) { return loader.load_prefill(from, bytes); };
    for_each_block(task, *plan, [&](const Queries& block) {
      return Cache::load_spans(task, loader.launch, block.segment.slot, task.tile / Op::kHeadTasks, block.first_seen(),
                               block.end_seen(), load);
    });
  }

  static MPKC_DEVICE void run(const Task& task, Compute& self) {
    self.await_inputs();
    for_each_block(task, self.shared.plan, [&](const Queries& block) {
      self.spare_registers();
      attend(task, self, block);
      return true;
    });
  }

 private:
  // Queries are counted within the segment, by token and then by head.
  struct Queries {
    const Segment& segment;
    int first, end;

    MPKC_DEVICE int position_of(int query) const { return segment.position + min(query, end - 1) / Op::kGqaRatio; }
    MPKC_DEVICE int first_seen() const { return Cache::first_seen_from(position_of(first)); }
    MPKC_DEVICE int end_seen() const { return position_of(end) + 1; }
  };

  template <class Visit>
  static MPKC_DEVICE void for_each_block(const Task& task, const StepPlan& plan, Visit visit) {
    int turn = 0;
    MPKC_NO_UNROLL
    for (const Segment* segment = plan.segments; segment < plan.segments + plan.segment_count; ++segment) {
      const int queries = segment->rows * Op::kGqaRatio;
      MPKC_NO_UNROLL
      for (int first = 0; first < queries; first += kBlockQueries, turn = (turn + 1) % (2 * Op::kHeadTasks)) {
        // Tasks take turns back and forth, so that a task with an early, short block also gets a late one.
        if (min(turn, 2 * Op::kHeadTasks - 1 - turn) != int(task.tile % Op::kHeadTasks)) continue;
        if (!visit(Queries{*segment, first, min(first + kBlockQueries, queries)})) return;
      }
    }
  }

  // Where registers are few, this many mma steps of the queries stay in scratch.
  static constexpr int kParkedSteps = ArchTraits::kParksQueries ? kWarpScratchBytes / 512 : 0;
  static MPKC_DEVICE Words4& parked(Compute& self, int step) {
    return self.scratch<Words4>(self.warp)[step * 32 + self.lane];
  }

  // A lane has parts of two queries, 8 apart.
  struct Softmax {
    float slope[2], top[2] = {-INFINITY, -INFINITY}, sum[2] = {}, output[2 * kSteps][4] = {};
  };

  static MPKC_DEVICE void attend(const Task& task, Compute& self, const Queries& block) {
    const int first = block.first + self.warp * kWarpQueries, mine = first + self.lane / 4;
    const Queries warp_queries = {block.segment, first, min(first + kWarpQueries, block.end)};
    const auto row_of = [&](int query) { return block.segment.row + query / Op::kGqaRatio; };
    const auto head_of = [&](int query) { return task.tile / Op::kHeadTasks * Op::kGqaRatio + query % Op::kGqaRatio; };

    Words4 queries[kSteps];
    MPKC_UNROLL
    for (int step = 0; step < kSteps; ++step) {
      const auto pair = [&](int half, int offset) {
        const int query = min(mine + 8 * half, block.end - 1);
        const int column = head_of(query) * kPaddedDim + step * 16 + offset + self.lane % 4 * 2;
        return ptx::load(reinterpret_cast<const uint32_t*>(operand(task, Op::kQueries) +
                                                           panel_offset(row_of(query), column, kHeads * kPaddedDim)));
      };
      Words4& query = step < kParkedSteps ? parked(self, step) : queries[step];
      query = {pair(0, 0), pair(1, 0), pair(0, 8), pair(1, 8)};
    }

    Softmax softmax = {{Cache::slope_of(task, head_of(mine)), Cache::slope_of(task, head_of(mine + 8))}};
    const int positions[2] = {warp_queries.position_of(mine), warp_queries.position_of(mine + 8)};
    const int warp_first = warp_queries.first_seen(), warp_end = first < block.end ? warp_queries.end_seen() : 0,
              end = block.end_seen();
    // Between these positions, every query of the warp sees every key.
    const int plain_first = Cache::first_seen_from(warp_end - 1), plain_end = warp_queries.position_of(first) + 1;
    MPKC_NO_UNROLL
    for (int start = block.first_seen() / kSpan * kSpan; start < end; start += kSpan) {
      const RingStage stage = self.take_stage();
      const auto attend_from = [&](int at, const uint8_t* tiles) {
        if (at + kTilesPositions > warp_first && at < warp_end) {
          const bool masked = at < plain_first || at + kTilesPositions > plain_end;
          const int newest[2] = {positions[0] - at, positions[1] - at};
          ptx::sync_warp();
          attend_tiles(self, tiles, warp_end - 1 - at, masked, newest, queries, softmax);
        }
      };
      if constexpr (kTilesPositions == kSpan) {
        attend_from(start, stage.data);
      } else {
        MPKC_NO_UNROLL
        for (int tile = 0; tile < Cache::kSpanTiles; ++tile)
          attend_from(start + 16 * tile, stage.data + tile * Cache::kTileBytes);
      }
      self.release_stages(stage);
    }

    self.spare_registers();
    MPKC_UNROLL
    for (int half = 0; half < 2; ++half) {
      const float scale = ptx::reciprocal(warp_sum<4>(softmax.sum[half]));
      const int query = mine + 8 * half;
      if (query >= block.end) continue;
      const auto output = [&](int dim) {
        return operand(task, Op::kOutput) + panel_offset(row_of(query), head_of(query) * kDim + dim, kHeads * kDim);
      };
      MPKC_UNROLL
      for (int n = 0; n < 2 * kSteps; ++n) {
        const int dim = n * 8 + self.lane % 4 * 2;
        const uint32_t pair =
            ptx::from_float_pair(T{}, softmax.output[n][2 * half] * scale, softmax.output[n][2 * half + 1] * scale);
        if constexpr (kDim % 2 == 0) {
          if (dim < kDim) *reinterpret_cast<uint32_t*>(output(dim)) = pair;
        } else {
          if (dim < kDim) *output(dim) = pair;
          if (dim + 1 < kDim) *output(dim + 1) = pair >> 16;
        }
      }
    }
  }

  // `last` is the warp's last position, and `newest` has the lane's two. All count from the start of the first tile.
  static MPKC_DEVICE void attend_tiles(Compute& self, const uint8_t* tiles, int last, bool masked,
                                       const int (&newest)[2], const Words4 (&queries)[kSteps], Softmax& softmax) {
    // Past the last position there may be NaN, which a weight of zero wouldn't hide. Those lanes read the last again.
    const uint8_t* keys[kTiles];
    MPKC_UNROLL
    for (int tile = 0; tile < kTiles; ++tile) {
      const uint32_t at = min(tile * 16 + self.lane % 16, last);
      keys[tile] = tiles + at / 16 * Cache::kTileBytes + (self.lane / 16 * 16 + at % 16) * 16;
    }
    float scores[2 * kTiles][4] = {};
    MPKC_UNROLL
    for (int step = 0; step < kSteps; ++step) {
      const Words4 query = step < kParkedSteps ? parked(self, step) : queries[step];
      MPKC_UNROLL
      for (int tile = 0; tile < kTiles; ++tile) {
        const Words4 key = ptx::load_matrices(keys[tile] + step * 512);
        ptx::mma(T{}, scores[2 * tile], query, key.x, key.z);
        ptx::mma(T{}, scores[2 * tile + 1], query, key.y, key.w);
      }
    }
    const auto for_each_score = [&](auto visit) {
      MPKC_UNROLL
      for (int i = 0; i < 8 * kTiles; ++i)
        visit(scores[i / 4][i % 4], i % 4 / 2, i / 4 * 8 + self.lane % 4 * 2 + i % 2);
    };
    for_each_score([&](float& score, int half, int at) {
      score = Cache::score_of(score, softmax.slope[half], newest[half] - at);
    });
    if (masked) {
      for_each_score([&](float& score, int half, int at) {
        if (at > newest[half] || (Op::kWindow && at <= newest[half] - Op::kWindow)) score = -INFINITY;
      });
    }
    float top[2] = {softmax.top[0], softmax.top[1]}, keep[2];
    for_each_score([&](float score, int half, int) { top[half] = fmaxf(top[half], score); });
    MPKC_UNROLL
    for (int half = 0; half < 2; ++half) {
      const float before = softmax.top[half];
      softmax.top[half] = top[half] = warp_max<4>(top[half]);
      if (Op::kWindow && top[half] == -INFINITY) top[half] = 0;  // The query's window starts in a later span.
      keep[half] = ptx::exp2(before - top[half]);
      softmax.sum[half] *= keep[half];
    }
    for_each_score([&](float& score, int half, int) { softmax.sum[half] += score = ptx::exp2(score - top[half]); });
    MPKC_UNROLL
    for (int i = 0; i < 8 * kSteps; ++i) softmax.output[i / 4][i % 4] *= keep[i % 4 / 2];

    MPKC_UNROLL
    for (int tile = 0; tile < kTiles; ++tile) {
      const Words4 weights = narrow_piece<T>([&](int i) { return scores[2 * tile + i / 4][i % 4]; });
      MPKC_UNROLL
      for (int step = 0; step < kSteps; ++step) {
        const Words4 value = ptx::load_matrices_transposed(keys[tile] + Cache::kKeyBytes + step * 512);
        ptx::mma(T{}, softmax.output[2 * step], weights, value.x, value.y);
        ptx::mma(T{}, softmax.output[2 * step + 1], weights, value.z, value.w);
      }
    }
  }
};

}  // namespace mpkc
