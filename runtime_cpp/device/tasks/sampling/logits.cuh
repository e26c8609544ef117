// All compute threads work on one row of logits in global memory, for its argmax, a sample, or its log-softmax.
//
// Every sum that decides a token is of integers, so no order of the threads changes a result.
#pragma once

#include "device/tasks/sampling/sampler.cuh"

namespace mpkc {

class Logits {
 public:
  MPKC_DEVICE Logits(Compute& self, float* row, int count)
      : self_(self), work_(*self.scratch<Work>(0)), row_(row), count_(count) {}

  MPKC_DEVICE Candidate best() {
    Candidate best;
    for_each([&](float logit, int token) { best.keep_best(Candidate::of(logit, token)); });
    return best_of_block(best);
  }

  MPKC_DEVICE void to_log_probabilities(float top) {
    uint64_t mass = 0;
    for_each([&](float logit, int) { mass += uint64_t(ptx::exp2((logit - top) * kLog2E) * 0x1p32f); });
    uint64_t total;
    sum_below(mass, total);
    const float offset = logf(total * 0x1p-32f);
    for_each([&](float logit, int token) { row_[token] = (logit - top) - offset; });
  }

  // Applies the temperature, then top-k, then top-p to what is left; tokens that tie with the last one kept stay too.
  // No logit below `floor` can stay.
  MPKC_DEVICE int sample(float top, float floor, const Sampling& sampling, int position) {
    top_ = top;
    slope_ = fminf(kLog2E / sampling.temperature, 1e30f);
    if (floor > -INFINITY) {
      last_rank_ = rank_of(floor);
      self_.sync();
      if (self_.thread == 0) work_.listed = 0;
      self_.sync();
      make_list();
    }
    MPKC_NO_UNROLL
    for (int by_mass = 0; by_mass < 2; ++by_mass) {
      if (by_mass ? sampling.top_p < 1 : Sampler::has_top_k(sampling, count_)) cut(by_mass, sampling);
    }
    const Sampler sampler(sampling, position);
    Candidate best;
    for_each([&](float logit, int token) {
      if (rank_of(logit) <= last_rank_) best.keep_best(sampler.candidate(logit, token));
    });
    return best_of_block(best).token();
  }

 private:
  static constexpr int kRankBits = 27, kBins = 2048, kBinsAThread = kBins / kComputeThreads, kListed = 2048;

  struct Work {
    uint32_t low[kBins], high[kBins];  // These are the two words of each bin's count or mass.
    Words2 list[kListed];              // Each entry is a logit and its token.
    uint64_t of_warp[kComputeWarps], above;
    uint32_t bin, listed;
  };
  static_assert(sizeof(Work) <= kComputeWarps * kWarpScratchBytes);

  // A rank rises with the distance from the best logit, as finely as a float does. Distances above 65,534 all tie.
  MPKC_DEVICE uint32_t rank_of(float logit) const {
    return ptx::bits_of(fminf(top_ - logit + 1, 65535.0f)) - ptx::bits_of(1.0f);
  }

  // Visits the tokens that are still in question, and perhaps others.
  template <class Visit>
  MPKC_DEVICE void for_each(Visit visit) const {
    // The row's unaligned ends come singly, as listed tokens do.
    const int front = min<int>(-reinterpret_cast<uintptr_t>(row_) / 4 % 4, count_), quads = (count_ - front) / 4;
    MPKC_NO_UNROLL
    for (int i = self_.thread; i < (listed_ ? listed_ : count_ - 4 * quads); i += kComputeThreads) {
      const int token = listed_ ? work_.list[i].y : i < front ? i : i + 4 * quads;
      visit(listed_ ? ptx::float_of(work_.list[i].x) : load_float(row_ + token), token);
    }
    constexpr int kBatch = 8;
    MPKC_NO_UNROLL
    for (int first = self_.thread; !listed_ && first < quads; first += kBatch * kComputeThreads) {
      Words4 loaded[kBatch];
      MPKC_UNROLL
      for (int i = 0; i < kBatch; ++i)
        loaded[i] = load_piece(row_ + front + 4 * min(first + i * kComputeThreads, quads - 1));
      MPKC_UNROLL
      for (int i = 0; i < kBatch; ++i) {
        if (first + i * kComputeThreads >= quads) break;
        const uint32_t bits[] = {loaded[i].x, loaded[i].y, loaded[i].z, loaded[i].w};
        MPKC_UNROLL
        for (int j = 0; j < 4; ++j) visit(ptx::float_of(bits[j]), front + 4 * (first + i * kComputeThreads) + j);
      }
    }
  }

  // Lowers `last_rank_` to the first rank at which the count reaches top-k, or the mass top-p: 11 bits, then 8 and 8.
  MPKC_DEVICE void cut(bool by_mass, const Sampling& sampling) {
    uint32_t start = 0;
    uint64_t goal = sampling.top_k;
    MPKC_NO_UNROLL
    for (int shift = kRankBits - 11; shift >= 0; shift -= 8) {
      self_.sync();
      for (int bin = self_.thread; bin < kBins; bin += kComputeThreads) work_.low[bin] = work_.high[bin] = 0;
      self_.sync();
      for_each([&](float logit, int) {
        const uint32_t rank = rank_of(logit);
        if (rank < start || rank > last_rank_) return;
        const uint32_t amount = by_mass ? ptx::exp2((logit - top_) * slope_) * 0x1p31f : 1,
                       bin = (rank - start) >> shift;
        if (amount && ptx::shared_add(&work_.low[bin], amount) > ~amount) ptx::shared_add(&work_.high[bin], 1);
      });
      self_.sync();

      const auto amount_in = [&](int bin) { return uint64_t(work_.high[bin]) << 32 | work_.low[bin]; };
      const int first = self_.thread * kBinsAThread;
      uint64_t amount = 0, total;
      for (int bin = first; bin < first + kBinsAThread; ++bin) amount += amount_in(bin);
      uint64_t above = sum_below(amount, total);
      if (by_mass && shift == kRankBits - 11) goal = max<uint64_t>(double(total) * sampling.top_p, 1);
      for (int bin = first; bin < first + kBinsAThread && above < goal; above += amount_in(bin++)) {
        if (above + amount_in(bin) >= goal) {
          work_.bin = bin;
          work_.above = above;
        }
      }
      if (self_.thread == 0) work_.listed = 0;
      self_.sync();
      start += work_.bin << shift;
      goal -= work_.above;
      last_rank_ = min(last_rank_, start + (1u << shift) - 1);
      if (!listed_ && shift == kRankBits - 11) make_list();
    }
  }

  // If few tokens are left, later passes take them from shared memory.
  MPKC_DEVICE void make_list() {
    for_each([&](float logit, int token) {
      if (rank_of(logit) > last_rank_) return;
      const uint32_t place = ptx::shared_add(&work_.listed, 1);
      if (place < kListed) work_.list[place] = {ptx::bits_of(logit), uint32_t(token)};
    });
    self_.sync();
    if (work_.listed <= kListed) listed_ = work_.listed;
  }

  // Sums over the threads below this one.
  MPKC_DEVICE uint64_t sum_below(uint64_t value, uint64_t& total) {
    ptx::sync_warp();
    uint64_t below = running_sum(value, self_.lane);
    self_.sync();
    if (self_.lane == 31) work_.of_warp[self_.warp] = below;
    self_.sync();
    total = 0;
    for (int warp = 0; warp < kComputeWarps; ++warp) {
      total += work_.of_warp[warp];
      below += warp < self_.warp ? work_.of_warp[warp] : 0;
    }
    return below - value;
  }

  MPKC_DEVICE Candidate best_of_block(Candidate best) {
    self_.sync();
    best.keep_best_of_warp();
    if (self_.lane == 0) work_.of_warp[self_.warp] = best.key;
    self_.sync();
    for (int warp = 0; warp < kComputeWarps; ++warp) best.keep_best({work_.of_warp[warp]});
    return best;
  }

  Compute& self_;
  Work& work_;
  float* const row_;
  const int count_;
  int listed_ = 0;
  uint32_t last_rank_ = (1u << kRankBits) - 1;
  float top_ = 0, slope_ = 0;
};

}  // namespace mpkc
