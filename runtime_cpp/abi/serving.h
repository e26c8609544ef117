// How a decoder's requests reach the kernel, and what it keeps about them between steps and launches.
#pragma once

#include "abi/launch.h"

namespace mpkc {

constexpr int kSlots = 32;  // The planner has a lane for each. Those that don't run hold kept sequences' KV.

enum class Purpose : uint32_t { kTokens, kLogits, kLogProbabilities };

struct Sampling {
  uint64_t seed;
  Purpose purpose;
  float temperature;                    // 0 takes the best token
  int32_t top_k;                        // 0 for all
  float top_p;                          // 1 for all
  int32_t stop_tokens[kMaxStopTokens];  // padded with -1
};

enum class Order : uint32_t { kRun, kCancel, kDrop };  // kDrop also frees a kept sequence's KV.
enum class Stage : uint32_t { kWaiting, kAdmitted, kReleased };
enum class Finish : uint32_t { kRunning, kLength, kStop, kNotFinite, kCancelled };

// A request, in mapped host memory. Room for `limit` tokens follows it.
struct Record {
  uint64_t sequence;  // The request continues and keeps this sequence's KV; 0 for none.
  float* logits;      // The logits of positions from `logits_from` on go here; may be null.
  int32_t logits_from;
  int32_t reusable;  // The sequence's KV is still valid for this many leading positions.
  int32_t length;    // tokens given
  int32_t limit;     // the length at which it ends
  Sampling sampling;

  Order order;  // the host may raise it at any time, and then rings the doorbell

  // The kernel writes the fields below. It never touches a record again once it has released it.
  Stage stage;
  int32_t known;  // tokens given and generated
  Finish finish;  // written after the last change to `known`
  int32_t not_finite_at;
};

struct Statistics {
  uint64_t steps, wide_steps, rows, preemptions, evictions, free_pages, expert_reads;
};

// The host and the kernel signal each other through this, in mapped host memory.
struct Mailbox {
  uint32_t doorbell;  // The host increments it after changing `arrivals`, `stop` or an order.
  uint32_t arrivals;  // in this launch's inbox
  uint32_t stop;
  uint32_t abort;  // With tensor parallelism, this ends the launch within the current step.

  // The kernel writes the fields below.
  alignas(128) uint32_t ended_well;
  Statistics statistics;
};

enum class Use : uint32_t { kFree, kRunning, kParked };

struct Slot {
  Use use;
  int32_t pages;
  int32_t cached;  // positions that have KV
  int32_t length, limit, logits_from;
  int32_t last_token;  // -1 until one has been generated
  uint32_t samples;    // Its token is sampled, so it needs all logits.
  uint64_t ticket;     // the order of admission
  uint64_t sequence;
  Record* record;
  float* logits;
};

// The sampling task passes this to the planner.
struct alignas(16) Choice {
  int32_t token;
  uint32_t stops;
  uint64_t not_finite;  // the complement of the first such position, or 0
};

constexpr int kMaxJointOutputs = kPanelRows;  // rows of the head in a step of a split model

// Each rank has one in its symmetric memory. It holds what rank 0 sends the others, and what they send it.
struct Exchange {
  struct Offers {
    uint64_t best[kMaxRanks], signals[kMaxRanks];
  };
  StepPlan plan;
  int32_t tokens[kMaxWideRows];
  uint64_t planned[kMaxRanks], finished[kMaxRanks];
  Offers offers[kMaxJointOutputs];
};

// The planner's state between launches, in device memory. It starts as zeros, except for the count of free pages.
struct Serving {
  Slot slots[kSlots];
  Sampling sampling[kSlots];
  Choice choices[kSlots];
  uint32_t epochs[kMaxGraphs];
  uint64_t tickets;
  Statistics statistics;
};

}  // namespace mpkc
