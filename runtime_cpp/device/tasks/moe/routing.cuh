// The MoE router chooses a token's experts from the router's logits, and weighs them.
#pragma once

#include "device/tasks/common/pieces.cuh"
#include "device/tasks/common/polling.cuh"

namespace mpkc {

// One warp routes one token (a row) by calling load_bias, load, choose and weigh in that order. Lane l holds experts l,
// l + 32, and so on. It chooses kChosen different experts even if logits are equal, infinite or NaN.
//
// Op's constants are the fields of RouterSettings in mpkc/ops/routing.py. With kBiased, a bias is added to the scores
// for the top-k, but not for the routing weights. The router's table has that bias, and then each expert's scale.
template <class Op>
class RowChoice {
 public:
  static constexpr int kWords = ceil_div(Op::kExperts, 32);
  uint32_t chosen[kWords];  // Bit e % 32 of word e / 32 is set if expert e is chosen. All lanes hold the same words.

  MPKC_DEVICE void load_bias(const float* table, int lane) {
    MPKC_UNROLL
    for (int i = 0; i < kWords; ++i)
      biases_[i] = Op::kBiased ? load_float(table + min(i * 32 + lane, Op::kExperts - 1)) : 0;
  }

  // `in_panels` says that 16-bit logits have the tiled layout of prefill steps; see abi/layout.h. It returns what
  // `load_when_written` expects.
  template <bool kPolls = false>
  MPKC_DEVICE uint32_t load(const void* logits, bool in_panels, int row, int lane) {
    using Bits = std::conditional_t<Op::kFloatLogits, uint32_t, uint16_t>;
    Bits bits[kWords];
    MPKC_UNROLL
    for (int i = 0; i < kWords; ++i) {
      const int expert = min(i * 32 + lane, Op::kExperts - 1), place = row * row_stride(Op::kExperts) + expert;
      const Bits* from = static_cast<const Bits*>(logits) +
                         (in_panels && !Op::kFloatLogits ? panel_offset(row, expert, Op::kExperts) : place);
      bits[i] = kPolls ? ptx::load_polled(from) : ptx::load(from);
    }
    uint32_t top = 0;
    MPKC_UNROLL
    for (int i = 0; i < kWords; ++i) {
      if constexpr (Op::kFloatLogits) {
        values_[i] = ptx::float_of(bits[i]);
      } else {
        values_[i] = ptx::to_float(typename Op::Type{}, bits[i]);
      }
      top = max<uint32_t>(top, Op::kFloatLogits ? unwritten_if_float_is(bits[i]) : bits[i]);
    }
    return top;
  }

  // Finds the top-k. Ties go to the lower index. NaN counts as infinity, so that it is chosen and shows in the output.
  // Softmax and sigmoid preserve order, so mostly the logits are compared and the scores are left to weigh.
  MPKC_DEVICE void choose(int lane) {
    if (kChoosesByScores) score(lane);
    // A rank is a float mapped to an integer in reverse order, so that a warp-wide minimum finds the best expert. The
    // rank kNone marks an expert that is already chosen or does not exist.
    uint32_t ranks[kWords];
    MPKC_UNROLL
    for (int i = 0; i < kWords; ++i) {
      ranks[i] = exists(i, lane) ? rank_of(values_[i] + biases_[i]) : kNone;
    }
    if constexpr (Op::kExpertGroups > 1) mask_groups(ranks, lane);
    MPKC_NO_UNROLL
    for (int turn = 0; turn < Op::kChosen; ++turn) take_best(ranks, lane);
    MPKC_UNROLL
    for (int i = 0; i < kWords; ++i) chosen[i] = ptx::ballot(exists(i, lane) && ranks[i] == kNone);
  }

  // Calls `emit(slot, expert, weight)` in one lane per chosen expert. An expert's slot is the number of chosen experts
  // with a lower index.
  template <class Emit>
  MPKC_DEVICE void weigh(const float* table, int lane, Emit emit) {
    if (!kChoosesByScores) score(lane);
    float total = 0;
    MPKC_UNROLL
    for (int i = 0; i < kWords; ++i) total += chosen[i] >> lane & 1 ? values_[i] : 0;
    total = Op::kRenormalised ? warp_sum(total) : 1;
    MPKC_UNROLL
    for (int i = 0; i < kWords; ++i) {
      // If every chosen sigmoid underflows, the weights are 0, as in models that add an epsilon to the sum.
      if (chosen[i] >> lane & 1) {
        const float scale = Op::kHasScales ? load_float(table + Op::kExperts + i * 32 + lane) : 1;
        emit(slot_of(chosen, i * 32 + lane), i * 32 + lane, total == 0 ? 0 : values_[i] / total * scale);
      }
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
  static constexpr bool kChoosesByScores = Op::kBiased || Op::kExpertGroups > 1;

  static MPKC_DEVICE bool exists(int word, int lane) {
    return Op::kExperts % 32 == 0 || word * 32 + lane < Op::kExperts;
  }

  static MPKC_DEVICE uint32_t rank_of(float key) {
    return ~Candidate::ranked(key == key ? key : INFINITY, 0).key >> 32;
  }

  // Marks the best expert as chosen, and returns its key.
  static MPKC_DEVICE float take_best(uint32_t (&ranks)[kWords], int lane) {
    uint32_t rank = ranks[0], expert = lane;
    MPKC_UNROLL
    for (int i = 1; i < kWords; ++i) {
      if (ranks[i] < rank) {
        rank = ranks[i];
        expert = i * 32 + lane;
      }
    }
    const uint32_t best = ptx::reduce_min(rank);
    expert = ptx::reduce_min(rank == best ? expert : kNone);
    MPKC_UNROLL
    for (int i = 0; i < kWords; ++i) {
      if (expert == uint32_t(i * 32 + lane)) ranks[i] = kNone;
    }
    return Candidate{uint64_t(~best) << 32}.logit();
  }

  // A group's score is the sum of its best keys. Lane g holds that of group g, and ties go to the lower group.
  static MPKC_DEVICE void mask_groups(uint32_t (&ranks)[kWords], int lane) {
    constexpr int kGroupSize = Op::kExperts / Op::kExpertGroups;
    uint32_t group_rank = kNone;
    MPKC_NO_UNROLL
    for (int group = 0; group < Op::kExpertGroups; ++group) {
      uint32_t in_group[kWords];
      MPKC_UNROLL
      for (int i = 0; i < kWords; ++i) in_group[i] = (i * 32 + lane) / kGroupSize == group ? ranks[i] : kNone;
      float sum = 0;
      for (int turn = 0; turn < Op::kGroupBest; ++turn) sum += take_best(in_group, lane);
      if (lane == group) group_rank = rank_of(sum);
    }
    int better = 0;
    MPKC_NO_UNROLL
    for (int other = 0; other < Op::kExpertGroups; ++other) {
      const uint32_t rank = ptx::shuffle(group_rank, other);
      better += rank < group_rank || (rank == group_rank && other < lane);
    }
    const uint32_t kept = ptx::ballot(better < Op::kKeptGroups);
    MPKC_UNROLL
    for (int i = 0; i < kWords; ++i) {
      if (exists(i, lane) && !(kept >> (i * 32 + lane) / kGroupSize & 1))
        ranks[i] = rank_of(Op::kMasksWithZero ? 0 : -INFINITY);
    }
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
    // The softmax's denominator cancels when weigh renormalises, so it is then needed only for the choice.
    if (Op::kSigmoid || (Op::kRenormalised && !kChoosesByScores)) return;
    total = warp_sum(total);
    MPKC_UNROLL
    for (float& value : values_) value /= total;
  }

  float values_[kWords];  // These hold the logits, and later the scores.
  float biases_[kWords];
};

// This task stores each token's expert indices and then their weights, all as float32. It serves prefill steps and
// --dtype fp32. The task of decode_moe_up.cuh uses RowChoice directly instead.
template <class Op>
struct Route : LoadsNothing {
  static MPKC_DEVICE void run(const Task& task, Compute& self) {
    for_each_row(task, self, self.rows(), [&](int row) {
      float* const route = operand<float>(task, Op::kOutput) + row * row_stride(2 * Op::kChosen);
      RowChoice<Op> choice;
      choice.load_bias(operand<float>(task, Op::kRouterTable), self.lane);
      choice.load(task.operands[Op::kRouterLogits], Op::kInPanels, row, self.lane);
      choice.choose(self.lane);
      choice.weigh(operand<float>(task, Op::kRouterTable), self.lane, [&](int slot, int expert, float weight) {
        route[slot] = expert;
        route[Op::kChosen + slot] = weight;
      });
    });
  }
};

}  // namespace mpkc
