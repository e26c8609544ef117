// Multiplies 1 to 16 rows by up to Op::kGroups groups of weight rows, on tensor cores. Linears and experts work in such
// passes.
//
// A page is one group of 8 weight rows by a chunk of 1024 columns, and each warp takes 128 of those columns.
// Within a pass:
//   a round moves up to 8 pages from the ring to registers. The first round comes before the event, which
//     takes those reads off the critical path and frees the pages for the loader;
//   a stage copies the warp's own columns of the input to its scratch, 16 (row, chunk) slots at most, so no
//     block barrier precedes the matmul and any depth fits;
//   at the end the warps' partial sums are added in a fixed order, and the formula is applied.
//
// Borrowed weights lie by rows, as their owner keeps them. A lane then takes 8 neighbouring columns, the input is
// staged in the matching order, and the groups of two matrices alternate.
#pragma once

#include <type_traits>

#include "device/formats/matrix.cuh"
#include "device/tasks/common/formula.cuh"
#include "device/tasks/common/polling.cuh"
#include "device/tasks/gemm/moments.cuh"
#include "device/worker/loader.cuh"

namespace mpkc {

// Op: Type, kRows (a power of two), kDepth, kWidth, kGroups, kProducts (weight rows an output: 2 when gated),
//     kBorrowed, kPacked, kPolls, kNorm (RMS), kLayerNorm, kEpsilon, kTensors, kVectors, formula().
// Operands: weights, input, output, gain, then those of the formula, a second borrowed matrix, a LayerNorm's bias.
template <class Op>
struct NarrowPass {
  using T = typename Op::Type;
  using Operands = FormulaOperands<Op, 4>;
  using Weights = Matrix<Op::kDepth, Op::kPacked>;
  // As many as the registers hold.
  static constexpr int kRoundPages = kBeforeHopper ? 4 : 8;
  // Where they don't hold a round and a stage at once, the weights wait in the ring.
  static constexpr bool kStagesFirst = kBeforeHopper && Op::kRows > 2;
  static constexpr int kRows = Op::kRows, kGroups = Op::kGroups < kRoundPages ? Op::kGroups : kRoundPages;

  static constexpr int kWarpBlocks = kUnitBlocks, kChunkBlocks = kComputeWarps * kWarpBlocks;
  static_assert(kChunkBlocks * kBlockBytes == kPageBytes);
  static constexpr int kChunkColumns = kChunkBlocks * kBlockColumns;
  static constexpr int kBlocks = ceil_div(Op::kDepth, kBlockColumns), kChunks = ceil_div(kBlocks, kChunkBlocks);

  static constexpr int kSlotBytes = kWarpBlocks * kBlockColumns * 2 + 16;
  static constexpr int kSlotsOfOneRow = Op::kLayerNorm ? 4 : Op::kNorm ? 8 : 16;  // gains take registers too
  static constexpr int kMostSlots = kRows == 1 ? kSlotsOfOneRow : kBeforeHopper && kRows <= 8 ? 8 : 16;
  static constexpr int kStageChunks = kChunks < kMostSlots / kRows ? kChunks : kMostSlots / kRows;
  static constexpr int kRoundChunks = [] {
    int chunks = kStageChunks < kRoundPages / kGroups ? kStageChunks : kRoundPages / kGroups;
    while (kStageChunks < kChunks && kStageChunks % chunks) --chunks;
    return chunks;
  }();
  // Independent accumulators for each group, so that one mma needn't wait for the last.
  static constexpr int kChains = Op::kGroups == 1 ? 4 : Op::kGroups < 4 ? 2 : 1;

  static constexpr int kPassOutputs = kGroups * kGroupRows / Op::kProducts;
  static constexpr int kItems = ceil_div(kRows * kPassOutputs, kComputeThreads);
  static constexpr int kSquaresColumn = kGroups * kGroupRows, kPartialStride = kSquaresColumn + 4;
  // When the whole input fits beside the partial sums, later passes reuse it. Otherwise they overwrite it.
  static constexpr int kStageBytes = kStageChunks * kRows * kSlotBytes, kPartialBytes = kRows * kPartialStride * 4;
  static constexpr bool kStagedOnce = kStageChunks == kChunks && kStageBytes + kPartialBytes <= kWarpScratchBytes;
  static constexpr int kPartialOffset = kStagedOnce ? kStageBytes / 4 : 0;
  static_assert(kStageBytes <= kWarpScratchBytes && kPartialBytes <= kWarpScratchBytes,
                "a pass must fit a warp's registers and scratch");

  static constexpr int kExtraOperand = 4 + Op::kTensors + Op::kVectors;
  static constexpr int kBiasOperand = kExtraOperand + (Op::kBorrowed ? Op::kProducts - 1 : 0);
  static constexpr int kRowBytes = (kChunks > 1 ? kChunkColumns : Op::kDepth) * 2;  // of borrowed weights in a page
  static constexpr uint64_t kGroupBytes = Weights::kGroupBytes;

  static MPKC_DEVICE bool load(Loader& loader, const uint8_t* weights, int groups) {
    MPKC_NO_UNROLL
    for (int chunk = 0; chunk < kChunks; ++chunk) {
      const uint32_t bytes = Weights::template bytes_from<kComputeWarps>(chunk * kComputeWarps);
      MPKC_NO_UNROLL
      for (int group = 0; group < least(groups, +kGroups); ++group) {
        if (!loader.load_page(weights + group * kGroupBytes + chunk * kComputeWarps * Weights::kUnitBytes, bytes))
          return false;
      }
    }
    return true;
  }

  // Input times gain is rounded before 1/rms is known, and could overflow fp16. So there the warp's gains are
  // divided by this power of two above them all, and its partial sums are multiplied by it.
  static constexpr bool kBoundsGains = Op::kNorm && std::is_same_v<T, Fp16>;
  static MPKC_DEVICE float bound_gains(const Task& task, Compute& self) {
    if constexpr (!kBoundsGains) return 1;
    float top = 0x1p-14f;
    for (int chunk = 0; chunk < kChunks; ++chunk) {
      const Words2 gain = load_columns(operand(task, 3), self, chunk);
      top = fmaxf(top, fmaxf(fabsf(low_half<T>(gain.x)), fabsf(high_half<T>(gain.x))));
      top = fmaxf(top, fmaxf(fabsf(low_half<T>(gain.y)), fabsf(high_half<T>(gain.y))));
    }
    return ptx::float_of((ptx::bits_of(warp_max(top)) + 0x7FFFFF) & 0x7F800000);
  }

  // Leaves the partial sums in scratch. It calls `begin` before it touches the input or scratch; in a later pass that
  // must wait until the last one's sums have been read. Only the rows that are live are loaded.
  template <class IsLive, class Begin>
  static MPKC_DEVICE void run(const Task& task, Compute& self, int first_row, int rows, IsLive is_live, int groups,
                              bool is_first, float gain_bound, float (&squares)[kRows], Begin begin) {
    const bool stages = is_first || !kStagedOnce;
    float sums[kGroups][kChains][4] = {};
    if (stages) {
      MPKC_UNROLL
      for (int row = 0; row < kRows; ++row) squares[row] = 0;
    }
    MPKC_NO_UNROLL
    for (int chunk = 0; chunk < kChunks; chunk += kRoundChunks) {
      self.spare_registers();
      const bool new_stage = stages && chunk % kStageChunks == 0;
      Words2 gains[kStageChunks] = {}, biases[kStageChunks] = {};
      Words4 weights[kRoundChunks][kGroups][kWarpBlocks];
      if ((Op::kNorm || Op::kLayerNorm) && new_stage) load_vector(operand(task, 3), self, chunk, gains);
      if (Op::kLayerNorm && new_stage) load_vector(operand(task, kBiasOperand), self, chunk, biases);
      if (!kStagesFirst) take_weights(self, chunk, groups, weights);
      if (chunk == 0) begin();
      if (new_stage) {
        stage(operand(task, 1) + first_row * row_stride(Op::kDepth), self, rows, is_live, chunk, is_first, gains,
              biases, ptx::reciprocal(gain_bound), squares);
      }
      if (kStagesFirst) take_weights(self, chunk, groups, weights);
      multiply(self, chunk, weights, sums);
    }
    self.spare_registers();
    share_partials(self, rows, sums, gain_bound, stages, squares);
    self.sync();
  }

  static MPKC_DEVICE void share_partials(Compute& self, int rows, const float (&sums)[kGroups][kChains][4],
                                         float gain_bound, bool staged, const float (&squares)[kRows]) {
    float* partials = self.scratch<float>(self.warp) + kPartialOffset;
    ptx::sync_warp();  // they may replace the staged input
    if (Op::kNorm && staged) {
      MPKC_UNROLL
      for (int row = 0; row < kRows; ++row) {
        const float total = warp_sum(squares[row]);
        if (self.lane == 0) partials[row * kPartialStride + kSquaresColumn] = total;
      }
    }
    MPKC_UNROLL
    for (int i = 0; i < (kRows > 8 ? 4 : 2); ++i) {
      const int row = self.lane / 4 + i / 2 * 8;
      MPKC_UNROLL
      for (int g = 0; g < kGroups; ++g) {
        float sum = sums[g][0][i];
        MPKC_UNROLL
        for (int chain = 1; chain < kChains; ++chain) sum += sums[g][chain][i];
        if (kBoundsGains) sum *= gain_bound;
        if (row < rows) partials[row * kPartialStride + g * kGroupRows + self.lane % 4 * 2 + i % 2] = sum;
      }
    }
  }

  template <class Visit>
  static MPKC_DEVICE void for_each_item(Compute& self, int rows, int outputs, Visit visit) {
    MPKC_UNROLL
    for (int i = 0; i < kItems; ++i) {
      const int item = i * kComputeThreads + self.thread;
      if (item / kPassOutputs < rows && item % kPassOutputs < outputs)
        visit(i, item / kPassOutputs, item % kPassOutputs);
    }
  }

  // Over the warps, for one weight row of the pass.
  static MPKC_DEVICE float total(Compute& self, int row, int column) {
    const auto of = [&](int warp) { return self.scratch<float>(warp)[kPartialOffset + row * kPartialStride + column]; };
    return ((of(0) + of(1)) + (of(2) + of(3))) + ((of(4) + of(5)) + (of(6) + of(7)));
  }

  static MPKC_DEVICE float finish(Compute& self, int row, int output, const Operands& operands) {
    // The norm's scale commutes with the matmul, so it is applied here.
    const float scale =
        Op::kNorm ? ptx::rsqrt(total(self, row, kSquaresColumn) * (1.0f / Op::kDepth) + Op::kEpsilon) : 1;
    float products[Op::kProducts];
    MPKC_UNROLL
    for (int p = 0; p < Op::kProducts; ++p) {
      constexpr int kRun = Op::kBorrowed ? kGroupRows : 1;
      products[p] = total(self, row, (output / kRun * Op::kProducts + p) * kRun + output % kRun) * scale;
    }
    return operands.apply(products);
  }

 private:
  static MPKC_DEVICE bool has_chunk(int first, int offset) {
    return kChunks % kRoundChunks == 0 || first + offset < kChunks;
  }
  static MPKC_DEVICE bool has_block(Compute& self, int chunk, int block) {
    return kBlocks % kChunkBlocks == 0 || chunk * kChunkBlocks + self.warp * kWarpBlocks + block < kBlocks;
  }

  // The thread's four columns of a chunk, with zeros past the depth: padding may hold anything.
  template <bool kPolls = false>
  static MPKC_DEVICE Words2 load_columns(const uint16_t* row, Compute& self, int chunk) {
    const int column = chunk * kChunkColumns + self.thread * 4;
    const bool is_past = Op::kDepth % (kChunkColumns * kStageChunks) != 0 && column >= Op::kDepth;
    // Before Hopper, ptxas keeps the registers of a load that may not happen through all other tasks.
    if (!kBeforeHopper && is_past) return {0, 0};
    const Words2* from = reinterpret_cast<const Words2*>(row + (is_past ? 0 : column));
    Words2 words = kPolls ? ptx::load_polled(from) : ptx::load(from);
    if (is_past) words = {0, 0};
    if (Op::kDepth % 4 != 0 && column + 4 > Op::kDepth) {
      if (Op::kDepth % 4 == 1) words.x &= 0xFFFF;
      words.y &= Op::kDepth % 4 == 3 ? 0xFFFF : 0;
    }
    return words;
  }

  static MPKC_DEVICE void load_vector(const uint16_t* vector, Compute& self, int first, Words2 (&words)[kStageChunks]) {
    MPKC_UNROLL
    for (int c = 0; c < kStageChunks; ++c) words[c] = load_columns(vector, self, first + c);
  }

  static MPKC_DEVICE void take_weights(Compute& self, int first, int groups,
                                       Words4 (&weights)[kRoundChunks][kGroups][kWarpBlocks]) {
    MPKC_UNROLL
    for (int c = 0; c < kRoundChunks; ++c) {
      MPKC_UNROLL
      for (int g = 0; g < kGroups; ++g) {
        if (has_chunk(first, c) && (g == 0 || g < groups)) {
          const Page page = self.take_page();
          if (Op::kBorrowed || (Op::kPacked && !has_block(self, first + c, 0))) {
            MPKC_UNROLL
            for (int b = 0; b < kWarpBlocks; ++b)
              weights[c][g][b] = Op::kBorrowed ? borrowed_piece(self, page, first + c, b) : Words4{};
          } else {
            Weights::read(page.data + self.warp * Weights::kUnitBytes, self.lane, self.launch, weights[c][g]);
          }
          self.release_pages(page);
        } else {
          MPKC_UNROLL
          for (int b = 0; b < kWarpBlocks; ++b) weights[c][g][b] = {};
        }
      }
    }
  }

  static MPKC_DEVICE Words4 borrowed_piece(Compute& self, Page page, int chunk, int block) {
    const int column = (self.warp * kWarpBlocks + block) * kBlockColumns + self.lane % 4 * 8;
    if (Op::kDepth % kChunkColumns && chunk * kChunkColumns + column >= Op::kDepth) return {};
    return *reinterpret_cast<const Words4*>(page.data + self.lane / 4 * kRowBytes + column * 2);
  }

  static MPKC_DEVICE uint32_t apply_gain(uint32_t pair, uint32_t gain, float gain_scale, float& squares) {
    float low = low_half<T>(pair), high = high_half<T>(pair);
    squares += low * low + high * high;
    if (kBoundsGains) low *= gain_scale, high *= gain_scale;
    return ptx::narrow_pair(T{}, low * low_half<T>(gain), high * high_half<T>(gain));
  }

  template <int kFirst = 0, class IsLive>
  static MPKC_DEVICE void stage(const uint16_t* input, Compute& self, int rows, IsLive is_live, int first,
                                bool is_first_pass, const Words2 (&gains)[kStageChunks],
                                const Words2 (&biases)[kStageChunks], float gain_scale, float (&squares)[kRows]) {
    constexpr int kStageSlots = kStageChunks * kRows,
                  kEnd = kBeforeHopper && kFirst + 8 < kStageSlots ? kFirst + 8 : kStageSlots;
    Words2 slots[kStageSlots] = {};
    load_when_written<Op::kPolls>(self, [&] {
      uint32_t top = 0;
      MPKC_UNROLL
      for (int slot = kFirst; slot < kEnd; ++slot) {
        const uint16_t* row = input + slot % kRows * row_stride(Op::kDepth);
        slots[slot] = is_live(slot % kRows) ? load_columns<Op::kPolls>(row, self, first + slot / kRows) : Words2{};
      }
      MPKC_UNROLL
      for (const Words2& words : slots) top = ptx::max_of_halves(top, ptx::max_of_halves(words.x, words.y));
      return top;
    });
    using Moments = RowMoments<T, kRows, Op::kDepth>;
    if (Op::kLayerNorm && is_first_pass && first == 0 && kFirst == 0) Moments::measure(self, input, rows);
    ptx::sync_warp();  // the last stage has been read
    MPKC_UNROLL
    for (int slot = kFirst; slot < kEnd; ++slot) {
      Words2 words = slots[slot];
      if constexpr (Op::kNorm) {
        words.x = apply_gain(words.x, gains[slot / kRows].x, gain_scale, squares[slot % kRows]);
        words.y = apply_gain(words.y, gains[slot / kRows].y, gain_scale, squares[slot % kRows]);
      }
      if constexpr (Op::kLayerNorm) {
        const Moments moments(self, slot % kRows, Op::kEpsilon);
        const Words2 gain = gains[slot / kRows], bias = biases[slot / kRows];
        words = {moments.normalised(words.x, gain.x, bias.x), moments.normalised(words.y, gain.y, bias.y)};
      }
      uint8_t* const staged = self.scratch<uint8_t>(self.warp) + slot * kSlotBytes;
      if constexpr (Op::kBorrowed) {
        // A block's 16 pairs of columns are transposed, as a 4 by 4 matrix.
        uint32_t* const pairs =
            reinterpret_cast<uint32_t*>(staged) + self.lane / 8 * 16 + self.lane % 2 * 8 + self.lane % 8 / 2;
        pairs[0] = words.x, pairs[4] = words.y;
      } else {
        reinterpret_cast<Words2*>(staged)[self.lane] = words;
      }
    }
    ptx::sync_warp();
    if constexpr (kEnd < kStageSlots)
      stage<kEnd>(input, self, rows, is_live, first, is_first_pass, gains, biases, gain_scale, squares);
  }

  static MPKC_DEVICE void multiply(Compute& self, int first,
                                   const Words4 (&weights)[kRoundChunks][kGroups][kWarpBlocks],
                                   float (&sums)[kGroups][kChains][4]) {
    // Up to 8 rows, one ldmatrix holds a whole block's A fragments; rows past kRows repeat earlier ones.
    constexpr int kLanesAcrossRows = kRows > 8 ? 16 : 8;
    const uint8_t* staged = self.scratch<uint8_t>(self.warp) +
                            (first % kStageChunks * kRows + self.lane % kRows) * kSlotBytes +
                            self.lane / kLanesAcrossRows * 16;
    MPKC_UNROLL
    for (int c = 0; c < kRoundChunks; ++c) {
      MPKC_UNROLL
      for (int b = 0; b < kWarpBlocks; ++b) {
        if (!has_chunk(first, c) || !has_block(self, first + c, b)) continue;
        const uint8_t* block = staged + c * kRows * kSlotBytes + b * kBlockColumns * 2;
        Words4 front = ptx::load_matrices(block), back;
        if constexpr (kRows > 8) {
          back = ptx::load_matrices(block + 32);
        } else {
          back = {front.z, 0, front.w, 0}, front = {front.x, 0, front.y, 0};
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
};

}  // namespace mpkc
