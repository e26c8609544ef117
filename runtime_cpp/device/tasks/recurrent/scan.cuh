// A scan carries a request's recurrent state through its tokens of the step. The state's columns are independent, and
// each stays in the registers of a few lanes, so the state crosses the memory bus once each way, however many tokens
// there are.
//
// Op has the generated functions update(frame, lanes, column, old_state), which returns the column after the token,
// and read(frame, lanes, column, old_state, new_state), which returns the store of its readout.
#pragma once

#include "device/tasks/generic/generated.cuh"

namespace mpkc {

// This is the value of a loop's variable, with the turn in which this lane has it. The turn is a constant once the loop
// is unrolled, and so selects a register.
struct LoopIndex {
  int value, turn;

  MPKC_DEVICE LoopIndex(int value, int turn) : value(value), turn(turn) {}
  MPKC_DEVICE LoopIndex(int value) : value(value), turn(value) {}
  MPKC_DEVICE operator int() const { return value; }
};

// This is one lane's share of a column.
template <int kLength, int kLanes>
struct StateColumn {
  static constexpr int kTurns = ceil_div(kLength, kLanes);
  float values[kTurns];

  MPKC_DEVICE float operator[](LoopIndex at) const { return values[at.turn]; }
};

template <int kLength, int kLanes>
struct ColumnLanes {
  int lane;

  // Calls `visit(index, is_inside)` for this lane's share of a loop. A lane without an index repeats the last.
  template <int kCount, class Visit>
  MPKC_DEVICE void for_each(Visit visit) const {
    MPKC_UNROLL
    for (int turn = 0; turn < ceil_div(kCount, kLanes); ++turn) {
      const int index = kLanes == 1 ? turn : turn * kLanes + lane;
      const bool is_inside = kCount % kLanes == 0 || index < kCount;
      visit(LoopIndex(is_inside ? index : kCount - 1, turn), is_inside);
    }
  }

  template <class Reduction, int kTerms, class Term>
  MPKC_DEVICE auto reduce(Term term) const {
    Reduction partial;
    for_each<kTerms>([&](LoopIndex at, bool is_inside) {
      const auto value = term(at);
      if (is_inside) partial.add(value, at);
    });
    return merged_over_lanes<kLanes>(partial).result();
  }

  template <class Value>
  MPKC_DEVICE StateColumn<kLength, kLanes> column_of(Value value) const {
    StateColumn<kLength, kLanes> column;
    for_each<kLength>([&](LoopIndex at, bool) { column.values[at.turn] = value(at); });
    return column;
  }
};

template <class Op>
struct Scan {
  using Column = StateColumn<Op::kLength, Op::kLanes>;
  static constexpr int kWarpColumns = 32 / Op::kLanes;

  // In a step of one token the state's way from DRAM would be most of the task's time, so the loader brings it to L2.
  static MPKC_DEVICE void load(const Task& task, Loader& loader) {
    prefetch_constants<Op, Op::kColumns>(task, loader);
    if constexpr (Op::kPolls && Op::kColumns % 4 == 0) {
      const StepPlan* plan = loader.await_plan();
      if (!plan || !plan->segments[0].position) return;
      const int first = task.column / 4 * 4, columns = round_up(task.column + task.columns, 4) - first;
      MPKC_NO_UNROLL
      for (int turn = 0; turn < Op::kLength / Op::kLanes; ++turn) {
        Copies::prefetch(
            place_of(loader.descriptor(), plan->segments[0].states.before, first, {turn * Op::kLanes, turn}),
            columns * Op::kLanes * sizeof(float));
      }
    }
  }

  static MPKC_DEVICE void run(const Task& task, Compute& self) {
    await_generic_inputs<Op>(task, self);
    scan_segments(task, self, kMaxPrefillTokens);
  }

  // Scans the segments of up to `max_rows` tokens. If the state forgets all but the last kMemory tokens, as a short
  // convolution's does, the warps also divide a segment's tokens into spans.
  static MPKC_DEVICE void scan_segments(const Task& task, Compute& self, int max_rows) {
    const int groups = ceil_div(int(task.columns), kWarpColumns), end = task.column + task.columns;
    const int spans = Op::kMemory ? max(kComputeWarps / groups, 1) : 1, items = self.shared.plan.segment_count * groups;
    MPKC_NO_UNROLL
    for (int item = self.warp; item < items * spans; item += kComputeWarps) {
      const int span = Op::kMemory ? item / items : 0;
      const Segment& segment = self.shared.plan.segments[(item - span * items) / groups];
      const int span_rows = max(ceil_div(segment.rows, spans), +kMinSpanRows);
      if (segment.rows > max_rows || span * span_rows >= segment.rows) continue;
      const int column = task.column + item % groups * kWarpColumns + self.lane / Op::kLanes;
      const int first_row = segment.row + span * span_rows;
      // Shuffles take whole warps, so lanes without a column repeat the last, and store nothing.
      Worker{task, self, {self.lane % Op::kLanes}, min(column, end - 1), column < end, first_row, first_row + span_rows}
          .scan(segment);
    }
  }

  // A segment has up to three parts: until the state that is to be saved, the other known tokens, and the drafts. These
  // leave no trace in the stored state, so the next step takes the accepted ones again.
  enum Part : int { kUntilSaved, kKnown, kDrafts };
  static MPKC_DEVICE int first_part(const Segment& segment) {
    return segment.states.saved_pages ? kUntilSaved : kKnown;
  }
  static MPKC_DEVICE int last_part(const Segment& segment) { return last_node_of(segment) ? kDrafts : kKnown; }
  static MPKC_DEVICE int end_of_part(const Segment& segment, int part) {
    if (part == kUntilSaved) return segment.row + segment.states.saved_at(segment.position) - segment.position;
    return segment.row + segment.rows - (part == kKnown ? last_node_of(segment) : 0);
  }

  // A state lies by turns, so that a warp's loads are contiguous. A short last turn has only the lanes that use it.
  static MPKC_DEVICE float* place_of(const Task& task, int entry, int column, LoopIndex at) {
    const int turn_lanes = Op::kLength % Op::kLanes ? min(+Op::kLanes, Op::kLength - at.turn * Op::kLanes) : Op::kLanes;
    const int offset = at.turn * Op::kLanes * Op::kColumns + column * turn_lanes + at.value % Op::kLanes;
    return operand<float>(task, Op::kState) + int64_t(entry) * (Op::kColumns * Op::kLength) + offset;
  }

 private:
  static constexpr int kMinSpanRows = 32;
  static_assert(Op::kMemory <= kMinSpanRows);

  struct Worker {
    const Task& task;
    Compute& self;
    ColumnLanes<Op::kLength, Op::kLanes> lanes;
    int column;
    bool stores;
    int span_first, span_end;  // This warp stores the readouts of these rows.

    // The first span's warp alone reads and writes the state. Any warp makes up for skipped rows by the last kMemory.
    MPKC_DEVICE void scan(const Segment& segment) const {
      const StateEntries entries = segment.states;
      const bool owns_state = !Op::kMemory || span_first == segment.row;
      Column state = lanes.column_of([&](LoopIndex at) {
        return owns_state && segment.position ? load_float(place_of(task, entries.before, column, at)) : 0.0f;
      });
      int row = owns_state ? segment.row : span_first - Op::kMemory;
      MPKC_NO_UNROLL
      for (int part = owns_state ? first_part(segment) : last_part(segment); part <= last_part(segment); ++part) {
        const int end = owns_state ? end_of_part(segment, part) : min(span_end, segment.row + segment.rows);
        MPKC_NO_UNROLL
        for (; row < end; row += Op::kBatch) {
          if (Op::kMemory && row >= span_end) row = max(row, end - Op::kMemory);
          advance(state, row, end);
        }
        row = end;
        ptx::sync_warp();  // A lane that repeats a column has read it before its owner overwrites it.
        if constexpr (Op::kUpdates) {
          lanes.template for_each<Op::kLength>([&](LoopIndex at, bool is_inside) {
            if (is_inside && stores && owns_state && part != kDrafts)
              *place_of(task, part == kKnown ? entries.after : entries.saved, column, at) = state[at];
          });
        }
      }
    }

    // Takes up to kBatch tokens. It has no branch before its stores, so that all its loads can be in flight together.
    MPKC_DEVICE void advance(Column& state, int first, int end) const {
      const auto step = [&](int row) {
        const Frame frame = {task, self, min(row, end - 1)};
        const Column before = state;
        if constexpr (Op::kUpdates) {
          const Column after = Op::update(frame, lanes, column, before);
          state = lanes.column_of([&](LoopIndex at) { return Op::kBatch == 1 || row < end ? after[at] : before[at]; });
        }
        if constexpr (Op::kReads) return Op::read(frame, lanes, column, before, state);
      };
      if constexpr (Op::kReads) {
        decltype(step(0)) readouts[Op::kBatch];
        MPKC_UNROLL
        for (int i = 0; i < Op::kBatch; ++i) readouts[i] = step(first + i);
        MPKC_UNROLL
        for (int i = 0; i < Op::kBatch; ++i) {
          const bool is_in_span = !Op::kMemory || (first + i >= span_first && first + i < span_end);
          if (stores && lanes.lane == 0 && first + i < end && is_in_span) readouts[i].commit();
        }
      } else {
        MPKC_UNROLL
        for (int i = 0; i < Op::kBatch; ++i) step(first + i);
      }
    }
  };
};

}  // namespace mpkc
