// This task is the experts' down projection in a decode step; see decode_moe_up.cuh. Op::kK is the K of one expert.
//
// A task takes its columns of every chosen expert, so all tasks stream the same bytes, and the sum over a token's
// experts stays in registers. Experts are added in rising order.
#pragma once

#include "device/tasks/gemm/decode_pass.cuh"

namespace mpkc {

template <class Op>
MPKC_DEVICE uint32_t first_row_of(Routing::Batch batch) {
  return batch.expert * round_up(Op::kWidth, kGroupRows);
}

template <class Op, class Pass>
MPKC_DEVICE void load_down_tiles(const Task& task, Loader& loader) {
  using Weights = typename Pass::Weights;
  const Routing& routing = loader.routing();
  const int groups = ceil_div(task.columns, kGroupRows), count = routing.count;
  MPKC_NO_UNROLL
  for (int group = 0; group < groups; group += Pass::kGroups) {
    MPKC_NO_UNROLL
    for (int index = 0; index < count; ++index) {
      const uint32_t first = (first_row_of<Op>(routing.batches[index]) + task.column) / kGroupRows + group;
      if (!Weights::template load_pass<Pass::kGroups>(
              loader, operand<uint8_t>(task, Op::kWeights) + first * uint64_t(Weights::kGroupBytes), groups - group))
        return;
    }
  }
}

// For one token this is a linear whose K runs through all its experts.
template <class Op>
struct OneTokenMoeDown {
  using T = typename Op::Type;
  using Pass = DecodePass<Op, /*kMatrices=*/Op::kChosen>;
  static_assert(Pass::kItems == 1);

  static MPKC_DEVICE void load(const Task& task, Loader& loader) { load_down_tiles<Op, Pass>(task, loader); }

  static MPKC_DEVICE void run(const Task& task, Compute& self) {
    const Routing& routing = self.shared.routing;
    const int end = task.column + task.columns;
    float squares[1] = {};
    MPKC_NO_UNROLL
    for (int first = task.column; first < end; first += Pass::kPassOutputs) {
      const int outputs = min(end - first, +Pass::kPassOutputs), column = first + min(self.thread, outputs - 1);
      const bool is_first = first == int(task.column), has_output = self.thread < outputs;
      typename Pass::Operands operands = {};
      uint16_t biases[Op::kChosen] = {};
      const auto is_live = [](int) { return true; };
      Pass::run(task, self, 0, 1, is_live, ceil_div(outputs, kGroupRows), is_first, 1, squares, [&] {
        is_first ? self.await_inputs() : self.sync();
        if (!has_output) return;
        operands.template load<Op::kPolls>(task, 0, column);
        MPKC_UNROLL
        for (int slot = 0; slot < Op::kChosen && Op::kHasBias; ++slot)
          biases[slot] = ptx::load(operand(task, Op::kBias) + first_row_of<Op>(routing.batches[slot]) + column);
      });
      if (!has_output) continue;
      if constexpr (Op::kPolls) operands.await(task, self, 0, column);
      float bias = 0;
      MPKC_UNROLL
      for (int slot = 0; slot < Op::kChosen && Op::kHasBias; ++slot)
        bias += routing.weights[0][slot] * ptx::to_float(T{}, biases[slot]);
      const float product = Pass::total(self, 0, self.thread) + bias;
      ptx::store_polled(operand(task, Op::kOutput) + column, ptx::from_float(T{}, operands.apply(&product)));
    }
  }
};

// With more tokens, each has its own experts, and those of the others add zeros.
template <class Op>
struct BatchMoeDown {
  using T = typename Op::Type;
  using Pass = DecodePass<Op, /*kMatrices=*/1, /*kLateWeights=*/false, DecodedRound>;
  using Weights = typename Pass::Weights;

  static MPKC_DEVICE void load(const Task& task, Loader& loader) { load_down_tiles<Op, Pass>(task, loader); }

  static MPKC_DEVICE void run(const Task& task, Compute& self) {
    const int rows = self.rows(), end = task.column + task.columns;
    self.await_inputs();
    MPKC_NO_UNROLL
    for (int column = task.column; column < end; column += Pass::kPassOutputs) {
      const int outputs = min(end - column, +Pass::kPassOutputs);
      typename Pass::Operands operands[Pass::kItems] = {};
      float biases[Pass::kItems] = {};
      typename Pass::Sums sums = {};
      Pass::for_each_item(self, rows, outputs, [&](int i, int row, int at) {
        operands[i].load(task, row, column + at);
        if (Op::kHasBias) biases[i] = bias_of(task, self.shared.routing, row, column + at);
      });
      accumulate(task, self, ceil_div(outputs, kGroupRows), sums);
      self.spare_registers();
      if (column != int(task.column)) self.sync();  // The previous pass's sums have now been read.
      Pass::share_partials(self, rows, sums, 1, false, {});
      self.sync();
      Pass::for_each_item(self, rows, outputs, [&](int i, int row, int at) {
        const float product = Pass::total(self, row, at) + biases[i];
        ptx::store_polled(operand(task, Op::kOutput) + row * row_stride(Op::kWidth) + column + at,
                          ptx::from_float(T{}, operands[i].apply(&product)));
      });
    }
  }

 private:
  static constexpr int kWarpBlocks =
      Pass::kChunks > 1 ? kUnitBlocks : round_up(ceil_div(Pass::kBlocks, kComputeWarps), Weights::kMinBlocks);
  static constexpr int kStageGroups = Weights::stage_groups(Pass::kGroups);
  static constexpr int kStages = ceil_div(Pass::kGroups, kStageGroups);
  static constexpr int kHalves = Op::kM > 8 ? 2 : 1;  // A lane has a token in each half of an mma's 16 rows.
  // A unit is a chunk of one expert. The inputs of several are loaded at once, so that they wait for L2 together.
  static constexpr int kRoundUnits = min(ArchTraits::kMoeRoundInputs / kHalves, Pass::kGroups* kHalves > 4 ? 2 : 4);

  static MPKC_DEVICE float bias_of(const Task& task, const Routing& routing, int row, int column) {
    float sum = 0;
    for (uint32_t index = 0, slot = 0; index < routing.count; ++index) {
      const Routing::Batch batch = routing.batches[index];
      if (!(batch.rows >> row & 1)) continue;
      sum +=
          routing.weights[row][slot++] * ptx::to_float(T{}, operand(task, Op::kBias)[first_row_of<Op>(batch) + column]);
    }
    return sum;
  }

  // Returns a lane's A fragments of a block. The loads are ordinary ones, so that L1 serves the halves of a sector from
  // one.
  static MPKC_DEVICE Words4 gather(const uint16_t* slot, int column, bool chose) {
    const auto pair = [&](int at) -> uint32_t {
      if (!chose || (Op::kK % (kComputeWarps * kWarpBlocks * kBlockColumns) && at >= Op::kK)) return 0;
      const uint32_t bits = *ptx::in_global(reinterpret_cast<const uint32_t*>(slot + at));
      return Op::kK % 2 && at + 1 == Op::kK ? bits & 0xFFFF : bits;
    };
    return {pair(column), pair(column + 8), pair(column + 16), pair(column + 24)};
  }

  static MPKC_DEVICE void accumulate(const Task& task, Compute& self, int groups, typename Pass::Sums& sums) {
    const Routing& routing = self.shared.routing;
    const int units = routing.count * Pass::kChunks;
    int slots[kHalves] = {};
    MPKC_NO_UNROLL
    for (int round = 0; round < units; round += kRoundUnits) {
      self.spare_registers();
      Words4 inputs[kRoundUnits][kWarpBlocks][2] = {};
      MPKC_UNROLL
      for (int i = 0; i < kRoundUnits * kHalves; ++i) {
        const int unit = round + i / kHalves, half = i % kHalves, row = half * 8 + self.lane / 4,
                  chunk = unit % Pass::kChunks;
        const bool chose = unit < units && routing.batches[unit / Pass::kChunks].rows >> row & 1;
        const uint16_t* slot = operand(task, Op::kInput) + (row * Op::kChosen + slots[half]) * Op::kSlotWidth;
        MPKC_UNROLL
        for (int b = 0; b < kWarpBlocks; ++b)
          inputs[i / kHalves][b][half] =
              gather(slot, block_of(self, chunk, b) * kBlockColumns + self.lane % 4 * 2, chose);
        slots[half] += chose && chunk == Pass::kChunks - 1;
      }
      MPKC_UNROLL
      for (int i = 0; i < kRoundUnits * kStages; ++i) {
        const int unit = round + i / kStages, group = i % kStages * kStageGroups;
        if (unit < units && (Weights::kFillsAllStages || group < groups))
          multiply(self, unit % Pass::kChunks, group, inputs[i / kStages], sums);
      }
    }
  }

  static MPKC_DEVICE int block_of(const Compute& self, int chunk, int block) {
    return chunk * kChunkBlocks + self.warp * kWarpBlocks + block;
  }

  // Takes the stage that begins with the group `first`. Its groups past the tile give sums that nobody reads.
  static MPKC_DEVICE void multiply(Compute& self, int chunk, int first, const Words4 (&inputs)[kWarpBlocks][2],
                                   typename Pass::Sums& sums) {
    const RingStage stage = self.take_stage();
    const int end = min(first + kStageGroups, +Pass::kGroups);
    MPKC_UNROLL
    for (int group = first; group < end; ++group) {
      Words4 weights[kWarpBlocks] = {};
      Weights::decode_blocks(self, {stage.data + (group - first) * Weights::kCellBytes, stage.index}, chunk, weights);
      if (group == end - 1) self.release_stages(stage);
      MPKC_UNROLL
      for (int b = 0; b < kWarpBlocks; ++b) {
        if (Pass::kBlocks % (kComputeWarps * kWarpBlocks) == 0 || block_of(self, chunk, b) < Pass::kBlocks)
          multiply_pieces<T>(sums[group][b % Pass::Round::kChains], inputs[b][0], inputs[b][1], weights[b]);
      }
    }
  }
};

template <class Op>
using DecodeMoeDown = std::conditional_t<Op::kM == 1, OneTokenMoeDown<Op>, BatchMoeDown<Op>>;

}  // namespace mpkc
