// output = formula(input W^T, ...) for a wide step, on the weights that narrow steps use.
//
// A pass multiplies a panel of 128 rows by Op::kGroups groups of weight rows, over the whole depth. The loader brings
// both operands: for each chunk of 64 columns a page of input, and ahead of those the weights of a round of chunks.
// Warps divide the rows and the groups, so each output has one owner.
#pragma once

#include "device/loader.cuh"
#include "device/tasks/wide.cuh"

namespace mpkc {

// Op: Type, kDepth, kWidth, kGroups, kProducts, kLogits, kTensors, kVectors, formula().
// Operands: as for Linear, with no gain. With kLogits the rows are the head's, and go where their segments say.
template <class Op>
struct WideLinear {
  using T = typename Op::Type;
  static constexpr int kGroups = Op::kGroups, kTileRows = 16, kPanelRowBytes = kPanelColumns * 2;
  static constexpr int kBlocks = ceil_div(Op::kDepth, kBlockColumns), kChunks = ceil_div(kBlocks, 2);

  static constexpr int kWeightPages = kGroups > 16 ? 2 : 1, kPageGroups = kGroups / kWeightPages;
  static constexpr int kRoundChunks = 16 / kPageGroups, kPieceBytes = kRoundChunks * 2 * kBlockBytes;

  static constexpr int kColumnWarps = 2 * kWeightPages, kRowWarps = kComputeWarps / kColumnWarps;
  static constexpr int kWarpGroups = kGroups / kColumnWarps, kWarpTiles = kPanelRows / kTileRows / kRowWarps;
  static constexpr int kStride = 68;  // of a tile's sums in scratch
  static_assert(kGroups % (2 * kColumnWarps) == 0 && kWarpGroups <= 8,
                "a warp takes an even number of groups, up to 8");

  static MPKC_DEVICE int groups_of(const Task& task) { return ceil_div(task.columns * Op::kProducts, kGroupRows); }
  static MPKC_DEVICE int end_row(const Task& task, const StepPlan& plan) {
    return least<int>(task.row + task.rows, Op::kLogits ? plan.outputs : plan.rows);
  }

  static MPKC_DEVICE void load(const Task&, Loader& loader) {
    const Task task = loader.descriptor();
    const StepPlan* plan = loader.await_plan();
    if (!plan) return;
    constexpr int kGroupBytes = kBlocks * kBlockBytes;
    const uint8_t* weights =
        operand<uint8_t>(task, 0) + uint64_t(task.column * Op::kProducts / kGroupRows) * kGroupBytes;
    const int end = end_row(task, *plan), groups = groups_of(task);
    bool waited = false;
    MPKC_NO_UNROLL
    for (int row = task.row; row < end; row += kPanelRows) {
      const uint32_t panel_bytes = least(end - row, +kPanelRows) * kPanelRowBytes;
      MPKC_NO_UNROLL
      for (int group = 0; group < groups; group += kGroups) {
        const uint8_t* from = weights + uint64_t(group) * kGroupBytes;
        const uint16_t* panel = operand(task, 1) + wide_offset(row, 0, Op::kDepth);
        MPKC_NO_UNROLL
        for (uint32_t chunk = 0; chunk < kChunks;
             ++chunk, from += 2 * kBlockBytes, panel += kPanelRows * kPanelColumns) {
          const uint32_t bytes = kBlocks % (2 * kRoundChunks)
                                     ? least<int>(kBlocks - 2 * chunk, 2 * kRoundChunks) * kBlockBytes
                                     : kPieceBytes;
          MPKC_UNROLL
          for (int first = 0; first < kGroups && chunk % kRoundChunks == 0; first += kPageGroups) {
            const int pieces = groups - group - first;
            if (!loader.load_wide<kPageGroups, kGroupBytes, kPieceBytes>(from + uint64_t(first) * kGroupBytes, bytes,
                                                                         pieces))
              return;
          }
          if (!waited && !(waited = loader.await_inputs())) return;
          if (!loader.load_wide(panel, panel_bytes)) return;
        }
      }
    }
  }

  static MPKC_DEVICE void run(const Task& task, Compute& self) {
    const int end = end_row(task, self.shared.plan), groups = groups_of(task);
    self.await_inputs();
    MPKC_NO_UNROLL
    for (int row = task.row; row < end; row += kPanelRows) {
      // Tiles are dealt to the warps in turn, so that a few rows still spread over them.
      const int first_row = row + self.warp / kColumnWarps * kTileRows;
      const int tiles = least(ceil_div(end - first_row, kRowWarps * kTileRows), +kWarpTiles);
      MPKC_NO_UNROLL
      for (int group = 0; group < groups; group += kGroups) {
        self.locate();
        float sums[kWarpTiles][kWarpGroups][4] = {};
        accumulate(self, tiles, sums);
        self.locate();
        const int column = task.column + (group + self.warp % kColumnWarps * kWarpGroups) * kGroupRows / Op::kProducts;
        MPKC_NO_UNROLL
        for (int tile = 0; tile < tiles; ++tile) {
          self.locate();
          stage(self, tile, sums);
          finish(task, self, first_row + tile * kRowWarps * kTileRows, end, column);
        }
      }
    }
  }

 private:
  using Sums = float[kWarpTiles][kWarpGroups][4];

  static MPKC_DEVICE void accumulate(Compute& self, int tiles, Sums& sums) {
    const int first_group = self.warp % kColumnWarps * kWarpGroups;
    MPKC_NO_UNROLL
    for (int round = 0; round < kChunks; round += kRoundChunks) {
      const Page front = self.take_page(), back = kWeightPages > 1 ? self.take_page() : front;
      const uint8_t* weights = self.shared.ring[first_group < kPageGroups ? front.index : back.index] +
                               first_group % kPageGroups * kPieceBytes;
      MPKC_NO_UNROLL
      for (int c = 0; c < kRoundChunks; ++c) {
        const int chunk = round + c;
        const Page input = self.take_page();
        MPKC_UNROLL
        for (int half = 0; half < 2; ++half) {
          if (kBlocks % 2 && 2 * chunk + half == kBlocks) break;
          multiply(self, input.data, weights + (2 * c + half) * kBlockBytes, chunk, half, tiles, sums);
        }
        if (c + 1 < kRoundChunks && chunk + 1 < kChunks) {
          self.release_pages(input);
        } else {
          kWeightPages > 1 ? self.release_pages(front, back, input) : self.release_pages(front, input);
          break;
        }
      }
    }
  }

  // One block of 32 columns. Rows and groups that weren't loaded give sums that nobody reads.
  static MPKC_DEVICE void multiply(Compute& self, const uint8_t* panel, const uint8_t* block, int chunk, int half,
                                   int tiles, Sums& sums) {
    if (tiles <= 0) return;
    Words4 weights[kWarpGroups];
    MPKC_UNROLL
    for (int g = 0; g < kWarpGroups; ++g)
      weights[g] = reinterpret_cast<const Words4*>(block + g * kPieceBytes)[self.lane];
    const uint8_t* rows = panel + (self.warp / kColumnWarps * kTileRows + self.lane % 16) * kPanelRowBytes;
    MPKC_UNROLL
    for (int tile = 0; tile < kWarpTiles; ++tile) {
      if (tile >= tiles) break;
      MPKC_UNROLL
      for (int step = 0; step < 2; ++step) {
        const int piece = half * 4 + step * 2;
        Words4 input = ptx::load_matrices(rows + tile * kRowWarps * kTileRows * kPanelRowBytes +
                                          ((piece + self.lane / 16) ^ self.lane % 8) * 16);
        if constexpr (Op::kDepth % kBlockColumns != 0) {
          const int left = Op::kDepth - (chunk * kPanelColumns + piece * 8 + self.lane % 4 * 2);
          const auto mask = [](int columns) { return columns > 1 ? ~0u : columns > 0 ? 0xFFFFu : 0u; };
          input = {input.x & mask(left), input.y & mask(left), input.z & mask(left - 8), input.w & mask(left - 8)};
        }
        MPKC_UNROLL
        for (int g = 0; g < kWarpGroups; ++g) {
          ptx::mma(T{}, sums[tile][g], input, step ? weights[g].z : weights[g].x, step ? weights[g].w : weights[g].y);
        }
      }
    }
  }

  // Through scratch, so that a lane gets 8 neighbouring outputs.
  static MPKC_DEVICE void stage(Compute& self, int tile, const Sums& sums) {
    float* mine = self.scratch<float>(self.warp) + self.lane / 4 * kStride + self.lane % 4 * 2;
    ptx::sync_warp();
    MPKC_UNROLL
    for (int t = 0; t < kWarpTiles; ++t) {
      if (t != tile) continue;
      MPKC_UNROLL
      for (int i = 0; i < 2 * kWarpGroups; ++i) {
        const float* pair = sums[t][i / 2] + i % 2 * 2;
        *reinterpret_cast<Words2*>(mine + i % 2 * 8 * kStride + i / 2 * kGroupRows) = {ptx::bits_of(pair[0]),
                                                                                       ptx::bits_of(pair[1])};
      }
    }
    ptx::sync_warp();
  }

  static MPKC_DEVICE void finish(const Task& task, Compute& self, int first_row, int end, int first_column) {
    constexpr int kRowPieces = kWarpGroups / Op::kProducts, kTurns = ceil_div(kTileRows * kRowPieces, 32);
    const int rows = least(end - first_row, +kTileRows), columns = task.column + task.columns - first_column;
    const auto for_each_item = [&](auto visit) {
      MPKC_UNROLL
      for (int turn = 0; turn < kTurns; ++turn) {
        const int item = turn * 32 + self.lane, row = item / kRowPieces, column = item % kRowPieces * 8;
        if (row < rows && column < columns) visit(turn, row, column);
      }
    };
    FormulaPieces<Op, 4> operands[kTurns] = {};
    for_each_item(
        [&](int turn, int row, int column) { operands[turn].load(task, first_row + row, first_column + column); });
    for_each_item([&](int turn, int row, int column) {
      float products[8 * Op::kProducts];
      MPKC_UNROLL
      for (int i = 0; i < 8 * Op::kProducts; i += 4) {
        const Words4 quad = *reinterpret_cast<const Words4*>(self.scratch<float>(self.warp) + row * kStride +
                                                             column * Op::kProducts + i);
        products[i] = ptx::float_of(quad.x), products[i + 1] = ptx::float_of(quad.y);
        products[i + 2] = ptx::float_of(quad.z), products[i + 3] = ptx::float_of(quad.w);
      }
      const auto value = [&](int i) { return operands[turn].apply(i, products + i * Op::kProducts); };
      if constexpr (Op::kLogits) {
        const Segment& segment = *segment_of_output(self.shared.plan, first_row + row);
        float* logits = segment.logits + int64_t(first_row + row - segment.output) * Op::kWidth + first_column + column;
        MPKC_UNROLL
        for (int i = 0; i < 8; ++i) {
          if (column + i < columns) logits[i] = value(i);
        }
      } else {
        store_piece(operand(task, 2) + wide_offset(first_row + row, first_column + column, Op::kWidth),
                    narrow_piece<T>(value));
      }
    });
  }
};

}  // namespace mpkc
