// Split-KV divides a decode step's contexts among the tasks of one KV head, which each work this out from the plan.
//
// The tokens' spans are laid end to end and cut into equal splits, so that a skewed batch is balanced and a long
// context uses every worker. Where that gains less than the merge costs, task i takes token i.
#pragma once

#include "device/tasks/attention/kv_cache.cuh"

namespace mpkc {

// A part is the positions from `first` until `end` of one token's context. The tasks from `first_split` to `last_split`
// each have a part of that context.
struct Part {
  int row, first, end;
  int first_split, last_split;
};

template <class Op>
class KvSplit {
 public:
  MPKC_DEVICE KvSplit(const StepPlan& plan, int split) : plan_(plan), split_(split) {
    int total = 0, longest = 0;
    MPKC_NO_UNROLL
    for (int row = 0; row < plan.rows; ++row) {
      const int cost = spans_of(plan.segments[row].position) + kRowCost;
      total += cost;
      longest = max(longest, cost);
    }
    quota_ = max(ceil_div(total, Op::kKvSplits), +kMinQuota);
    if (plan.rows <= Op::kKvSplits && longest <= quota_ + kMergeCost) {
      quota_ = 0;
      row_ = split;
    }
  }

  MPKC_DEVICE bool next(Part& part) {
    MPKC_NO_UNROLL
    while (row_ < plan_.rows) {
      const int row = row_++, position = plan_.segments[row].position, seen = Cache::first_seen_from(position);
      if (quota_ == 0) {
        part = {row, seen, position + 1, split_, split_};
        row_ = kMaxRows;
        return true;
      }
      const int begin = passed_ + kRowCost, end = passed_ = begin + spans_of(position);
      const int from = max(begin, split_ * quota_), until = min(end, (split_ + 1) * quota_);
      if (from >= until) continue;
      const int offset = seen / kSpan - begin;
      part = {row, max((from + offset) * kSpan, seen), min((until + offset) * kSpan, position + 1), begin / quota_,
              (end - 1) / quota_};
      return true;
    }
    return false;
  }

 private:
  using Cache = KvCache<Op>;
  static constexpr int kSpan = Cache::kSpanPositions;
  // The unit of these costs is the time that a span takes.
  static constexpr int kRowCost = 4, kMinQuota = Op::kMinSpans, kMergeCost = 2 * kMinQuota;

  static MPKC_DEVICE int spans_of(int position) {
    return position / kSpan - Cache::first_seen_from(position) / kSpan + 1;
  }

  const StepPlan& plan_;
  const int split_;
  int quota_, row_ = 0, passed_ = 0;
};

}  // namespace mpkc
