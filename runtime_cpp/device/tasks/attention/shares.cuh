// Divides a narrow step's contexts among the tasks of one KV head, which each work this out from the plan.
//
// The rows' spans are laid end to end and cut into equal shares, so that a skewed batch is balanced and a long context
// uses every worker. Where that gains less than the merge costs, task i takes row i.
#pragma once

#include "device/tasks/attention/kv_cache.cuh"

namespace mpkc {

// The positions from `first` until `end` of one row. The tasks from `first_share` to `last_share` each have a part.
struct Part {
  int row, first, end;
  int first_share, last_share;
};

template <class Op>
class Share {
 public:
  MPKC_DEVICE Share(const StepPlan& plan, int share) : plan_(plan), share_(share) {
    int total = 0, longest = 0;
    MPKC_NO_UNROLL
    for (int row = 0; row < plan.rows; ++row) {
      const int cost = spans_of(plan.segments[row].position) + kRowCost;
      total += cost, longest = most(longest, cost);
    }
    quota_ = most(ceil_div(total, Op::kKvSplits), +kLeastQuota);
    if (plan.rows <= Op::kKvSplits && longest <= quota_ + kMergeCost) quota_ = 0, row_ = share;
  }

  MPKC_DEVICE bool next(Part& part) {
    MPKC_NO_UNROLL
    while (row_ < plan_.rows) {
      const int row = row_++, position = plan_.segments[row].position, seen = Cache::first_seen_from(position);
      if (quota_ == 0) {
        part = {row, seen, position + 1, share_, share_};
        row_ = kMaxRows;
        return true;
      }
      const int begin = passed_ + kRowCost, end = passed_ = begin + spans_of(position);
      const int from = most(begin, share_ * quota_), until = least(end, (share_ + 1) * quota_);
      if (from >= until) continue;
      const int offset = seen / kSpan - begin;
      part = {row, most((from + offset) * kSpan, seen), least((until + offset) * kSpan, position + 1), begin / quota_,
              (end - 1) / quota_};
      return true;
    }
    return false;
  }

 private:
  using Cache = KvCache<Op>;
  static constexpr int kSpan = Cache::kSpanPositions;
  // In the time that a span takes.
  static constexpr int kRowCost = 4, kLeastQuota = Op::kMinSpans, kMergeCost = 2 * kLeastQuota;

  static MPKC_DEVICE int spans_of(int position) {
    return position / kSpan - Cache::first_seen_from(position) / kSpan + 1;
  }

  const StepPlan& plan_;
  const int share_;
  int quota_, row_ = 0, passed_ = 0;
};

}  // namespace mpkc
