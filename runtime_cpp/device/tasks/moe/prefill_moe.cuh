// These tasks run a mixture of experts (MoE) for a prefill step. A batch is up to a panel of the tokens that chose one
// expert, and a unit of work is one pass over a batch. The compute warps gather the batch's tokens while the loader
// streams the expert's weights.
//
// Weights and slots are those of decode_moe.cuh, and the router's result is that of a Route.
#pragma once

#include "device/tasks/gemm/prefill_pass.cuh"
#include "device/tasks/moe/batches.cuh"

namespace mpkc {

// Both operators work in these passes. For one expert, N is kOutputs and K is kInputWidth.
template <class Op, int kOutputs, int kInputWidth, bool kReadsSlots>
class ExpertPasses {
 public:
  using Pass = PrefillPass<Op>;
  static constexpr int kPassOutputs = Pass::kGroups * kGroupRows / Op::kProducts,
                       kPasses = ceil_div(kOutputs, kPassOutputs);

  // A member is a token of a batch.
  struct Member {
    uint16_t row, slot;
    float weight;
  };
  struct Members {
    Member of[kPanelRows];
    uint32_t counts[kComputeWarps];
    bool is_last[kPanelRows];
  };
  static_assert(sizeof(Members) <= kBlockScratchBytes);
  static MPKC_DEVICE Members& members(Compute& self) { return *reinterpret_cast<Members*>(self.shared.block_scratch); }

  static MPKC_DEVICE const float* route_of(const Task& task, int row) {
    return operand<float>(task, Op::kRouterLogits) + row * row_stride(2 * Op::kChosen);
  }

  static MPKC_DEVICE void load(const Task& task, Loader& loader, const Routing& routing) {
    constexpr int kExpertGroups = kOutputs * Op::kProducts / kGroupRows;
    for_each_share<Op, kPasses>(routing, task.tile, [&](Routing::Batch batch, int first, int end) {
      MPKC_NO_UNROLL
      for (int group = first * Pass::kGroups; group < end * Pass::kGroups; group += Pass::kGroups) {
        const uint64_t offset = uint64_t(batch.expert * kExpertGroups + group) * Pass::kGroupBytes;
        if (!Pass::load(loader, operand<uint8_t>(task, Op::kWeights) + offset, kExpertGroups - group,
                        [] { return true; }))
          return false;
      }
      return true;
    });
  }

  // For each piece of a pass it calls `prepare(expert's column)` and `finish(member, column, products, prepared)`, and
  // then `after(rows, pass)`.
  template <class Prepare, class Finish, class After>
  static MPKC_DEVICE void run(const Task& task, Compute& self, Prepare prepare, Finish finish, After after) {
    for_each_share<Op, kPasses>(self.shared.routing, task.tile, [&](Routing::Batch batch, int first, int end) {
      const int rows = find_members(task, self, batch);
      MPKC_NO_UNROLL
      for (int pass = first; pass < end; ++pass) {
        const int start = pass * kPassOutputs;
        Pass::run(
            self, rows, kOutputs - start, GatheredInput(task, self, rows),
            [&](int, int column) { return prepare(batch.expert * kOutputs + start + column); },
            [&](int row, int column, const float* products, const auto& prepared) {
              finish(members(self).of[row], start + column, products, prepared);
            });
        self.sync();
        after(rows, pass);
      }
      return true;
    });
  }

 private:
  // Lists a batch's members in the order of the step's tokens, and returns their number.
  static MPKC_DEVICE int find_members(const Task& task, Compute& self, Routing::Batch batch) {
    Members& list = members(self);
    int found = -batch.rows;
    self.locate();
    MPKC_NO_UNROLL
    for (int first = 0; first < self.rows() && found < kPanelRows; first += kComputeThreads) {
      const int row = first + self.thread;
      const float* route = route_of(task, min(row, self.rows() - 1));
      Member member = {uint16_t(row), Op::kChosen, 0};
      MPKC_UNROLL
      for (int slot = 0; slot < Op::kChosen; ++slot) {
        const float expert = ptx::in_global(route)[slot], weight = ptx::in_global(route)[Op::kChosen + slot];
        if (expert == batch.expert && row < self.rows()) {
          member.slot = slot;
          member.weight = weight;
        }
      }
      const uint32_t votes = ptx::ballot(member.slot < Op::kChosen);
      if (self.lane == 0) list.counts[self.warp] = ptx::count_bits(votes);
      self.sync();
      int place = found + ptx::count_bits(votes & ((1u << self.lane) - 1));
      MPKC_UNROLL
      for (int warp = 0; warp < kComputeWarps; ++warp) {
        place += warp < self.warp ? list.counts[warp] : 0;
        found += list.counts[warp];
      }
      if (member.slot < Op::kChosen && place >= 0 && place < kPanelRows) list.of[place] = member;
      self.sync();
    }
    return min(found, +kPanelRows);
  }

  // A round's panels pass through registers into the warps' scratch. Where there are registers for it, they are
  // fetched while the last are multiplied.
  class GatheredInput {
   public:
    MPKC_DEVICE GatheredInput(const Task& task, Compute& self, int rows) : task_(task), rows_(rows) {
      if constexpr (kFetchesAhead) fetch(self, 0);
    }

    MPKC_DEVICE Panels take(Compute& self, int round) {
      uint16_t* const panels = self.scratch<uint16_t>(0);
      if (round) self.sync();
      for_each_piece(self, round, [&](int i, int row, int column) {
        store_piece(panels + panel_offset(row, column % kUnitColumns, kUnitColumns),
                    kFetchesAhead ? pieces_[i] : load(self, row, column));
      });
      ptx::fence_proxy_async_shared();  // wgmma reads through the async proxy, as TMA does.
      if constexpr (kFetchesAhead) fetch(self, round + 1);
      self.sync();
      return {self.scratch<uint8_t>(0), self.scratch<uint8_t>(0) + kStageBytes};
    }
    MPKC_DEVICE void release(Compute&, int) const {}
    // The sums pass through the same scratch.
    MPKC_DEVICE void close(Compute& self) const { self.sync(); }

   private:
    static constexpr bool kFetchesAhead = !ArchTraits::kSparesRegisters;
    static constexpr int kRowThreads = kUnitColumns / 8, kPieces = kPanelRows * kRowThreads / kComputeThreads;
    static_assert(2 * kPanelRows * kPanelColumns * 2 <= sizeof(Shared::warp_scratch));

    template <class Visit>
    MPKC_DEVICE void for_each_piece(Compute& self, int round, Visit visit) const {
      const int column = round * kUnitColumns + self.thread % kRowThreads * 8;
      MPKC_UNROLL
      for (int i = 0; i < kPieces; ++i) {
        const int row = (i * kComputeThreads + self.thread) / kRowThreads;
        if (row < rows_ && column < Op::kK) visit(i, row, column);
      }
    }
    MPKC_DEVICE Words4 load(Compute& self, int row, int column) const {
      const Member& member = members(self).of[row];
      const int start = kReadsSlots ? member.slot * Op::kSlotWidth : 0;
      return load_piece(operand(task_, Op::kInput) + panel_offset(member.row, start + column, kInputWidth));
    }
    MPKC_DEVICE void fetch(Compute& self, int round) {
      for_each_piece(self, round, [&](int i, int row, int column) { pieces_[i] = load(self, row, column); });
    }

    const Task& task_;
    const int rows_;
    Words4 pieces_[kPieces] = {};
  };
};

template <class Op>
struct PrefillMoeUp {
  using Passes = ExpertPasses<Op, Op::kSlotWidth, Op::kK, false>;
  using Operands = EpiloguePieces<Op>;

  static MPKC_DEVICE void load(const Task& task, Loader& loader) {
    if (const Routing* routing = loader.await_routing(nullptr, 0)) Passes::load(task, loader, *routing);
  }

  static MPKC_DEVICE void run(const Task& task, Compute& self) {
    await_loader(self);
    self.await_inputs();
    list_batches(task, self);
    const auto finish = [&](typename Passes::Member member, int column, const float* products,
                            const Operands& operands) {
      store_piece(
          operand(task, Op::kOutput) + panel_offset(member.row, member.slot * Op::kSlotWidth + column, Op::kWidth),
          narrow_piece<typename Op::Type>(
              [&](int i) { return operands.apply(i, products + i * Op::kProducts) * member.weight; }));
    };
    Passes::run(task, self, [&](int column) { return Operands::of(task, 0, column); }, finish, [](int, int) {});
  }

 private:
  static MPKC_DEVICE void list_batches(const Task& task, Compute& self) {
    uint32_t* const counts = self.scratch<uint32_t>(0);
    for (int expert = self.thread; expert < Op::kExperts; expert += kComputeThreads) counts[expert] = 0;
    self.sync();
    for (int row = self.thread; row < self.rows(); row += kComputeThreads) {
      float experts[Op::kChosen];
      MPKC_UNROLL
      for (int slot = 0; slot < Op::kChosen; ++slot) experts[slot] = ptx::in_global(Passes::route_of(task, row))[slot];
      // A worker that has halted may find any values in the router's result.
      MPKC_UNROLL
      for (float expert : experts)
        ptx::shared_add(counts + (expert >= 0 && expert < Op::kExperts ? int(expert) : 0), 1);
    }
    self.sync();
    if (self.warp == 0) {
      uint32_t count = 0;
      MPKC_NO_UNROLL
      for (int expert = self.lane; expert < round_up(Op::kExperts, 32); expert += 32) {
        const uint32_t batches = expert < Op::kExperts ? ceil_div(counts[expert], kPanelRows) : 0;
        const uint32_t end = count + running_sum(batches, self.lane);
        for (uint32_t i = 0; i < batches; ++i)
          self.shared.routing.batches[end - batches + i] = {uint16_t(expert), uint16_t(i * kPanelRows)};
        count = ptx::shuffle(end, 31);
      }
      publish_batches(task, self, count);
    }
    self.sync();
  }
};

// A pass stores its tokens' terms. The last pass to give a token a term adds them all, in the order of their slots. The
// terms are [token][slot][column], and their counts are [token][pass].
template <class Op>
struct PrefillMoeDown {
  using T = typename Op::Type;
  static constexpr int kPaddedWidth = round_up(Op::kWidth, kGroupRows);
  using Passes = ExpertPasses<Op, kPaddedWidth, Op::kChosen * Op::kSlotWidth, true>;

  static MPKC_DEVICE void load(const Task& task, Loader& loader) { Passes::load(task, loader, loader.routing()); }

  static MPKC_DEVICE void run(const Task& task, Compute& self) {
    self.await_inputs();
    const auto prepare = [&](int column) {
      return Op::kHasBias ? load_piece(operand(task, Op::kBias) + column) : Words4{};
    };
    const auto finish = [&](typename Passes::Member member, int column, const float* products, Words4 bias) {
      store_piece(term(task, member.row, member.slot, column), narrow_piece<T>([&](int i) {
                    return products[i] + (Op::kHasBias ? member.weight * value_at<T>(bias, i) : 0);
                  }));
    };
    Passes::run(task, self, prepare, finish, [&](int rows, int pass) { add_up(task, self, rows, pass); });
  }

 private:
  static MPKC_DEVICE uint16_t* term(const Task& task, int row, int slot, int column) {
    return operand(task, Op::kTerms) + int64_t(row * Op::kChosen + slot) * kPaddedWidth + column;
  }

  static MPKC_DEVICE void add_up(const Task& task, Compute& self, int rows, int pass) {
    auto& members = Passes::members(self);
    self.locate();
    if (self.thread < rows) {
      uint32_t* const count =
          operand<uint32_t>(task, Op::kCounts) + members.of[self.thread].row * Passes::kPasses + pass;
      members.is_last[self.thread] = ptx::increment_acquire_release(count) == Op::kChosen;
      if (members.is_last[self.thread]) ptx::store_relaxed(count, 0);
    }
    self.sync();
    constexpr int kRowPieces = Passes::kPassOutputs / 8;
    MPKC_NO_UNROLL
    for (int item = self.thread; item < rows * kRowPieces; item += kComputeThreads) {
      const int row = members.of[item / kRowPieces].row, column = (pass * kRowPieces + item % kRowPieces) * 8;
      if (!members.is_last[item / kRowPieces] || column >= Op::kWidth) continue;
      const auto operands = EpiloguePieces<Op>::of(task, row, column);
      Words4 terms[Op::kChosen];
      MPKC_UNROLL
      for (int slot = 0; slot < Op::kChosen; ++slot) terms[slot] = load_piece(term(task, row, slot, column));
      float sums[8] = {};
      MPKC_UNROLL
      for (int i = 0; i < Op::kChosen * 8; ++i) sums[i % 8] += value_at<T>(terms[i / 8], i % 8);
      store_piece(operand(task, Op::kOutput) + panel_offset(row, column, Op::kWidth),
                  narrow_piece<T>([&](int i) { return operands.apply(i, sums + i); }));
    }
    self.sync();
  }
};

}  // namespace mpkc
