// A round holds the weights of some groups and chunks in a warp's registers, and multiplies them by the warp's copy of
// the input. There are three kinds, which provide:
//   kMaxCells       how many (group, chunk) pairs the registers hold;
//   Sums            a pass's accumulators;
//   take            moves the weights from the ring to registers;
//   multiply        adds their products. `input` is the first chunk's slots, one for each token;
//   for_each_sum    visits a lane's (token, weight row, sum).
#pragma once

#include <type_traits>

#include "device/formats/quantised_matrix.cuh"

namespace mpkc {

// A slot has a warp's 128 columns of one token, and is padded against bank conflicts.
constexpr int kSlotBytes = kUnitColumns * 2 + 16;

// A pass runs through the chunks of kMatrices matrices, one after another, and adds all their products. The input has a
// slot for each matrix.
template <class Op, int kMatrices>
struct PassWeights : WeightMatrix<Op, Op::kK> {
  using Matrix = WeightMatrix<Op, Op::kK>;
  static constexpr int kChunks = kMatrices * Matrix::kChunks;

  static MPKC_DEVICE int matrix_of(int chunk) { return kMatrices == 1 ? 0 : uint32_t(chunk) / Matrix::kChunks; }
  static MPKC_DEVICE int within_matrix(int chunk) { return chunk - matrix_of(chunk) * Matrix::kChunks; }

  // Says whether a round of kRoundChunks, from the chunk `first` on, has the chunk at `offset`.
  template <int kRoundChunks>
  static MPKC_DEVICE bool has_chunk(int first, int offset) {
    return kChunks % kRoundChunks == 0 || first + offset < kChunks;
  }
  static MPKC_DEVICE bool has_block(Compute& self, int chunk, int block) {
    return Matrix::has_block(self, within_matrix(chunk), block);
  }
};

// The weights wait as 16-bit fragments, so nothing is left to decode once the input has come. They are operand B.
template <class Op, class Weights, int kGroups>
struct DecodedRound {
  // Each group has independent accumulators, so that one mma needn't wait for the last.
  static constexpr int kM = Op::kM, kChains = Op::kGroups == 1 ? 4 : Op::kGroups < 4 ? 2 : 1;
  static constexpr int kMaxCells = ArchTraits::kDecodeRoundStages;
  using Sums = float[kGroups][kChains][4];
  template <int kChunks>
  using Held = Words4[kChunks][kGroups][kUnitBlocks];

  template <int kChunks>
  static MPKC_DEVICE void take(Compute& self, int first, int groups, Held<kChunks>& weights) {
    MPKC_UNROLL
    for (int c = 0; c < kChunks; ++c) {
      MPKC_UNROLL
      for (int g = 0; g < kGroups; ++g) {
        if (Weights::template has_chunk<kChunks>(first, c) && (g == 0 || g < groups)) {
          const RingStage stage = self.take_stage();
          Weights::decode_chunk(self, stage, Weights::within_matrix(first + c), weights[c][g]);
          self.release_stages(stage);
        } else {
          MPKC_UNROLL
          for (int b = 0; b < kUnitBlocks; ++b) weights[c][g][b] = {};
        }
      }
    }
  }

  template <int kChunks>
  static MPKC_DEVICE void multiply(Compute& self, int first, const uint8_t* input, const Held<kChunks>& weights,
                                   Sums& sums) {
    using T = typename Op::Type;
    // With M up to 8, one ldmatrix holds a whole block's A fragments; rows past kM repeat earlier ones.
    constexpr int kLanesAcrossRows = kM > 8 ? 16 : 8;
    input += self.lane % kM * kSlotBytes + self.lane / kLanesAcrossRows * 16;
    MPKC_UNROLL
    for (int c = 0; c < kChunks; ++c) {
      MPKC_UNROLL
      for (int b = 0; b < kUnitBlocks; ++b) {
        if (!Weights::template has_chunk<kChunks>(first, c) || !Weights::has_block(self, first + c, b)) continue;
        const uint8_t* block = input + c * kM * kSlotBytes + b * kBlockColumns * 2;
        Words4 front = ptx::load_matrices(block), back;
        if constexpr (kM > 8) {
          back = ptx::load_matrices(block + 32);
        } else {
          back = {front.z, 0, front.w, 0};
          front = {front.x, 0, front.y, 0};
        }
        MPKC_UNROLL
        for (int g = 0; g < kGroups; ++g) {
          ptx::mma(T{}, sums[g][2 * b % kChains], front, weights[c][g][b].x, weights[c][g][b].y);
        }
        MPKC_UNROLL
        for (int g = 0; g < kGroups; ++g) {
          ptx::mma(T{}, sums[g][(2 * b + 1) % kChains], back, weights[c][g][b].z, weights[c][g][b].w);
        }
      }
    }
  }

  template <class Visit>
  static MPKC_DEVICE void for_each_sum(int lane, const Sums& sums, Visit visit) {
    MPKC_UNROLL
    for (int i = 0; i < (kM > 8 ? 4 : 2); ++i) {
      MPKC_UNROLL
      for (int g = 0; g < kGroups; ++g) {
        float sum = sums[g][0][i];
        MPKC_UNROLL
        for (int chain = 1; chain < kChains; ++chain) sum += sums[g][chain][i];
        visit(lane / 4 + i / 2 * 8, g * kGroupRows + lane % 4 * 2 + i % 2, sum);
      }
    }
  }
};

// For up to 4 tokens the same fragments are operand A, which halves the mma. A block's 32 columns are folded: the upper
// 8 rows of A have its first and third quarter, and the lower 8 rows the others. Each token has a column of B for
// either set, so its product is the sum of two elements of the result, which lie in one lane.
template <class Op, class Weights, int kGroups>
struct FoldedRound : DecodedRound<Op, Weights, kGroups> {
  using Base = DecodedRound<Op, Weights, kGroups>;
  using Base::kChains;
  using Base::kM;
  using typename Base::Sums;

  template <int kChunks>
  static MPKC_DEVICE void multiply(Compute& self, int first, const uint8_t* input,
                                   const typename Base::template Held<kChunks>& weights, Sums& sums) {
    // One ldmatrix holds the B fragments of two blocks; tokens past kM repeat earlier ones.
    input += self.lane / 2 % kM * kSlotBytes + self.lane % 2 * 16 + self.lane / 8 * 32;
    MPKC_UNROLL
    for (int c = 0; c < kChunks; ++c) {
      Words4 tokens = {};
      MPKC_UNROLL
      for (int b = 0; b < kUnitBlocks; ++b) {
        // With `break`, nvcc keeps the sums in local memory on sm_120a.
        if (!Weights::template has_chunk<kChunks>(first, c) || !Weights::has_block(self, first + c, b)) continue;
        if (b % 2 == 0) tokens = ptx::load_matrices(input + c * kM * kSlotBytes + b * kBlockColumns * 2);
        MPKC_UNROLL
        for (int g = 0; g < kGroups; ++g) {
          ptx::mma(typename Op::Type{}, sums[g][b % kChains], weights[c][g][b], b % 2 ? tokens.z : tokens.x,
                   b % 2 ? tokens.w : tokens.y);
        }
      }
    }
  }

  template <class Visit>
  static MPKC_DEVICE void for_each_sum(int lane, const Sums& sums, Visit visit) {
    MPKC_UNROLL
    for (int g = 0; g < kGroups; ++g) {
      float sum = sums[g][0][0] + sums[g][0][3];
      MPKC_UNROLL
      for (int chain = 1; chain < kChains; ++chain) sum += sums[g][chain][0] + sums[g][chain][3];
      visit(lane % 4, g * kGroupRows + lane / 4, sum);
    }
  }
};

// The weights wait as codes. Below 12 bits, instructions bound a step as much as bytes do, so two groups are operand A,
// which halves the mma for up to 8 tokens. A scale multiplies the float32 sum of its run, so no weight is rounded.
template <class Op, class Weights, int kGroups>
struct QuantisedRound {
  using Unit = typename Weights::Unit;
  static constexpr int kM = Op::kM, kGroupPairs = ceil_div(kGroups, 2), kBands = ceil_div(kM, 8);
  // Beyond 16 cells, the unrolled round would crowd the instruction cache.
  static constexpr int kMaxCells = min<int>(ArchTraits::kDecodeCodeRegisters / Unit::kRegisters, 16);
  using Sums = float[kGroupPairs][kBands][4];
  template <int kChunks>
  using Held = Unit[kChunks][kGroups];

  template <int kChunks>
  static MPKC_DEVICE void take(Compute& self, int first, int, Held<kChunks>& units) {
    constexpr int kStageGroups = Weights::stage_groups(kGroups);
    MPKC_UNROLL
    for (int c = 0; c < kChunks; ++c) {
      // A warp past K reads the first unit, and a group past the tile whatever the stage holds. Neither is used.
      const int offset = Weights::has_block(self, first + c, 0) ? self.warp * Unit::kBytes : 0;
      MPKC_UNROLL
      for (int start = 0; start < kGroups; start += kStageGroups) {
        const int end = min(start + kStageGroups, +kGroups);
        if (Weights::template has_chunk<kChunks>(first, c)) {
          const RingStage stage = self.take_stage();
          MPKC_UNROLL
          for (int g = start; g < end; ++g)
            units[c][g].load(stage.data + (g - start) * Weights::kCellBytes + offset, self.lane);
          self.release_stages(stage);
        } else {
          MPKC_UNROLL
          for (int g = start; g < end; ++g) units[c][g] = {};
        }
      }
    }
  }

  template <int kChunks>
  static MPKC_DEVICE void multiply(Compute& self, int first, const uint8_t* input, const Held<kChunks>& units,
                                   Sums& sums) {
    // One ldmatrix holds a block's B fragments for 8 tokens; those past kM repeat earlier ones.
    input += self.lane % min(kM, 8) * kSlotBytes + self.lane / 8 * 16;
    MPKC_UNROLL
    for (int c = 0; c < kChunks; ++c) {
      if (Weights::template has_chunk<kChunks>(first, c) && Weights::has_block(self, first + c, 0))
        multiply_chunk(input + c * kM * kSlotBytes, units[c], sums);
    }
  }

  template <class Visit>
  static MPKC_DEVICE void for_each_sum(int lane, const Sums& sums, Visit visit) {
    MPKC_UNROLL
    for (int g = 0; g < kGroups; ++g) {
      MPKC_UNROLL
      for (int i = 0; i < min(kM, 2) * kBands; ++i)
        visit(i / 2 * 8 + lane % 4 * 2 + i % 2, g * kGroupRows + lane / 4, sums[g / 2][i / 2][g % 2 * 2 + i % 2]);
    }
  }

 private:
  static MPKC_DEVICE void multiply_chunk(const uint8_t* input, const Unit (&units)[kGroups], Sums& sums) {
    using T = typename Op::Type;
    const auto values = [&](int g, int pair) { return g < kGroups ? units[g % kGroups].template values<T>(pair) : 0; };
    Sums run_sums = {};
    Words4 tokens[kBands];
    MPKC_UNROLL
    for (int pair = 0; pair < Unit::kPairs; pair += 2) {
      MPKC_UNROLL
      for (int band = 0; band < kBands && pair % 4 == 0; ++band)
        tokens[band] = ptx::load_matrices(input + band * 8 * kSlotBytes + pair * 16);
      MPKC_UNROLL
      for (int g = 0; g < kGroups; g += 2) {
        const Words4 weights = {values(g, pair), values(g + 1, pair), values(g, pair + 1), values(g + 1, pair + 1)};
        MPKC_UNROLL
        for (int band = 0; band < kBands; ++band) {
          const Words4 b = tokens[band];
          ptx::mma(T{}, run_sums[g / 2][band], weights, pair % 4 ? b.z : b.x, pair % 4 ? b.w : b.y);
        }
      }
      if ((pair + 2) % Unit::kRunPairs == 0) end_run(units, pair / Unit::kRunPairs, run_sums, sums);
    }
  }

  static MPKC_DEVICE void end_run(const Unit (&units)[kGroups], int run, Sums& run_sums, Sums& sums) {
    MPKC_UNROLL
    for (int g = 0; g < 2 * kGroupPairs; ++g) {
      const float scale = g < kGroups ? units[g % kGroups].scale(run) : 0;
      MPKC_UNROLL
      for (int i = 0; i < 2 * kBands; ++i) {
        float& run_sum = run_sums[g / 2][i / 2][g % 2 * 2 + i % 2];
        float& sum = sums[g / 2][i / 2][g % 2 * 2 + i % 2];
        sum = fmaf(run_sum, scale, sum);
        run_sum = 0;
      }
    }
  }
};

template <class Op, class Weights, int kGroups>
using FastestRound = std::conditional_t<
    Op::kWeightFormat == WeightFormat::kQuantised, QuantisedRound<Op, Weights, kGroups>,
    std::conditional_t<Op::kM <= 4, FoldedRound<Op, Weights, kGroups>, DecodedRound<Op, Weights, kGroups>>>;

}  // namespace mpkc
