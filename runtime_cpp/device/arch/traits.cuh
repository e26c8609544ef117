// These traits hold all that differs between GPU architectures. The generated source defines the macros.
#pragma once

namespace mpkc {

class ArchTraits {
  // Before Hopper there is no TMA, and a thread has 168 registers, where later a compute thread has 224.
  static constexpr bool kBeforeHopper = MPKC_BEFORE_HOPPER;

 public:
  static constexpr int kSharedBytes = MPKC_SHARED_KB * 1024;
  // Without TMA, one warp makes the loader's copies; see copier.cuh.
  static constexpr bool kHasTma = !kBeforeHopper;
  // Compute threads reread their index and step rather than keep them in registers; see Compute::spare_registers.
  static constexpr bool kSparesRegisters = MPKC_SPARES_REGISTERS;
  // Before Hopper, ptxas keeps the registers of a load that may not happen through all other tasks. Tasks there load
  // unconditionally, and discard what they don't need.
  static constexpr bool kSkipsLoads = !kBeforeHopper;

  // The other limits say how much a compute thread's registers hold at once.
  // A decode pass takes this many stages of weights in a round.
  static constexpr int kDecodeRoundStages = kBeforeHopper ? 4 : 8;
  // A decode pass loads this many (token, chunk) slots of its input together.
  static constexpr int kDecodeInputSlots = kBeforeHopper ? 8 : 16;
  // A decode pass holds a round of weights while it loads its input, if M is at most this.
  static constexpr int kMaxMWithWeightsHeld = kBeforeHopper ? 2 : 16;
  // A prefill pass takes this many groups of weight rows.
  static constexpr int kPrefillGroups = kBeforeHopper ? 16 : 32;
  // The MoE down projection loads the inputs of this many (unit, 8 rows) pairs together.
  static constexpr int kMoeRoundInputs = kBeforeHopper ? 2 : 8;
  // Decode attention folds its output accumulators by this factor.
  static constexpr int kAttentionFold = kBeforeHopper ? 2 : 1;
  // Decode attention loads this many split-KV partial results together when it merges them.
  static constexpr int kMergeBatch = kBeforeHopper ? 8 : 16;
  // Prefill attention scores a whole stage of keys at once, if the head size is at most this.
  static constexpr int kMaxDimOfWholeStage = kBeforeHopper ? 64 : 256;
  // Prefill attention keeps some of its queries in shared memory.
  static constexpr bool kParksQueries = kBeforeHopper;
};

}  // namespace mpkc
