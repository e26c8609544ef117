// All compute threads work on one row of logits in global memory.
//
// A pass over a whole row takes one SM about 15 microseconds, so passes leave out what they can. The row is cut into
// slices, whose best logits are known, and a pass skips the slices that lie below the *floor*. Once few tokens are left
// above the floor, a list in shared memory stands in for the row.
//
// Every sum that decides a token is of integers, so no order of the threads changes a result.
#pragma once

#include "device/worker/compute.cuh"

namespace mpkc {

// An adjusted logit lies within this bound, and a token that a mask forbids lies below it.
constexpr float kMaxLogit = 3e38f, kForbiddenLogit = -3.4e38f;

class Logits {
 public:
  MPKC_DEVICE Logits(Compute& self, float* row, int count)
      : self(self), row(row), count(count), work_(*self.scratch<Work>(0)) {}

  // Each of these three must come before any pass. This one makes the LM head's tiles the slices.
  MPKC_DEVICE void summarise_tiles(int tiles, Candidate of_this_threads_tile) {
    slices_ = tiles;
    granule_ = kGroupRows;
    self.sync();
    work_.best_of_slice[self.thread] = of_this_threads_tile;
    find_best();
  }
  MPKC_DEVICE void summarise() {
    summarise([&](int token) { return load_float(row + token); }, [](float logit, int) { return logit; });
  }
  // `logit_of(load(token), token)` gives a logit, which it must also have stored if the row lacks it.
  template <class Load, class LogitOf>
  MPKC_DEVICE void summarise(Load load, LogitOf logit_of) {
    self.locate();
    granule_ = 32 * kBatch;
    slices_ = min(ceil_div(count, granule_), kComputeThreads);
    self.sync();
    MPKC_NO_UNROLL
    for (int slice = self.warp; slice < slices_; slice += kComputeWarps) {
      Candidate winner;
      for_each_in(slice, load,
                  [&](auto loaded, int token) { winner.keep_best(Candidate::of(logit_of(loaded, token), token)); });
      ptx::sync_warp();
      winner.keep_best_of_warp();
      if (self.lane == 0) work_.best_of_slice[slice] = winner;
    }
    self.sync();
    find_best();
  }

  // Visits the tokens whose logits reach both the floor and `lowest`.
  template <class Visit>
  MPKC_DEVICE void for_each(float lowest, Visit visit) const {
    self.locate();
    lowest = fmaxf(lowest, floor);
    const auto filter = [&](float logit, int token) {
      if (logit >= lowest) visit(logit, token);
    };
    MPKC_NO_UNROLL
    for (int i = self.thread; i < listed_; i += kComputeThreads)
      filter(ptx::float_of(work_.list[i].x), work_.list[i].y);
    MPKC_NO_UNROLL
    for (int slice = self.warp; !listed_ && slice < slices_; slice += kComputeWarps) {
      if (work_.best_of_slice[slice].logit() >= lowest)
        for_each_in(slice, [&](int token) { return load_float(row + token); }, filter);
    }
    ptx::sync_warp();
  }

  // A token's mass is exp2(slope * (logit - best)) in units of 2^-kMassBits.
  static constexpr int kMassBits = 36;
  struct Masses {
    uint64_t all, above;
  };
  // Sums the mass of the tokens from `lowest` on, and that of those above `border`.
  MPKC_DEVICE Masses masses(float slope, float lowest, float border) {
    const float top = best.logit();
    Masses mine = {}, sums;
    for_each(fmaxf(lowest, top - kMassBits / slope), [&](float logit, int) {
      const uint64_t mass = ptx::exp2(fmaf(logit - top, slope, kMassBits));
      mine.all += mass;
      mine.above += logit > border ? mass : 0;
    });
    sum_below(mine.all, sums.all);
    sum_below(mine.above, sums.above);
    return sums;
  }

  // Raises the floor cheaply, so that at least `k` tokens stay, and lists those if they are few.
  MPKC_DEVICE void keep_at_least(int k) {
    if (k <= slices_) {
      const Candidate mine = work_.best_of_slice[min(self.thread, slices_ - 1)];
      int better = 0;
      for (int slice = 0; slice < slices_; ++slice) better += work_.best_of_slice[slice].key > mine.key;
      floor = fmaxf(floor, best_of_block(better == k - 1 ? mine : Candidate{}).logit());
    }
    if (k <= slices_ || count <= kListed) make_list();
  }

  // Raises the floor to the logit of rank `k`, by a radix selection of 11, 11 and 10 bits.
  MPKC_DEVICE void keep_best(int k) {
    keep_at_least(k);
    uint32_t start = 0, span = ~0u;
    MPKC_NO_UNROLL
    for (int pass = 0; pass < 3; ++pass) {
      self.locate();
      const int shift = max(21 - 11 * pass, 0);
      self.sync();
      for (int bin = self.thread; bin < kBins; bin += kComputeThreads) work_.bins[bin] = 0;
      self.sync();
      for_each(floor, [&](float logit, int) {
        const uint32_t offset = uint32_t(Candidate::ranked(logit, 0).key >> 32) - start;
        if (offset <= span) ptx::shared_add(&work_.bins[offset >> shift], 1);
      });
      self.sync();

      // The first thread has the highest bins.
      const int highest = kBins - 1 - self.thread * kBinsAThread;
      uint64_t mine = 0, total;
      for (int i = 0; i < kBinsAThread; ++i) mine += work_.bins[highest - i];
      int above = sum_below(mine, total);
      if (total < uint64_t(k)) return;  // A mask has left fewer tokens.
      for (int bin = highest; bin > highest - kBinsAThread && above < k; above += work_.bins[bin--]) {
        if (above + int(work_.bins[bin]) >= k) work_.selected = {uint32_t(bin), uint32_t(above)};
      }
      self.sync();
      start += work_.selected.x << shift;
      k -= work_.selected.y;
      span = (1u << shift) - 1;
      floor = fmaxf(floor, Candidate{uint64_t(start) << 32}.logit());
      if (pass == 0 && !listed_) make_list();
    }
  }

  MPKC_DEVICE void keep_all() {
    floor = -INFINITY;
    listed_ = 0;
  }

  MPKC_DEVICE Candidate best_of_block(Candidate mine) {
    self.locate();
    self.sync();
    mine.keep_best_of_warp();
    if (self.lane == 0) work_.of_warp[self.warp] = mine.key;
    self.sync();
    for (int warp = 0; warp < kComputeWarps; ++warp) mine.keep_best({work_.of_warp[warp]});
    return mine;
  }

  Compute& self;
  float* row;
  const int count;
  Candidate best;
  float floor = -INFINITY;

 private:
  static constexpr int kBatch = ArchTraits::kLogitLoads, kBins = 2048, kBinsAThread = kBins / kComputeThreads,
                       kListed = 2048;
  static_assert(kMaxWorkers <= kComputeThreads, "each tile of the LM head needs a thread");

  struct Work {
    Candidate best_of_slice[kComputeThreads];
    uint32_t bins[kBins];
    Words2 list[kListed];  // Each entry is a logit and its token.
    uint64_t of_warp[kComputeWarps];
    Words2 selected;  // These are a bin, and the count of the tokens above it.
    uint32_t listed;
  };
  static_assert(sizeof(Work) <= kComputeWarps * kWarpScratchBytes);

  MPKC_DEVICE void find_best() {
    best = best_of_block(self.thread < slices_ ? work_.best_of_slice[self.thread] : Candidate{});
  }

  // The slices are cut as `split_columns` in mpkc/ops/tiling.py cuts tiles.
  MPKC_DEVICE int start_of(int slice) const {
    return min<uint32_t>(uint32_t(ceil_div(count, granule_)) * slice / slices_ * granule_, count);
  }

  // One warp visits a slice. Several loads are under way before the first is used.
  template <class Load, class Use>
  MPKC_DEVICE void for_each_in(int slice, Load load, Use use) const {
    const int end = start_of(slice + 1);
    MPKC_NO_UNROLL
    for (int start = start_of(slice); start < end; start += 32 * kBatch) {
      const int first = start + self.lane;
      decltype(load(0)) loaded[kBatch];
      MPKC_UNROLL
      for (int i = 0; i < kBatch; ++i) loaded[i] = load(min(first + 32 * i, end - 1));
      ptx::sync_warp();  // Without it, ptxas moves each load behind the test for its use.
      MPKC_UNROLL
      for (int i = 0; i < kBatch; ++i) {
        if (first + 32 * i >= end) break;
        use(loaded[i], first + 32 * i);
      }
    }
  }

  MPKC_DEVICE void make_list() {
    self.sync();
    if (self.thread == 0) work_.listed = 0;
    self.sync();
    for_each(floor, [&](float logit, int token) {
      const uint32_t place = ptx::shared_add(&work_.listed, 1);
      if (place < kListed) work_.list[place] = {ptx::bits_of(logit), uint32_t(token)};
    });
    self.sync();
    if (work_.listed <= kListed) listed_ = work_.listed;
  }

  // Sums over the threads below this one.
  MPKC_DEVICE uint64_t sum_below(uint64_t value, uint64_t& total) {
    self.locate();
    ptx::sync_warp();
    uint64_t below = running_sum(value, self.lane);
    self.sync();
    if (self.lane == 31) work_.of_warp[self.warp] = below;
    self.sync();
    total = 0;
    for (int warp = 0; warp < kComputeWarps; ++warp) {
      total += work_.of_warp[warp];
      below += warp < self.warp ? work_.of_warp[warp] : 0;
    }
    return below - value;
  }

  Work& work_;
  int slices_ = 0, granule_ = 0, listed_ = 0;
};

}  // namespace mpkc
