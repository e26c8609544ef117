// This task and that of decode_moe_down.cuh run a mixture of experts (MoE) for 1 to 16 tokens. Each chosen expert is
// one batch, so its weights are read once.
//
// The experts' matrices lie one after another, each padded to whole groups. Between the two operators, a token has a
// slot of Op::kSlotWidth columns for each of its experts, which is already multiplied by that expert's routing weight.
#pragma once

#include "device/tasks/gemm/decode_pass.cuh"
#include "device/tasks/moe/batches.cuh"

namespace mpkc {

// A task routes the tokens, and multiplies its share of the chosen experts' gate and up matrices.
// The operand kAhead is a matrix that is needed soon, which the loader prefetches while the router runs.
template <class Op>
struct DecodeMoeUp {
  using Pass = DecodePass<Op, /*kMatrices=*/1, /*kLateWeights=*/true>;
  using Weights = typename Pass::Weights;
  using ExpertChoice = RowChoice<Op>;
  static constexpr int kExpertGroups = Op::kSlotWidth * Op::kProducts / kGroupRows;

  static MPKC_DEVICE void load(const Task& task, Loader& loader) {
    const uint8_t* ahead = static_cast<uint8_t*>(loader.descriptor().operands[Op::kAhead]);
    const Routing* routing = loader.await_routing(ahead + task.tile * Op::kAheadBytes, Op::kAheadBytes);
    if (!routing) return;
    for_each_pass(*routing, task.tile, [&](Routing::Batch batch, int group, int groups) {
      const uint64_t offset = (batch.expert * kExpertGroups + group) * uint64_t(Weights::kGroupBytes);
      return Weights::template load_pass<Pass::kGroups>(loader, operand<uint8_t>(task, Op::kWeights) + offset, groups);
    });
  }

  static MPKC_DEVICE void run(const Task& task, Compute& self) {
    const int rows = Op::kM == 1 ? 1 : self.rows();
    const float norm_bound = Pass::bound_norm_weights(task, self);
    const Routing& routing = self.shared.routing;
    route(task, self, rows);
    float squares[Op::kM] = {};
    bool is_first = true;
    for_each_pass(routing, task.tile, [&](Routing::Batch batch, int group, int groups) {
      const int column = group * kGroupRows / Op::kProducts, outputs = groups * kGroupRows / Op::kProducts;
      const auto chose = [&](int row) { return Op::kM == 1 || batch.rows >> row & 1; };
      // Where the input stays in scratch, other experts will need the other tokens.
      const auto is_live = [&](int row) {
        return !ArchTraits::kSkipsLoads || (Pass::kCopiesInputOnce ? row < rows : chose(row));
      };
      typename Pass::Operands operands[Pass::kItems] = {};
      int slot = 0;  // With more tokens, there is no register to find the slot early.
      Pass::run(task, self, 0, rows, is_live, groups, is_first, norm_bound, squares, [&] {
        if (!is_first) self.sync();
        Pass::for_each_item(self, rows, outputs, [&](int i, int row, int at) {
          operands[i].load(task, 0, batch.expert * Op::kSlotWidth + column + at);
          if (Op::kM == 1) slot = ExpertChoice::slot_of(routing.chosen[row], batch.expert);
        });
      });
      Pass::for_each_item(self, rows, outputs, [&](int i, int row, int at) {
        if (!chose(row)) return;
        if (Op::kM > 1) slot = ExpertChoice::slot_of(routing.chosen[row], batch.expert);
        const float value = Op::kWeighsInput ? Pass::finish(self, row, at, operands[i], routing.weights[row][slot])
                                             : Pass::finish(self, row, at, operands[i]) * routing.weights[row][slot];
        ptx::store_polled(operand(task, Op::kOutput) + row * Op::kWidth + slot * Op::kSlotWidth + column + at,
                          ptx::from_float(typename Op::Type{}, value));
      });
      is_first = false;
      return true;
    });
  }

 private:
  template <class Visit>
  static MPKC_DEVICE void for_each_pass(const Routing& routing, uint32_t tile, Visit visit) {
    for_each_share<Op, kExpertGroups>(routing, tile, [&](Routing::Batch batch, int first, int end) {
      MPKC_NO_UNROLL
      for (int group = first; group < end; group += Pass::kGroups) {
        if (!visit(batch, group, min(end - group, +Pass::kGroups))) return false;
      }
      return true;
    });
  }

  // Every task routes for itself, which is quicker than another sync between workers. The loader waits only for the
  // choice of experts, so the routing weights are computed after it.
  static MPKC_DEVICE void route(const Task& task, Compute& self, int rows) {
    Routing& routing = self.shared.routing;
    ExpertChoice choices[ceil_div(Op::kM, kComputeWarps)] = {};
    const auto for_warp_rows = [&](auto visit) {
      MPKC_UNROLL
      for (int i = 0; i < ceil_div(Op::kM, kComputeWarps); ++i) {
        if (const int row = i * kComputeWarps + self.warp; row < rows) visit(choices[i], row);
      }
    };
    await_loader(self);
    self.await_inputs();
    for_warp_rows([&](ExpertChoice& choice, int row) {
      choice.load_bias(operand<float>(task, Op::kRouterTable), self.lane);
      load_when_written<Op::kPolls>(self, [&] {
        return choice.template load<Op::kPolls>(task.operands[Op::kRouterLogits], false, row, self.lane);
      });
      ptx::sync_warp();
    });
    for_warp_rows([&](ExpertChoice& choice, int row) {
      choice.choose(self.lane);
      MPKC_UNROLL
      for (int i = 0; i < ExpertChoice::kWords; ++i) routing.chosen[row][i] = choice.chosen[i];
    });
    if constexpr (Op::kM > 1) {
      self.sync();
    } else {
      ptx::sync_warp();
    }
    if (self.warp == 0) list_batches(task, self, rows);
    for_warp_rows([&](ExpertChoice& choice, int row) {
      choice.weigh(operand<float>(task, Op::kRouterTable), self.lane,
                   [&](int slot, int, float weight) { routing.weights[row][slot] = weight; });
    });
    self.sync();
  }

  static MPKC_DEVICE void list_batches(const Task& task, Compute& self, int rows) {
    Routing& routing = self.shared.routing;
    uint32_t masks[ExpertChoice::kWords] = {}, count = 0;
    MPKC_UNROLL
    for (int row = 0; row < Op::kM; ++row) {
      MPKC_UNROLL
      for (int i = 0; i < ExpertChoice::kWords; ++i)
        masks[i] |= (routing.chosen[row][i] >> self.lane & (row < rows)) << row;
    }
    MPKC_UNROLL
    for (int i = 0; i < ExpertChoice::kWords; ++i) {
      const uint32_t used = ptx::ballot(masks[i]), place = count + ptx::count_bits(used & ((1u << self.lane) - 1));
      if (masks[i]) routing.batches[place] = {uint16_t(i * 32 + self.lane), uint16_t(masks[i])};
      count += ptx::count_bits(used);
    }
    publish_batches(task, self, count);
  }
};

}  // namespace mpkc
