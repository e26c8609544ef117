// This is the GEMM of a decode step. M is 1 to 16 tokens, and a pass multiplies them by up to Op::kGroups groups of
// weight rows on tensor cores. Linears and MoE tasks work in such passes.
//
// A stage of the ring holds a chunk of 1024 columns, of one group of 8 weight rows or of a few. Each warp takes 128 of
// those columns, so the warps split K. Within a pass:
//   a round moves several stages from the ring to registers. The first round comes before the event, which
//     takes those reads off the critical path and frees the stages for the loader;
//   each warp copies its own columns of the input to its scratch, 16 (token, chunk) slots at most at a time, so no
//     block barrier precedes the matmul and any K fits;
//   at the end the warps' partial sums are added in a fixed order, and the epilogue is applied.
#pragma once

#include <type_traits>

#include "device/tasks/common/epilogue.cuh"
#include "device/tasks/common/polling.cuh"
#include "device/tasks/gemm/decode_round.cuh"
#include "device/tasks/gemm/moments.cuh"
#include "device/worker/loader.cuh"

namespace mpkc {

// DecodePassSettings in mpkc/ops/linear.py describes the settings of Op.
// With kLateWeights they come after the input, as an expert's do.
template <class Op, int kMatrices = 1, bool kLateWeights = false,
          template <class, class, int> class RoundKind = FastestRound>
struct DecodePass {
  using T = typename Op::Type;
  using Operands = EpilogueOperands<Op>;
  using Weights = PassWeights<Op, kMatrices>;
  template <int kGroups>
  using RoundOf = RoundKind<Op, Weights, kGroups>;
  static constexpr int kRoundCells = RoundOf<1>::kMaxCells;
  // Where the registers don't hold a round and the input at once, the weights wait in the ring.
  static constexpr bool kCopiesInputFirst = (kLateWeights && Op::kM == 1) || Op::kM > ArchTraits::kMaxMWithWeightsHeld;
  static constexpr int kM = Op::kM, kGroups = Op::kGroups < kRoundCells ? Op::kGroups : kRoundCells;
  using Round = RoundOf<kGroups>;
  using Sums = typename Round::Sums;

  static constexpr int kBlocks = Weights::kBlocks, kChunks = Weights::kChunks;

  static constexpr int kSlotsOfOneToken = Op::kLayerNorm ? 4 : Op::kNorm ? 8 : 16;  // norm weights take registers too
  static constexpr int kMaxSlots = kM == 1 ? kSlotsOfOneToken : kM <= 8 ? ArchTraits::kDecodeInputSlots : 16;
  static constexpr int kInputChunks = kChunks < kMaxSlots / kM ? kChunks : kMaxSlots / kM;
  static constexpr int kRoundChunks = [] {
    int chunks = kInputChunks < kRoundCells / kGroups ? kInputChunks : kRoundCells / kGroups;
    while (kInputChunks < kChunks && kInputChunks % chunks) --chunks;
    return chunks;
  }();

  static constexpr int kPassOutputs = kGroups * kGroupRows / Op::kProducts;
  static constexpr int kItems = ceil_div(kM * kPassOutputs, kComputeThreads);
  static constexpr int kSquaresColumn = kGroups * kGroupRows, kPartialStride = kSquaresColumn + 4;
  // When the whole input fits beside the partial sums, later passes reuse it. Otherwise they overwrite it.
  static constexpr int kInputBytes = kInputChunks * kM * kSlotBytes, kPartialBytes = kM * kPartialStride * 4;
  static constexpr bool kCopiesInputOnce = kInputChunks == kChunks && kInputBytes + kPartialBytes <= kWarpScratchBytes;
  static constexpr int kPartialOffset = kCopiesInputOnce ? kInputBytes / 4 : 0;
  static_assert(kInputBytes <= kWarpScratchBytes && kPartialBytes <= kWarpScratchBytes,
                "a pass must fit a warp's registers and scratch");

  // Input times norm weight is rounded before 1/rms is known, and could overflow fp16. So there the warp's norm weights
  // are divided by this power of two above them all, and its partial sums are multiplied by it.
  static constexpr bool kBoundsNormWeights = Op::kNorm && std::is_same_v<T, Fp16>;
  static MPKC_DEVICE float bound_norm_weights(const Task& task, Compute& self) {
    if constexpr (!kBoundsNormWeights) return 1;
    float top = 0x1p-14f;
    for (int chunk = 0; chunk < kChunks; ++chunk) {
      const Words2 norm_weight = load_columns(operand(task, Op::kNormWeight), self, chunk);
      top = fmaxf(top, fmaxf(fabsf(low_half<T>(norm_weight.x)), fabsf(high_half<T>(norm_weight.x))));
      top = fmaxf(top, fmaxf(fabsf(low_half<T>(norm_weight.y)), fabsf(high_half<T>(norm_weight.y))));
    }
    return power_of_two_above(warp_max(top));
  }

  // A pass leaves the partial sums in scratch. It calls `begin` before it touches the input or scratch; in a later
  // pass, `begin` must wait until the previous sums have been read. Only live tokens are loaded.
  template <class IsLive, class Begin>
  static MPKC_DEVICE void run(const Task& task, Compute& self, int first_row, int rows, IsLive is_live, int groups,
                              bool is_first, float norm_bound, float (&squares)[kM], Begin begin) {
    const bool copies_input = is_first || !kCopiesInputOnce;
    // The norm's sums of squares stay from the first pass, unless another expert has other live tokens.
    const bool sums_squares = Op::kNorm && (is_first || (kLateWeights && copies_input));
    Sums sums = {};
    if (sums_squares) {
      MPKC_UNROLL
      for (int row = 0; row < kM; ++row) squares[row] = 0;
    }
    const uint16_t* const input = operand(task, Op::kInput) + first_row * row_stride(Op::kK);
    MPKC_NO_UNROLL
    for (int chunk = 0; chunk < kChunks; chunk += kRoundChunks) {
      self.spare_registers();
      const bool copies_now = copies_input && chunk % kInputChunks == 0;
      Words2 norm_weights[kInputChunks] = {}, biases[kInputChunks] = {};
      typename Round::template Held<kRoundChunks> weights;
      if constexpr (Op::kNorm || Op::kLayerNorm) {
        if (copies_now) load_vector(operand(task, Op::kNormWeight), self, chunk, norm_weights);
        if (Op::kLayerNorm && copies_now) load_vector(operand(task, Op::kNormBias), self, chunk, biases);
      }
      if (!kCopiesInputFirst) Round::take(self, chunk, groups, weights);
      if (chunk == 0) begin();
      if (copies_now) {
        copy_input(input, self, rows, is_live, chunk, is_first, sums_squares, norm_weights, biases,
                   ptx::reciprocal(norm_bound), squares);
      }
      if (kCopiesInputFirst) Round::take(self, chunk, groups, weights);
      Round::multiply(self, chunk, self.scratch<uint8_t>(self.warp) + chunk % kInputChunks * kM * kSlotBytes, weights,
                      sums);
    }
    self.spare_registers();
    if (sums_squares) {
      MPKC_UNROLL
      for (int row = 0; row < kM; ++row) squares[row] = warp_sum(squares[row]);
    }
    share_partials(self, rows, sums, norm_bound, copies_input, squares);
    self.sync();
  }

  static MPKC_DEVICE void share_partials(Compute& self, int rows, const Sums& sums, float norm_bound, bool copied_input,
                                         const float (&squares)[kM]) {
    float* partials = self.scratch<float>(self.warp) + kPartialOffset;
    ptx::sync_warp();  // The partial sums may overwrite the copy of the input.
    if (Op::kNorm && copied_input && self.lane == 0) {
      MPKC_UNROLL
      for (int row = 0; row < kM; ++row) partials[row * kPartialStride + kSquaresColumn] = squares[row];
    }
    Round::for_each_sum(self.lane, sums, [&](int row, int weight_row, float sum) {
      if (row < rows) partials[row * kPartialStride + weight_row] = kBoundsNormWeights ? sum * norm_bound : sum;
    });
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

  // Adds the partial sums of all warps for one token and one weight row of the pass.
  static MPKC_DEVICE float total(Compute& self, int row, int column) {
    const auto of = [&](int warp) { return self.scratch<float>(warp)[kPartialOffset + row * kPartialStride + column]; };
    return ((of(0) + of(1)) + (of(2) + of(3))) + ((of(4) + of(5)) + (of(6) + of(7)));
  }

  static MPKC_DEVICE float finish(Compute& self, int row, int output, const Operands& operands, float scale = 1) {
    // A scale of the input commutes with the matmul, so it is applied here. So is the norm's.
    if (Op::kNorm) scale *= ptx::rsqrt(total(self, row, kSquaresColumn) * (1.0f / Op::kK) + Op::kEpsilon);
    float products[Op::kProducts];
    MPKC_UNROLL
    for (int p = 0; p < Op::kProducts; ++p) {
      constexpr int kRun = Weights::kInterleavedRows;
      products[p] = total(self, row, (output / kRun * Op::kProducts + p) * kRun + output % kRun) * scale;
    }
    return operands.apply(products);
  }

 private:
  // Returns the thread's four columns of a chunk. Those past K are zeros, because padding may hold anything.
  template <bool kPolls = false>
  static MPKC_DEVICE Words2 load_columns(const uint16_t* row, Compute& self, int chunk) {
    const int column = Weights::within_matrix(chunk) * kChunkColumns + self.thread * 4;
    const bool is_past =
        (Op::kK % kChunkColumns != 0 && column >= Op::kK) || (kChunks % kInputChunks != 0 && chunk >= kChunks);
    if (ArchTraits::kSkipsLoads && is_past) return {0, 0};
    const int offset = Weights::matrix_of(chunk) * row_stride(Op::kK) + column;
    const Words2* from = reinterpret_cast<const Words2*>(row + (is_past ? 0 : offset));
    Words2 words = kPolls ? ptx::load_polled(from) : ptx::load(from);
    if (is_past) words = {0, 0};
    if (Op::kK % 4 != 0 && column + 4 > Op::kK) {
      if (Op::kK % 4 == 1) words.x &= 0xFFFF;
      words.y &= Op::kK % 4 == 3 ? 0xFFFF : 0;
    }
    return words;
  }

  static MPKC_DEVICE void load_vector(const uint16_t* vector, Compute& self, int first, Words2 (&words)[kInputChunks]) {
    MPKC_UNROLL
    for (int c = 0; c < kInputChunks; ++c) words[c] = load_columns(vector, self, first + c);
  }

  static MPKC_DEVICE float sum_of_squares(uint32_t pair) {
    return low_half<T>(pair) * low_half<T>(pair) + high_half<T>(pair) * high_half<T>(pair);
  }

  static MPKC_DEVICE uint32_t apply_norm_weight(uint32_t pair, uint32_t norm_weight, float norm_scale) {
    if constexpr (!kBoundsNormWeights) return multiply_pair<T>(pair, norm_weight);
    return ptx::from_float_pair(T{}, low_half<T>(pair) * norm_scale * low_half<T>(norm_weight),
                                high_half<T>(pair) * norm_scale * high_half<T>(norm_weight));
  }

  template <int kFirst = 0, class IsLive>
  static MPKC_DEVICE void copy_input(const uint16_t* input, Compute& self, int rows, IsLive is_live, int first,
                                     bool is_first_pass, bool sums_squares, const Words2 (&norm_weights)[kInputChunks],
                                     const Words2 (&biases)[kInputChunks], float norm_scale, float (&squares)[kM]) {
    constexpr int kInputSlots = kInputChunks * kM, kEnd = min(kFirst + ArchTraits::kDecodeInputSlots, kInputSlots);
    Words2 slots[kInputSlots] = {};
    load_when_written<Op::kPolls>(self, [&] {
      uint32_t top = 0;
      MPKC_UNROLL
      for (int slot = kFirst; slot < kEnd; ++slot) {
        const uint16_t* row = input + slot % kM * row_stride(Op::kK);
        slots[slot] = is_live(slot % kM) ? load_columns<Op::kPolls>(row, self, first + slot / kM) : Words2{};
      }
      MPKC_UNROLL
      for (const Words2& words : slots) top = ptx::max_of_halves(top, ptx::max_of_halves(words.x, words.y));
      return top;
    });
    using Moments = RowMoments<T, kM, Op::kK>;
    if (Op::kLayerNorm && is_first_pass && first == 0 && kFirst == 0) Moments::measure(self, input, rows);
    if (sums_squares) {
      MPKC_UNROLL
      for (int slot = kFirst; slot < kEnd; ++slot)
        squares[slot % kM] += sum_of_squares(slots[slot].x) + sum_of_squares(slots[slot].y);
    }
    ptx::sync_warp();  // All lanes have now read the previous copy.
    MPKC_UNROLL
    for (int slot = kFirst; slot < kEnd; ++slot) {
      Words2 words = slots[slot];
      if constexpr (Op::kNorm) {
        words.x = apply_norm_weight(words.x, norm_weights[slot / kM].x, norm_scale);
        words.y = apply_norm_weight(words.y, norm_weights[slot / kM].y, norm_scale);
      }
      if constexpr (Op::kLayerNorm) {
        const Moments moments(self, slot % kM, Op::kEpsilon);
        const Words2 norm_weight = norm_weights[slot / kM], bias = biases[slot / kM];
        words = {moments.normalised(words.x, norm_weight.x, bias.x),
                 moments.normalised(words.y, norm_weight.y, bias.y)};
      }
      Weights::store_input(self.scratch<uint8_t>(self.warp) + slot * kSlotBytes, self.lane, words);
    }
    ptx::sync_warp();
    if constexpr (kEnd < kInputSlots)
      copy_input<kEnd>(input, self, rows, is_live, first, is_first_pass, sums_squares, norm_weights, biases, norm_scale,
                       squares);
  }
};

}  // namespace mpkc
