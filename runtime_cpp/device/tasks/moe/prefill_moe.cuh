// These tasks run a mixture of experts (MoE) for a prefill step, as grouped matmuls on the tokens that MoeDispatch has
// sorted. A unit of work is one pass: a batch of one expert's tokens by a tile of its weights. The weights are those of
// decode_moe_up.cuh.
#pragma once

#include "device/tasks/gemm/prefill_gemm.cuh"
#include "device/tasks/moe/dispatch.cuh"

namespace mpkc {

// This serves both matmuls. For one expert, N is Op::kWidth. The epilogue's vectors have all experts' values.
// PrefillMoeSettings in mpkc/ops/prefill_experts.py describes the settings of Op.
template <class Op>
struct PrefillMoe : PlainGemm {
  // Tasks take the units in turn. Those that share a batch's tokens or an expert's weights then run at the same time,
  // and find them in L2. With Op::kStatic, each tile of each expert has a fixed task, whichever experts are chosen.
  static MPKC_DEVICE bool find_tile(const Task& task, const StepPlan&, const Routing& routing, int, uint32_t& index,
                                    GemmTile& tile) {
    MPKC_NO_UNROLL
    for (;; ++index) {
      const uint32_t unit = Op::kStatic ? index : task.tile + index * Op::kTasks;
      if (unit >= routing.count * kTiles) return false;
      const Routing::SortedBatch batch = routing.sorted_batches[unit / kTiles];
      const uint64_t place = batch.expert * kTiles + unit % kTiles;
      if (Op::kStatic && place * Op::kTasks / (Op::kExperts * kTiles) != task.tile) continue;
      const int column = unit % kTiles * kTileColumns, columns = min(Op::kWidth - column, +kTileColumns);
      tile = {int(batch.first_block * 8), int(batch.last_row + 1), column, columns, 0, kRounds, int(batch.expert)};
      return true;
    }
  }

  static MPKC_DEVICE GemmOperands operands(const Task& task, const StepPlan& plan, int tile_tokens,
                                           const GemmTile& tile) {
    return GemmOperands::of<Op>(task, tile, tile.expert * Op::kWidth + tile.column,
                                operand(task, Op::kInput) + tile.row * kPanelColumns,
                                sorted_rows_of<Op>(plan) * kPanelColumns * 2, plan.rows, tile_tokens);
  }

  static MPKC_DEVICE void finish(const Task& task, Compute& self, const GemmTile& tile, int first_row, float) {
    const SortedEpilogue epilogue = {task, tile.expert, sorted_rows_of<Op>(self.shared.plan)};
    finish_chunk<Op::kProducts>(self, tile, first_row, epilogue, Unscaled{});
  }

 private:
  static constexpr int kTileColumns = kTileWeightRows / Op::kProducts, kTiles = ceil_div(Op::kWidth, kTileColumns);
  static constexpr int kRounds = ceil_div(Op::kK, kUnitColumns);

  struct SortedEpilogue {
    using Prepared = EpiloguePieces<Op>;
    static constexpr int kRegisters = Prepared::kRegisters;
    const Task& task;
    int expert, sorted_rows;

    MPKC_DEVICE Prepared prepare(Piece piece) const {
      return Prepared::of(task, 0, expert * Op::kWidth + piece.column);
    }
    MPKC_DEVICE void finish(Piece piece, const float* products, const Prepared& operands) const {
      if (!piece.is_wanted) return;
      store_piece(
          operand(task, Op::kOutput) + tall_panel_offset(piece.row, piece.column, sorted_rows),
          narrow_piece<typename Op::Type>([&](int i) { return operands.apply(i, products + i * Op::kProducts); }));
    }
  };
};

// This task adds the results of each token's experts, times their routing weights and in the order of their slots, and
// applies the layer's epilogue.
template <class Op>
struct MoeCombine : LoadsNothing {
  struct Terms {
    Words4 pieces[Op::kChosen];
    float weights[Op::kChosen];
  };

  static MPKC_DEVICE void run(const Task& task, Compute& self) {
    const uint32_t sorted_rows = sorted_rows_of<Op>(self.shared.plan);
    const auto load = [&](Piece piece) {
      const uint32_t* places =
          ptx::in_global(operand<uint32_t>(task, Op::kPlaces)) + piece.row * row_stride(Op::kChosen);
      const float* route = ptx::in_global(operand<float>(task, Op::kRoute)) + piece.row * row_stride(2 * Op::kChosen);
      Terms terms;
      MPKC_UNROLL
      for (int slot = 0; slot < Op::kChosen; ++slot) {
        // A worker that has halted may find any places.
        const uint32_t place = min(places[slot], sorted_rows - 1);
        terms.pieces[slot] =
            load_piece(operand(task, Op::kTerms) + tall_panel_offset(place, piece.column, sorted_rows));
        terms.weights[slot] = Op::kWeighsInput ? 1 : route[Op::kChosen + slot];
      }
      return terms;
    };
    const auto add = [](const Terms& terms, float* products) {
      MPKC_UNROLL
      for (int i = 0; i < Op::kChosen * 8; ++i)
        products[i % 8] += terms.weights[i / 8] * value_at<typename Op::Type>(terms.pieces[i / 8], i % 8);
    };
    sum_and_finish<Op, ActivationEpilogue<Op>, sizeof(Terms) / 4>(task, self, load, add);
  }
};

}  // namespace mpkc
