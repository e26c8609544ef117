// Multiplies a panel of 128 rows by Op::kGroups groups of weight rows, over the whole depth, on the weights that narrow
// steps use. The input comes in chunks of 64 columns, and ahead of those the weights of a round of chunks. Warps divide
// the rows and the groups, so each output has one owner.
#pragma once

#include "device/loader.cuh"
#include "device/tasks/wide.cuh"

namespace mpkc {

// Op: Type, kDepth, kGroups, kProducts.
template <class Op>
struct WidePass {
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
  static constexpr int kGroupBytes = kBlocks * kBlockBytes;

  // `load_input` is called for each chunk, after its weights.
  template <class LoadInput>
  static MPKC_DEVICE bool load(Loader& loader, const uint8_t* from, int groups, LoadInput load_input) {
    MPKC_NO_UNROLL
    for (uint32_t chunk = 0; chunk < kChunks; ++chunk, from += 2 * kBlockBytes) {
      const uint32_t bytes =
          kBlocks % (2 * kRoundChunks) ? least<int>(kBlocks - 2 * chunk, 2 * kRoundChunks) * kBlockBytes : kPieceBytes;
      MPKC_UNROLL
      for (int first = 0; first < kGroups && chunk % kRoundChunks == 0; first += kPageGroups) {
        if (!loader.load_wide<kPageGroups, kGroupBytes, kPieceBytes>(from + uint64_t(first) * kGroupBytes, bytes,
                                                                     groups - first))
          return false;
      }
      if (!load_input()) return false;
    }
    return true;
  }

  // `input.take(self, chunk)` gives the panel, `input.release(self, pages...)` follows its use, and `input.close(self)`
  // the last. For each row and each piece of 8 outputs below `columns`, it calls `prepare(row, column)`, and then
  // `finish(row, column, products, prepared)`.
  template <class Input, class Prepare, class Finish>
  static MPKC_DEVICE void run(Compute& self, int rows, int columns, Input input, Prepare prepare, Finish finish) {
    self.locate();
    // Tiles are dealt to the warps in turn, so that a few rows still spread over them.
    const int first_row = self.warp / kColumnWarps * kTileRows;
    const int tiles = least(ceil_div(rows - first_row, kRowWarps * kTileRows), +kWarpTiles);
    Sums sums = {};
    accumulate(self, tiles, input, sums);
    input.close(self);
    MPKC_NO_UNROLL
    for (int tile = 0; tile < tiles; ++tile) {
      self.locate();
      stage(self, tile, sums);
      finish_tile(self, first_row + tile * kRowWarps * kTileRows, rows, columns, prepare, finish);
    }
  }

 private:
  using Sums = float[kWarpTiles][kWarpGroups][4];

  template <class Input>
  static MPKC_DEVICE void accumulate(Compute& self, int tiles, Input& input, Sums& sums) {
    const int first_group = self.warp % kColumnWarps * kWarpGroups;
    MPKC_NO_UNROLL
    for (int round = 0; round < kChunks; round += kRoundChunks) {
      const Page front = self.take_page(), back = kWeightPages > 1 ? self.take_page() : front;
      const uint8_t* weights = self.shared.ring[first_group < kPageGroups ? front.index : back.index] +
                               first_group % kPageGroups * kPieceBytes;
      MPKC_NO_UNROLL
      for (int c = 0; c < kRoundChunks; ++c) {
        const int chunk = round + c;
        const uint8_t* const panel = input.take(self, chunk);
        MPKC_UNROLL
        for (int half = 0; half < 2; ++half) {
          if (kBlocks % 2 && 2 * chunk + half == kBlocks) break;
          multiply(self, panel, weights + (2 * c + half) * kBlockBytes, chunk, half, tiles, sums);
        }
        if (c + 1 < kRoundChunks && chunk + 1 < kChunks) {
          input.release(self);
        } else {
          kWeightPages > 1 ? input.release(self, front, back) : input.release(self, front);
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

  template <class Prepare, class Finish>
  static MPKC_DEVICE void finish_tile(Compute& self, int first_row, int rows, int columns, Prepare prepare,
                                      Finish finish) {
    constexpr int kRowPieces = kWarpGroups / Op::kProducts, kTurns = ceil_div(kTileRows * kRowPieces, 32);
    const int first_column = self.warp % kColumnWarps * kRowPieces * 8;
    const auto for_each_item = [&](auto visit) {
      MPKC_UNROLL
      for (int turn = 0; turn < kTurns; ++turn) {
        const int item = turn * 32 + self.lane, row = item / kRowPieces, column = item % kRowPieces * 8;
        if (row < least(rows - first_row, +kTileRows) && column < columns - first_column) visit(turn, row, column);
      }
    };
    decltype(prepare(0, 0)) prepared[kTurns] = {};
    for_each_item(
        [&](int turn, int row, int column) { prepared[turn] = prepare(first_row + row, first_column + column); });
    for_each_item([&](int turn, int row, int column) {
      float products[8 * Op::kProducts];
      MPKC_UNROLL
      for (int i = 0; i < 8 * Op::kProducts; i += 4) {
        const Words4 quad = *reinterpret_cast<const Words4*>(self.scratch<float>(self.warp) + row * kStride +
                                                             column * Op::kProducts + i);
        products[i] = ptx::float_of(quad.x), products[i + 1] = ptx::float_of(quad.y);
        products[i + 2] = ptx::float_of(quad.z), products[i + 3] = ptx::float_of(quad.w);
      }
      finish(first_row + row, first_column + column, products, prepared[turn]);
    });
  }
};

}  // namespace mpkc
