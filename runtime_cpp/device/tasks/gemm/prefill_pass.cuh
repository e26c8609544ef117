// This is the GEMM of a prefill step. A pass multiplies a panel of 128 tokens by up to Op::kGroups groups of weight
// rows, over all of K. It reads the same weights as a decode step does.
//
// A round is 128 columns: two panels of the input, and up to four stages with a unit of 8 groups each. The two
// warpgroups take those stages in turn, and each warp two of the groups. The weights are multiplied from registers, so
// each is decoded once; while one warpgroup does that, the other has the tensor cores.
#pragma once

#include "device/formats/matrix.cuh"
#include "device/tasks/common/pieces.cuh"
#include "device/worker/loader.cuh"

namespace mpkc {

struct Panels {
  const uint8_t *front, *back;
};

// GemmSettings in mpkc/ops/linear.py describes the settings of Op. Op::kGroups is 16 or 32.
template <class Op>
struct PrefillPass {
  using T = typename Op::Type;
  using Weights = WeightMatrix<Op::kWeightFormat, Op::kK>;
  // A pass of 32 groups holds four stages at once, and 128 sums, which leave no registers for masking an odd K.
  static constexpr int kGroups =
      kNumStages < 5 || Op::kK % kPanelColumns ? 16 : min(Op::kGroups, ArchTraits::kPrefillGroups);
  static constexpr int kStageGroups = 8, kPanelRowBytes = kPanelColumns * 2;
  static constexpr int kTurns = kGroups / (2 * kStageGroups), kGroupBytes = Weights::kGroupBytes;
  static_assert(kGroups == 16 || kGroups == 32);

  static MPKC_DEVICE bool has_back_panel(int round) {
    return Op::kK % kUnitColumns == 0 || round * kUnitColumns + kPanelColumns < Op::kK;
  }

  // `load_panel` is called for each panel of the input in turn.
  template <class LoadPanel>
  static MPKC_DEVICE bool load(Loader& loader, const uint8_t* from, int groups, LoadPanel load_panel) {
    MPKC_NO_UNROLL
    for (int round = 0; round < Weights::kUnits; ++round, from += Weights::kUnitBytes) {
      const uint32_t bytes = Weights::template bytes_from<1>(round);
      MPKC_NO_UNROLL
      for (int first = 0; first < kGroups; first += kStageGroups) {
        if (first < groups && !loader.load_prefill<kStageGroups, kGroupBytes, Weights::kUnitBytes>(
                                  from + uint64_t(first) * kGroupBytes, bytes, groups - first))
          return false;
        if (first == kStageGroups && !(load_panel() && (!has_back_panel(round) || load_panel()))) return false;
      }
    }
    return true;
  }

  // `input.take(self, round)` gives the Panels, `input.release(self, round)` follows their use, and `input.close(self)`
  // the last. For each row and each piece of 8 outputs below `columns`, it calls `prepare(row, column)`, and then
  // `finish(row, column, products, prepared)`.
  template <class Input, class Prepare, class Finish>
  static MPKC_DEVICE void run(Compute& self, int rows, int columns, Input input, Prepare prepare, Finish finish) {
    self.locate();
    const int groups = ceil_div(columns * Op::kProducts, kGroupRows);
    Sums sums = {};
    MPKC_NO_UNROLL
    for (int round = 0; round < Weights::kUnits; ++round) {
      self.spare_registers();
      Panels panels;
      MPKC_UNROLL
      for (int turn = 0; turn < kTurns; ++turn) {
        const int left = groups - turn * 2 * kStageGroups;
        if (turn && left <= 0) break;
        Words4 weights[2][kUnitBlocks];
        take_weights(self, left, weights);
        if (turn == 0) panels = input.take(self, round);
        multiply(self, round, rows, left, weights, panels, sums[turn]);
      }
      input.release(self, round);
    }
    input.close(self);
    MPKC_NO_UNROLL
    for (int first = 0; first < min(rows, +kPanelRows); first += kScratchRows) {
      self.locate();
      finish_rows(self, first, rows, columns, sums, prepare, finish);
    }
  }

 private:
  // These are the products of each 8 tokens with the warp's 16 weight rows. Without wgmma, they are those of each 16
  // tokens with each of the warp's two groups.
  using Sums = float[kTurns][kPanelRows / 8][4];
  static constexpr int kScratchRows = 32, kScratchColumns = 32;
  // wgmma can't mask the input past K, which may hold anything.
  static constexpr bool kByWarpgroups = ptx::kHasWgmma && Op::kK % kPanelColumns == 0;

  static MPKC_DEVICE void take_weights(Compute& self, int groups, Words4 (&weights)[2][kUnitBlocks]) {
    const bool has_two = groups > kStageGroups;
    const RingStage first = self.take_stage(), second = has_two ? self.take_stage() : first;
    const uint8_t* units =
        self.shared.ring[self.warp < 4 ? first.index : second.index] + self.warp % 4 * 2 * Weights::kUnitBytes;
    MPKC_UNROLL
    for (int g = 0; g < 2; ++g) {
      if (2 * self.warp + g < groups) {
        Weights::decode(units + g * Weights::kUnitBytes, self.lane, self.launch, weights[g]);
      } else {
        MPKC_UNROLL
        for (Words4& block : weights[g]) block = {};
      }
    }
    if (has_two) {
      self.release_stages(first, second);
    } else {
      self.release_stages(first);
    }
  }

  // Rows that weren't loaded give sums that nobody reads.
  static MPKC_DEVICE void multiply(Compute& self, int round, int rows, int groups,
                                   const Words4 (&weights)[2][kUnitBlocks], Panels panels,
                                   float (&sums)[kPanelRows / 8][4]) {
    if ((kByWarpgroups ? self.warp / 4 * kStageGroups : 2 * self.warp) >= groups) return;
    if constexpr (kByWarpgroups) {
      multiply_by_warpgroup(round, weights, panels, sums);
    } else {
      MPKC_UNROLL
      for (int b = 0; b < kUnitBlocks; ++b) {
        const int left = Op::kK - round * kUnitColumns - b * kBlockColumns;
        if (Op::kK % kUnitColumns && left <= 0) break;
        multiply_block(self, rows, left, weights[0][b], weights[1][b], b < 2 ? panels.front : panels.back, b % 2, sums);
      }
    }
  }

  static MPKC_DEVICE void multiply_by_warpgroup(int round, const Words4 (&weights)[2][kUnitBlocks], Panels panels,
                                                float (&sums)[kPanelRows / 8][4]) {
    Words4 steps[2][4];
    MPKC_UNROLL
    for (int b = 0; b < kUnitBlocks; ++b) {
      const Words4 upper = weights[0][b], lower = weights[1][b];
      steps[b / 2][b % 2 * 2] = {upper.x, lower.x, upper.y, lower.y};
      steps[b / 2][b % 2 * 2 + 1] = {upper.z, lower.z, upper.w, lower.w};
    }
    if constexpr (Op::kK % kUnitColumns == 0) {
      ptx::multiply_panels<2>(T{}, sums, steps, {panels.front, panels.back});
    } else {
      ptx::multiply_panels<1>(T{}, sums, steps, {panels.front});
      if (has_back_panel(round)) ptx::multiply_panels<1>(T{}, sums, steps + 1, {panels.back});
    }
  }

  // Here the weights are operand B, which takes them as they were loaded, without a second set of registers.
  static MPKC_DEVICE void multiply_block(Compute& self, int rows, int columns, Words4 upper, Words4 lower,
                                         const uint8_t* panel, int half, float (&sums)[kPanelRows / 8][4]) {
    MPKC_UNROLL
    for (int first = 0; first < kPanelRows; first += 16) {
      if (first >= rows) break;
      MPKC_UNROLL
      for (int step = 0; step < 2; ++step) {
        const int piece = (half * 4 + step * 2 + self.lane / 16) ^ self.lane % 8;
        Words4 input = ptx::load_matrices(panel + (first + self.lane % 16) * kPanelRowBytes + piece * 16);
        if constexpr (Op::kK % kBlockColumns != 0) {
          const int left = columns - step * 16 - self.lane % 4 * 2;
          const auto mask = [](int count) { return count > 1 ? ~0u : count > 0 ? 0xFFFFu : 0u; };
          input = {input.x & mask(left), input.y & mask(left), input.z & mask(left - 8), input.w & mask(left - 8)};
        }
        ptx::mma(T{}, sums[first / 8], input, step ? upper.z : upper.x, step ? upper.w : upper.y);
        ptx::mma(T{}, sums[first / 8 + 1], input, step ? lower.z : lower.x, step ? lower.w : lower.y);
      }
    }
  }

  // Sums pass through scratch, so that a lane gets 8 neighbouring outputs. This order spreads them over the banks.
  static MPKC_DEVICE float* in_scratch(Compute& self, int row, int column) {
    return self.scratch<float>(self.warp) + row * kScratchColumns + (column ^ row % 8 * 4);
  }

  static MPKC_DEVICE void to_scratch(Compute& self, int first_row, const Sums& sums) {
    ptx::sync_warp();
    MPKC_UNROLL
    for (int tile = 0; tile < kPanelRows / 8; ++tile) {
      if (tile * 8 / kScratchRows * kScratchRows != first_row) continue;
      MPKC_UNROLL
      for (int i = 0; i < 4 * kTurns; ++i) {
        const int down = i % 4 / 2 * 8 + self.lane / 4, across = self.lane % 4 * 2 + i % 2;
        const int row = kByWarpgroups ? tile * 8 % kScratchRows + across : tile / 2 * 16 % kScratchRows + down;
        *in_scratch(self, row, i / 4 * 16 + (kByWarpgroups ? down : tile % 2 * 8 + across)) = sums[i / 4][tile][i % 4];
      }
    }
    ptx::sync_warp();
  }

  template <class Prepare, class Finish>
  static MPKC_DEVICE void finish_rows(Compute& self, int first_row, int rows, int columns, const Sums& sums,
                                      Prepare prepare, Finish finish) {
    constexpr int kPieceSums = 8 * Op::kProducts, kRowPieces = 16 * kTurns / kPieceSums;
    const int place = self.lane % kRowPieces * kPieceSums;
    const int column = (place / 16 * 2 * kStageGroups * kGroupRows + self.warp * 16 + place % 16) / Op::kProducts;
    const auto for_each_item = [&](auto visit) {
      MPKC_UNROLL
      for (int i = 0; i < kRowPieces; ++i) {
        if (const int row = (i * 32 + self.lane) / kRowPieces; first_row + row < rows && column < columns)
          visit(i, row);
      }
    };
    decltype(prepare(0, 0)) prepared[kRowPieces] = {};
    for_each_item([&](int i, int row) { prepared[i] = prepare(first_row + row, column); });
    to_scratch(self, first_row, sums);
    for_each_item([&](int i, int row) {
      float products[kPieceSums];
      MPKC_UNROLL
      for (int at = 0; at < kPieceSums; at += 4) {
        const Words4 quad = *reinterpret_cast<const Words4*>(in_scratch(self, row, place + at));
        products[at] = ptx::float_of(quad.x);
        products[at + 1] = ptx::float_of(quad.y);
        products[at + 2] = ptx::float_of(quad.z);
        products[at + 3] = ptx::float_of(quad.w);
      }
      finish(first_row + row, column, products, prepared[i]);
    });
  }
};

}  // namespace mpkc
