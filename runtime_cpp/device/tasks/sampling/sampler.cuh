// The sampler takes the token whose weight divided by exponential noise is greatest. The noise is a hash of the token's
// number, so any threads may try any tokens, in any order.
#pragma once

#include "abi/serving.h"
#include "device/tasks/common/segments.cuh"

namespace mpkc {

class Sampler {
 public:
  MPKC_DEVICE Sampler(const Sampling& sampling, int position)
      : stream_(mix(mix(sampling.seed) + position)),
        // Only the ratio of the two scales counts, and neither overflows a score.
        logit_scale_(fminf(kLog2E / sampling.temperature, 1)),
        noise_scale_(fminf(fmaxf(sampling.temperature / kLog2E, 1e-30f), 1)) {}

  static MPKC_DEVICE bool has_top_k(const Sampling& sampling, int vocabulary) {
    return sampling.top_k > 0 && sampling.top_k < vocabulary;
  }
  // Says whether each tile of a decode step's LM head finds its own winner, which spares a pass over the logits.
  static MPKC_DEVICE bool is_by_tiles(const Launch& launch, const Segment& segment) {
    if (!segment.logits || segment.outputs != 1 + last_node_of(segment) || launch.ranks.count > 1) return false;
    const Sampling& sampling = launch.serving->sampling[segment.slot];
    return sampling.purpose == Purpose::kTokens && sampling.temperature > 0 && !sampling.adjusts_logits() &&
           !has_top_k(sampling, launch.vocabulary);
  }

  MPKC_DEVICE Candidate candidate(float logit, int token) const {
    const float uniform = (mix(mix(token ^ uint32_t(stream_)) + uint32_t(stream_ >> 32)) + 0.5f) * 0x1p-32f;
    // Small noise wins, and there the logarithm of 1 - u has too few digits.
    const float noise =
        uniform < 0x1p-6f ? uniform * (1 + uniform * (0.5f + uniform * (1.0f / 3))) * kLog2E : -ptx::log2(1 - uniform);
    return Candidate::ranked(fmaf(logit, logit_scale_, -ptx::log2(noise) * noise_scale_), token);
  }

 private:
  static MPKC_DEVICE uint32_t mix(uint32_t x) {
    x = (x ^ x >> 16) * 0x85EBCA6Bu;
    x = (x ^ x >> 13) * 0xC2B2AE35u;
    return x ^ x >> 16;
  }
  static MPKC_DEVICE uint64_t mix(uint64_t x) {
    x += 0x9E3779B97F4A7C15ull;
    x = (x ^ x >> 30) * 0xBF58476D1CE4E5B9ull;
    x = (x ^ x >> 27) * 0x94D049BB133111EBull;
    return x ^ x >> 31;
  }

  const uint64_t stream_;
  const float logit_scale_, noise_scale_;
};

}  // namespace mpkc
