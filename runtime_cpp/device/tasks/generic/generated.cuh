// This task runs a generated expression: elementwise work, reductions, gathers and scatters, in any mix.
#pragma once

#include "device/tasks/generic/polled_rows.cuh"

namespace mpkc {

// Reduces every kStep-th term from `first` on. Several are loaded before the first is used.
template <class Reduction, int kTerms, int kStep, class Term>
MPKC_DEVICE Reduction reduce_some(int first, Term term) {
  Reduction reduction;
  if constexpr (kTerms > 0) {
    constexpr int kTurns = ceil_div(kTerms, kStep), kBatch = ceil_div(kTurns, ceil_div(kTurns, 16));
    MPKC_NO_UNROLL
    for (int turn = 0; turn < kTurns; turn += kBatch) {
      MPKC_UNROLL
      for (int i = 0; i < kBatch; ++i) {
        const int at = first + (turn + i) * kStep;
        const bool inside = kTerms % (kBatch * kStep) == 0 || at < kTerms;
        const auto value = term(inside ? at : kTerms - 1);
        if (inside) reduction.add(value, at);
      }
    }
  }
  return reduction;
}

template <class Reduction, int kTerms, class Term>
MPKC_DEVICE auto reduce_alone(Term term) {
  return reduce_some<Reduction, kTerms, 1>(0, term).result();
}

// Gives each of kLanes neighbouring lanes the reduction of all their partial ones.
template <int kLanes, class Reduction>
MPKC_DEVICE Reduction merged_over_lanes(Reduction partial) {
  MPKC_UNROLL
  for (int mask = kLanes / 2; mask; mask /= 2) {
    uint32_t words[ceil_div(sizeof(Reduction), 4)] = {};
    memcpy(words, &partial, sizeof(Reduction));
    MPKC_UNROLL
    for (uint32_t& word : words) word = ptx::shuffle_xor(word, mask);
    Reduction other;
    memcpy(static_cast<void*>(&other), words, sizeof(Reduction));
    partial.merge(other);
  }
  return partial;
}

// Lanes are the threads that share an item: a part of a warp, or the whole task.
template <int kLanes>
struct Lanes {
  Compute& self;
  bool stores;  // A thread without an item repeats the last and doesn't store, because shuffles take whole warps.

  MPKC_DEVICE int lane() const { return self.thread % kLanes; }

  template <class Reduction, int kTerms, class Term>
  MPKC_DEVICE auto reduce(Term term) const {
    constexpr int kInWarp = kLanes < 32 ? kLanes : 32;
    Reduction partial = merged_over_lanes<kInWarp>(reduce_some<Reduction, kTerms, kLanes>(lane(), term));
    if constexpr (kLanes > 32) {
      Reduction* const of_warp = reinterpret_cast<Reduction*>(self.shared.block_scratch);
      self.sync();
      if (self.lane == 0) of_warp[self.warp] = partial;
      self.sync();
      partial = of_warp[0];
      MPKC_UNROLL
      for (int warp = 1; warp < kComputeWarps; ++warp) partial.merge(of_warp[warp]);
    }
    return partial.result();
  }

  template <int kCount, class Target, class Place, class Value>
  MPKC_DEVICE void store(Target target, Place place, Value value) const {
    const auto inside = [&](int turn) { return kCount % kLanes == 0 || turn * kLanes + lane() < kCount; };
    store_in_batches<ceil_div(kCount, kLanes)>(
        [&](int turn) {
          const int inner = inside(turn) ? turn * kLanes + lane() : kCount - 1;
          return Pending{target, place(inner), value(inner)};
        },
        [&](int turn) { return stores && inside(turn); });
  }
};

// Op has the generated function compute(frame, lanes, item). With kSteps a task takes all items of some tokens of the
// step, or some items of one, and an item is kItemColumns of its columns. Otherwise its columns are its items.
template <class Op>
struct Generated {
  static MPKC_DEVICE void load(const Task& task, Loader& loader) {
    prefetch_constants<Op, Op::kItems * Op::kItemColumns>(task, loader);
  }

  static MPKC_DEVICE void run(const Task& task, Compute& self) {
    const int first_item = task.column / Op::kItemColumns;
    const int earlier_rows = Op::kSteps ? self.row_end(task) - int(task.row) - 1 : 0;
    const int end = first_item + earlier_rows * Op::kItems + task.columns / Op::kItemColumns;
    await_generic_inputs<Op>(task, self);
    MPKC_NO_UNROLL
    for (int first = first_item + (Op::kLanes > 32 ? 0 : self.warp * (32 / Op::kLanes));
         first < end && earlier_rows >= 0; first += kComputeThreads / Op::kLanes) {
      const int wanted = first + self.lane / Op::kLanes, item = min(wanted, end - 1);
      const Frame frame = {task, self, Op::kSteps ? int(task.row) + item / Op::kItems : 0};
      Op::compute(frame, Lanes<Op::kLanes>{self, wanted == item}, Op::kSteps ? item % Op::kItems : item);
    }
  }
};

}  // namespace mpkc
