// The MoE router chooses a token's experts from the router's logits, and weighs them.
#pragma once

#include "device/tasks/common/pieces.cuh"
#include "device/worker/loader.cuh"

namespace mpkc {

// One warp routes a token, and its lanes take the experts in turn. Whatever the logits hold, it chooses kChosen
// different experts.
// RouterSettings in mpkc/ops/routing.py describes the settings of Op. With kBiased, a bias on the scores counts for the
// choice alone.
template <class Op>
class RowChoice {
 public:
  static constexpr int kWords = ceil_div(Op::kExperts, 32);
  uint32_t chosen[kWords];  // Each expert has a bit.

  MPKC_DEVICE void load(const void* logits, bool in_panels, int row, int lane) {
    MPKC_UNROLL
    for (int i = 0; i < kWords; ++i) {
      const int expert = min(i * 32 + lane, Op::kExperts - 1), place = row * row_stride(Op::kExperts) + expert;
      if constexpr (Op::kFloatLogits) {
        values_[i] = load_float(static_cast<const float*>(logits) + place);
      } else {
        const uint64_t at = in_panels ? panel_offset(row, expert, Op::kExperts) : place;
        values_[i] = ptx::to_float(typename Op::Type{}, ptx::load(static_cast<const uint16_t*>(logits) + at));
      }
    }
  }

  // Among equals the lower expert wins. NaN wins over all, and so reaches the result.
  MPKC_DEVICE void choose(const float* bias, int lane) {
    if (Op::kBiased) score(lane);
    uint32_t ranks[kWords];  // The best expert has the lowest rank.
    MPKC_UNROLL
    for (int i = 0; i < kWords; ++i) {
      const float key = values_[i] + (Op::kBiased && exists(i, lane) ? load_float(bias + i * 32 + lane) : 0);
      ranks[i] = exists(i, lane) ? ~Candidate::ranked(key == key ? key : INFINITY, 0).key >> 32 : kNone;
    }
    MPKC_NO_UNROLL
    for (int turn = 0; turn < Op::kChosen; ++turn) {
      uint32_t rank = ranks[0], expert = lane;
      MPKC_UNROLL
      for (int i = 1; i < kWords; ++i) {
        if (ranks[i] < rank) {
          rank = ranks[i];
          expert = i * 32 + lane;
        }
      }
      expert = ptx::reduce_min(rank == ptx::reduce_min(rank) ? expert : kNone);
      MPKC_UNROLL
      for (int i = 0; i < kWords; ++i) {
        if (expert == uint32_t(i * 32 + lane)) ranks[i] = kNone;
      }
    }
    MPKC_UNROLL
    for (int i = 0; i < kWords; ++i) chosen[i] = ptx::ballot(exists(i, lane) && ranks[i] == kNone);
  }

  // Calls `emit(slot, expert, weight)` in one lane per chosen expert. A token's slots hold its experts in rising order.
  template <class Emit>
  MPKC_DEVICE void weigh(int lane, Emit emit) {
    if (!Op::kBiased) score(lane);
    float total = 0;
    MPKC_UNROLL
    for (int i = 0; i < kWords; ++i) total += chosen[i] >> lane & 1 ? values_[i] : 0;
    total = Op::kRenormalised ? warp_sum(total) : 1;
    MPKC_UNROLL
    for (int i = 0; i < kWords; ++i) {
      // Where every sigmoid has underflowed, models add a tiny number to the sum.
      if (chosen[i] >> lane & 1)
        emit(slot_of(chosen, i * 32 + lane), i * 32 + lane, total == 0 ? 0 : values_[i] / total);
    }
  }

  static MPKC_DEVICE int slot_of(const uint32_t* chosen, int expert) {
    int slot = 0;
    MPKC_UNROLL
    for (int i = 0; i < kWords; ++i) {
      slot += ptx::count_bits(chosen[i] & (i < expert / 32 ? ~0u : i > expert / 32 ? 0 : (1u << expert % 32) - 1));
    }
    return slot;
  }

 private:
  static MPKC_DEVICE bool exists(int word, int lane) {
    return Op::kExperts % 32 == 0 || word * 32 + lane < Op::kExperts;
  }

  MPKC_DEVICE void score(int lane) {
    float top = -INFINITY, total = 0;
    MPKC_UNROLL
    for (float value : values_) top = fmaxf(top, value);
    if (!Op::kSigmoid) top = warp_max(top);
    MPKC_UNROLL
    for (int i = 0; i < kWords; ++i) {
      values_[i] = Op::kSigmoid ? sigmoid(values_[i]) : ptx::exp2((values_[i] - top) * kLog2E);
      total += exists(i, lane) ? values_[i] : 0;
    }
    if (Op::kSigmoid || (Op::kRenormalised && !Op::kBiased)) return;
    total = warp_sum(total);
    MPKC_UNROLL
    for (float& value : values_) value /= total;
  }

  float values_[kWords];  // These hold the logits, and later the scores.
};

// Stores each token's experts and then their weights, as float32. A decode step's MoE tasks do without it.
template <class Op>
struct Route : LoadsNothing {
  static MPKC_DEVICE void run(const Task& task, Compute& self) {
    for_each_row(task, self, self.rows(), [&](int row) {
      float* const route = operand<float>(task, Op::kOutput) + row * row_stride(2 * Op::kChosen);
      RowChoice<Op> choice;
      choice.load(task.operands[Op::kRouterLogits], Op::kInPanels, row, self.lane);
      choice.choose(operand<float>(task, Op::kRouterBias), self.lane);
      choice.weigh(self.lane, [&](int slot, int expert, float weight) {
        route[slot] = expert;
        route[Op::kChosen + slot] = weight;
      });
    });
  }
};

}  // namespace mpkc
