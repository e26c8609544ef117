// This attention task has generated queries, keys, values and scores, and so takes any mask or bias.
//
// A unit is 16 queries and Op::kChunk columns of the values. Warps take tiles of 16 keys in turn, each with its own
// running softmax, and are merged in a fixed order. Operands go straight to registers, as in matmul.cuh.
#pragma once

#include "device/tasks/generic/frame.cuh"

namespace mpkc {

// Op has the generated functions query(), key(), value(), score(), hidden() and store(). A task's columns are its
// units.
template <class Op>
struct MaskedAttention : LoadsNothing {
  using T = typename Op::Type;
  static constexpr int kSteps = ceil_div(Op::kHeadDim, 32), kHalves = Op::kChunk / 64, kTiles = ceil_div(Op::kKeys, 16);
  static constexpr int kWarps = kTiles < kComputeWarps ? kTiles : kComputeWarps, kStride = 68;
  static constexpr int kChunks = ceil_div(Op::kValueDim, Op::kChunk), kBlocks = ceil_div(Op::kQueries, 16);

  static MPKC_DEVICE void run(const Task& task, Compute& self) {
    self.await_inputs();
    MPKC_NO_UNROLL
    for (int index = task.column; index < int(task.column + task.columns); ++index) {
      const Unit unit = {
          {task, self, 0}, index / kChunks / kBlocks, index / kChunks % kBlocks * 16, index % kChunks * Op::kChunk};
      Softmax softmax;
      if (self.warp < kWarps) attend(self, unit, softmax);
      MPKC_UNROLL
      for (int half = 0; half < kHalves; ++half) {
        if (half || index > int(task.column)) self.sync();
        if (self.warp < kWarps) share(self, half, softmax);
        self.sync();
        finish(self, unit, unit.column + half * 64);
      }
    }
  }

 private:
  // Queries and keys past the end repeat the last.
  struct Unit {
    Frame frame;
    int batch, query, column;
    MPKC_DEVICE int query_at(int offset) const { return min(query + offset, Op::kQueries - 1); }
  };
  static MPKC_DEVICE int key_at(int tile, int offset) { return min(tile * 16 + offset, Op::kKeys - 1); }

  // A lane has parts of two queries, 8 apart. Column n of output[half][j] is that of the values' piece n, element j.
  struct Softmax {
    float top[2] = {-INFINITY, -INFINITY}, sum[2] = {}, output[kHalves][8][4] = {};
  };

  // Scores are ordered as the two accumulators of a tile hold them: by half of the keys, then by query, then by key.
  static MPKC_DEVICE int query_of(const Compute& self, int score) { return self.lane / 4 + score % 4 / 2 * 8; }
  static MPKC_DEVICE int key_of(const Compute& self, int score) {
    return score / 4 * 8 + self.lane % 4 * 2 + score % 2;
  }

  static MPKC_DEVICE void attend(Compute& self, const Unit& unit, Softmax& softmax) {
    Words4 queries[kSteps][2];
    MPKC_UNROLL
    for (int i = 0; i < 2 * kSteps; ++i) {
      const int piece = i / 2 * 4 + self.lane % 4, query = unit.query_at(self.lane / 4 + i % 2 * 8);
      queries[i / 2][i % 2] = piece * 8 < Op::kHeadDim ? Op::query(unit.frame, unit.batch, query, piece) : Words4{};
    }
    constexpr int kTurns = ceil_div(kTiles, kWarps), kBatch = kTurns < 8 ? kTurns : 8;
    MPKC_NO_UNROLL
    for (int first = self.warp; first < kTiles; first += kBatch * kWarps) {
      // Most of a static cache is masked. Finding that out first would only delay a single tile.
      uint32_t seen = 1;
      if constexpr (kTurns > 1) seen = tiles_seen<kBatch>(self, unit, first);
      MPKC_NO_UNROLL
      for (; seen; seen &= seen - 1) attend_tile(self, unit, first + ptx::lowest_bit(seen) * kWarps, queries, softmax);
    }
  }

  template <int kBatch>
  static MPKC_DEVICE uint32_t tiles_seen(Compute& self, const Unit& unit, int first) {
    bool hidden[kBatch];
    MPKC_UNROLL
    for (int turn = 0; turn < kBatch; ++turn) {
      hidden[turn] = true;
      MPKC_UNROLL
      for (int i = 0; i < (Op::kQueries > 1 ? 8 : 1); ++i) {
        const int query = unit.query_at(self.lane / 16 + 2 * i);
        hidden[turn] &= Op::hidden(unit.frame, unit.batch, query, key_at(first + turn * kWarps, self.lane % 16));
      }
    }
    uint32_t seen = 0;
    MPKC_UNROLL
    for (int turn = 0; turn < kBatch; ++turn)
      seen |= (ptx::ballot(!hidden[turn]) && first + turn * kWarps < kTiles) << turn;
    return seen;
  }

  static MPKC_DEVICE void attend_tile(Compute& self, const Unit& unit, int tile, const Words4 (&queries)[kSteps][2],
                                      Softmax& softmax) {
    Words4 keys[kSteps][2], values[kHalves][4];
    MPKC_UNROLL
    for (int i = 0; i < 2 * kSteps; ++i) {
      const int piece = i / 2 * 4 + self.lane % 4, key = key_at(tile, self.lane / 4 + i % 2 * 8);
      keys[i / 2][i % 2] = piece * 8 < Op::kHeadDim ? Op::key(unit.frame, unit.batch, key, piece) : Words4{};
    }
    MPKC_UNROLL
    for (int i = 0; i < 4 * kHalves; ++i) {
      const int piece = unit.column / 8 + i / 4 * 8 + self.lane / 4,
                key = key_at(tile, key_of(self, i % 4 / 2 * 4 + i % 2));
      values[i / 4][i % 4] = piece * 8 < Op::kValueDim ? Op::value(unit.frame, unit.batch, key, piece) : Words4{};
    }
    float dots[2][4] = {}, scores[8], top[2] = {softmax.top[0], softmax.top[1]};
    MPKC_UNROLL
    for (int i = 0; i < 2 * kSteps; ++i)
      multiply_pieces<T>(dots[i % 2], queries[i / 2][0], queries[i / 2][1], keys[i / 2][i % 2]);
    MPKC_UNROLL
    for (int i = 0; i < 8; ++i) {
      const int key = key_of(self, i);
      scores[i] =
          Op::score(unit.frame, unit.batch, unit.query_at(query_of(self, i)), key_at(tile, key), dots[i / 4][i % 4]);
      if (Op::kKeys % 16 && tile * 16 + key >= Op::kKeys) scores[i] = -INFINITY;
      top[i % 4 / 2] = fmaxf(top[i % 4 / 2], scores[i]);
    }
    float keep[2];
    MPKC_UNROLL
    for (int row = 0; row < 2; ++row) {
      top[row] = warp_max<4>(top[row]);
      keep[row] = weight_of(softmax.top[row], top[row]);
      softmax.top[row] = top[row];
      softmax.sum[row] *= keep[row];
    }
    MPKC_UNROLL
    for (int i = 0; i < 8; ++i) softmax.sum[i % 4 / 2] += scores[i] = weight_of(scores[i], top[i % 4 / 2]);
    const Words4 weights = narrow_piece<T>([&](int i) { return scores[i]; });
    MPKC_UNROLL
    for (int i = 0; i < 8 * kHalves; ++i) {
      float (&output)[4] = softmax.output[i / 8][i % 8];
      output[0] *= keep[0];
      output[1] *= keep[0];
      output[2] *= keep[1];
      output[3] *= keep[1];
      const auto pair = [&](int key) {
        return bits_at(values[i / 8][key], i % 8) | bits_at(values[i / 8][key + 1], i % 8) << 16;
      };
      ptx::mma(T{}, output, weights, pair(0), pair(2));
    }
  }

  // The difference comes first, because a mask may be the lowest float.
  static MPKC_DEVICE float weight_of(float score, float top) {
    return ptx::exp2((score - (top == -INFINITY ? 0 : top)) * kLog2E);
  }

  static MPKC_DEVICE void share(Compute& self, int half, const Softmax& softmax) {
    MPKC_UNROLL
    for (int row = 0; row < 2; ++row) {
      float* mine = self.scratch<float>(self.warp) + (self.lane / 4 + row * 8) * kStride;
      MPKC_UNROLL
      for (int i = 0; i < 16; ++i) mine[self.lane % 4 * 16 + i] = softmax.output[half][i % 8][row * 2 + i / 8];
      const float sum = warp_sum<4>(softmax.sum[row]);
      if (self.lane % 4 == 0) {
        mine[64] = softmax.top[row];
        mine[65] = sum;
      }
    }
  }

  static MPKC_DEVICE void finish(Compute& self, const Unit& unit, int first_column) {
    constexpr int kColumns = Op::kValueDim <= 32 ? 32 : 64, kRows = Op::kQueries < 16 ? Op::kQueries : 16;
    const int column = self.thread % kColumns;
    const auto row_of = [&](int turn) { return (turn * kComputeThreads + self.thread) / kColumns; };
    store_in_batches<ceil_div(kRows * kColumns, kComputeThreads)>(
        [&](int turn) {
          const auto partial = [&](int warp, int at) { return self.scratch<float>(warp)[row_of(turn) * kStride + at]; };
          float top = -INFINITY, sum = 0, value = 0;
          MPKC_UNROLL
          for (int warp = 0; warp < kWarps; ++warp) top = fmaxf(top, partial(warp, 64));
          MPKC_UNROLL
          for (int warp = 0; warp < kWarps; ++warp) {
            const float weight = weight_of(partial(warp, 64), top);
            sum += weight * partial(warp, 65);
            value += weight * partial(warp, column);
          }
          const bool zeroed = (Op::kZeroIfMasked && sum == 0) || (Op::kZeroIfNan && sum != sum);
          return Op::store(unit.frame, unit.batch, unit.query_at(row_of(turn)),
                           min(first_column + column, Op::kValueDim - 1), zeroed ? 0 : value * ptx::reciprocal(sum));
        },
        [&](int turn) { return unit.query + row_of(turn) < Op::kQueries && first_column + column < Op::kValueDim; });
  }
};

}  // namespace mpkc
