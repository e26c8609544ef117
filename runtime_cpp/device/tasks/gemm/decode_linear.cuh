// A decode linear computes output = epilogue(norm(input) W^T, ...) for 1 to 16 tokens.
#pragma once

#include "device/tasks/gemm/decode_pass.cuh"
#include "device/tasks/sampling/sampler.cuh"

namespace mpkc {

// DecodeLinearSettings in mpkc/ops/linear.py describes the settings of Op. With kArgmax the output is Candidates
// [token][best, sampled][tile], and logits are stored only where a request asks for them.
template <class Op>
struct DecodeLinear {
  using Pass = DecodePass<Op>;
  using Weights = typename Pass::Weights;
  static constexpr int kPassOutputs = Pass::kPassOutputs, kItems = Pass::kItems;

  static MPKC_DEVICE int first_row(const Task& task) { return Op::kFixed ? task.row : 0; }

  static MPKC_DEVICE void load(const Task& task, Loader& loader) {
    Weights::template load_tile<Op, Pass::kGroups>(task, loader);
  }

  static MPKC_DEVICE void run(const Task& task, Compute& self) {
    const int rows = Op::kM == 1  ? 1
                     : Op::kFixed ? task.rows
                                  : self.rows(),
              groups = Weights::template groups_of<Op::kProducts>(task);
    const float norm_bound = Pass::bound_norm_weights(task, self);
    // A step's buffers have all kM rows. Loading them spares registers; see ArchTraits::kSkipsLoads.
    const auto is_live = [&](int row) { return (!ArchTraits::kSkipsLoads && !Op::kFixed) || row < rows; };
    Candidate best[kItems];
    float squares[Op::kM] = {};

    MPKC_NO_UNROLL
    for (int group = 0; group < groups; group += Pass::kGroups) {
      const int column = task.column + group * kGroupRows / Op::kProducts;
      const int outputs = min<int>(task.column + task.columns - column, +kPassOutputs);
      typename Pass::Operands operands[kItems] = {};
      Pass::run(task, self, first_row(task), rows, is_live, groups - group, group == 0, norm_bound, squares, [&] {
        if (group == 0) {
          self.await_inputs();
        } else {
          self.sync();
        }
        Pass::for_each_item(self, rows, outputs, [&](int i, int row, int at) {
          operands[i].template load<Op::kPolls>(task, first_row(task) + row, column + at);
        });
      });
      Pass::for_each_item(self, rows, outputs, [&](int i, int row, int at) {
        if constexpr (Op::kPolls) operands[i].await(task, self, row, column + at);
        const float value = Pass::finish(self, row, at, operands[i]);
        const int place = (first_row(task) + row) * row_stride(Op::kWidth) + column + at;
        if constexpr (Op::kArgmax) {
          best[i].keep_best(Candidate::of(value, column + at));
          if (float* logits = logits_of(self, row)) logits[column + at] = value;
        } else if constexpr (Op::kFloatOutput) {
          store_polled_float(operand<float>(task, Op::kOutput) + place, value);
        } else {
          ptx::store_polled(operand(task, Op::kOutput) + place, ptx::from_float(typename Op::Type{}, value));
        }
      });
    }
    if constexpr (Op::kArgmax) store_candidates(task, self, rows, best);
  }

 private:
  static MPKC_DEVICE const Segment& segment_of(const Compute& self, int row) {
    return self.shared.plan.segments[Op::kM == 1 ? 0 : self.shared.plan.table[row].segment];
  }
  // Returns where a token's logits go, or null if its request doesn't ask for them.
  static MPKC_DEVICE float* logits_of(const Compute& self, int row) {
    const Segment& segment = segment_of(self, row);
    if (Op::kM == 1) return segment.logits;
    const bool is_wanted = segment.logits && row >= segment.output;
    return is_wanted ? segment.logits + int64_t(row - segment.output) * self.launch.vocabulary : nullptr;
  }

  static MPKC_DEVICE void store_candidates(const Task& task, Compute& self, int rows, const Candidate (&best)[kItems]) {
    Candidate* all = self.scratch<Candidate>(0);
    self.sync();
    Pass::for_each_item(self, rows, kPassOutputs,
                        [&](int i, int row, int at) { all[row * kPassOutputs + at] = best[i]; });
    self.sync();
    for (int row = self.warp; row < rows; row += kComputeWarps) {
      Candidate winner;
      for (int at = self.lane; at < kPassOutputs; at += 32) winner.keep_best(all[row * kPassOutputs + at]);
      winner.keep_best_of_warp();
      Candidate* const to = operand<Candidate>(task, Op::kOutput) + row * row_stride(2 * Op::kTiles) + task.tile;
      if (self.lane == 0) *to = winner;
      const Segment& segment = segment_of(self, row);
      const bool is_output = kSpeculates ? row >= segment.output : row == segment.output;
      if (is_output && Sampler::is_by_tiles(self.launch, segment)) {
        const Candidate sampled = sample_in_tile(task, self, segment, row);
        if (self.lane == 0) to[Op::kTiles] = sampled;
      }
    }
  }

  // One warp samples a token from the logits that this task has stored.
  static MPKC_DEVICE Candidate sample_in_tile(const Task& task, Compute& self, const Segment& segment, int row) {
    constexpr int kBatch = 8;
    const int position = kSpeculates ? self.shared.plan.table[row].position : segment.position + segment.rows - 1;
    const Sampler sampler(self.launch.serving->sampling[segment.slot], position);
    const int64_t offset = kSpeculates ? int64_t(row - segment.output) * self.launch.vocabulary : 0;
    const int last = task.column + task.columns - 1;
    Candidate best;
    MPKC_NO_UNROLL
    for (int first = task.column + self.lane; first <= last; first += 32 * kBatch) {
      float logits[kBatch];
      MPKC_UNROLL
      for (int i = 0; i < kBatch; ++i) logits[i] = load_float(segment.logits + offset + min(first + 32 * i, last));
      MPKC_UNROLL
      for (int i = 0; i < kBatch; ++i) best.keep_best(sampler.candidate(logits[i], min(first + 32 * i, last)));
    }
    ptx::sync_warp();
    best.keep_best_of_warp();
    return best;
  }
};

}  // namespace mpkc
