// A prefill linear computes output = epilogue(input W^T, ...). The loader brings both operands.
#pragma once

#include "device/tasks/common/segments.cuh"
#include "device/tasks/gemm/prefill_pass.cuh"

namespace mpkc {

// PrefillLinearSettings in mpkc/ops/wide.py describes the settings of Op. With kIsHead this is the LM head, and each
// row goes where its segment says.
template <class Op>
struct PrefillLinear {
  using Pass = PrefillPass<Op>;
  using Operands = EpiloguePieces<Op>;

  static MPKC_DEVICE int groups_of(const Task& task) { return ceil_div(task.columns * Op::kProducts, kGroupRows); }
  static MPKC_DEVICE int end_row(const Task& task, const StepPlan& plan) {
    return min<int>(task.row + task.rows, Op::kIsHead ? plan.outputs : plan.rows);
  }

  static MPKC_DEVICE void load(const Task&, Loader& loader) {
    const Task task = loader.descriptor();
    const StepPlan* plan = loader.await_plan();
    if (!plan) return;
    const uint8_t* weights =
        operand<uint8_t>(task, Op::kWeights) + uint64_t(task.column * Op::kProducts / kGroupRows) * Pass::kGroupBytes;
    const int end = end_row(task, *plan), groups = groups_of(task);
    bool waited = false;
    MPKC_NO_UNROLL
    for (int row = task.row; row < end; row += kPanelRows) {
      const uint32_t panel_bytes = min(end - row, +kPanelRows) * Pass::kPanelRowBytes;
      MPKC_NO_UNROLL
      for (int group = 0; group < groups; group += Pass::kGroups) {
        const uint16_t* panel = operand(task, Op::kInput) + panel_offset(row, 0, Op::kK);
        const auto load_input = [&] {
          if (!waited && !(waited = loader.await_inputs())) return false;
          const bool loaded = loader.load_prefill(panel, panel_bytes);
          panel += kPanelRows * kPanelColumns;
          return loaded;
        };
        if (!Pass::load(loader, weights + uint64_t(group) * Pass::kGroupBytes, groups - group, load_input)) return;
      }
    }
  }

  static MPKC_DEVICE void run(const Task& task, Compute& self) {
    const int end = end_row(task, self.shared.plan), groups = groups_of(task);
    self.await_inputs();
    MPKC_NO_UNROLL
    for (int first_row = task.row; first_row < end; first_row += kPanelRows) {
      MPKC_NO_UNROLL
      for (int group = 0; group < groups; group += Pass::kGroups) {
        const int first = task.column + group * kGroupRows / Op::kProducts;
        const auto prepare = [&](int row, int column) { return Operands::of(task, first_row + row, first + column); };
        const auto finish = [&](int row, int column, const float* products, const Operands& operands) {
          store(task, self, first_row + row, first + column,
                [&](int i) { return operands.apply(i, products + i * Op::kProducts); });
        };
        Pass::run(self, end - first_row, task.column + task.columns - first, RingInput{}, prepare, finish);
      }
    }
  }

 private:
  struct RingInput {
    RingStage front, back;
    MPKC_DEVICE Panels take(Compute& self, int round) {
      front = self.take_stage();
      back = Pass::has_back_panel(round) ? self.take_stage() : front;
      return {front.data, back.data};
    }
    MPKC_DEVICE void release(Compute& self, int round) const {
      if (Pass::has_back_panel(round)) {
        self.release_stages(front, back);
      } else {
        self.release_stages(front);
      }
    }
    MPKC_DEVICE void close(Compute&) const {}
  };

  template <class Value>
  static MPKC_DEVICE void store(const Task& task, Compute& self, int row, int column, Value value) {
    if constexpr (Op::kIsHead || Op::kFloatOutput) {
      float* to = operand<float>(task, Op::kOutput) + row * row_stride(Op::kWidth);
      if constexpr (Op::kIsHead) {
        const Segment& segment = *segment_of_output(self.shared.plan, row);
        to = segment.logits + int64_t(row - segment.output) * self.launch.vocabulary;
      }
      MPKC_UNROLL
      for (int i = 0; i < 8; ++i) {
        if (column + i < int(task.column + task.columns)) to[column + i] = value(i);
      }
    } else {
      store_piece(operand(task, Op::kOutput) + panel_offset(row, column, Op::kWidth),
                  narrow_piece<typename Op::Type>(value));
    }
  }
};

}  // namespace mpkc
