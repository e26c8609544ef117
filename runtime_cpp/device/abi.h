// What the host and the kernel both read: resolved tasks, the step's plan and the launch arguments.
#pragma once

#include <cstdint>

namespace mpkc {

constexpr int kThreads = 384;  // two compute warpgroups, and one of helper warps
constexpr int kRingPages = 11;
constexpr int kMaxRows = 16;
constexpr int kMaxOperands = 11;
constexpr int kMaxPorts = 16;
constexpr int kMaxStopTokens = 16;
constexpr int kKvPagePositions = 64;
constexpr int kCounterStride = 32;  // one 128-byte line per event counter
constexpr uint32_t kNone = 0xFFFFFFFF;
constexpr uint64_t kNoFault = ~0ull;

enum class Element : uint32_t { kBf16, kFp16, kFp32 };

// One tile of an operator. It has 32 words, so that a warp fetches it with one load a lane.
struct alignas(16) Task {
  uint32_t variant;  // which instantiation in the generated source runs it
  uint32_t row, column, columns, rows;
  uint32_t index;  // in the linearized tGraph
  uint32_t tile;   // among its operator's tasks
  uint32_t wait_event, wait_count, trigger_event;
  void* operands[kMaxOperands];
};
static_assert(sizeof(Task) == 128);

// One token of one request.
struct Row {
  int32_t slot, position, token;
  float* logits;  // where this position's logits go, or null
};

struct StepPlan {
  int32_t rows;  // 0 ends the launch
  Row row[kMaxRows];
};

enum class Finish : int32_t { kRunning, kLength, kStop, kNotFinite };

struct Sequence {
  int32_t position;  // the next one to feed
  int32_t length;    // tokens known: the prompt, and those generated
  int32_t limit;     // the length at which it ends
  Finish finish;
  int32_t stop_tokens[kMaxStopTokens];  // padded with -1
};

// Everything that the host reads back after a launch, in one copy.
struct State {
  uint64_t fault;  // the least (step << 32 | task index) at which a worker timed out
  uint32_t steps;  // decoder steps that this launch finished
  StepPlan plan;
  Sequence sequences[kMaxRows];
};

// A caller's tensor: contiguous rows.
struct Port {
  void* data;
  Element element;
};

struct Launch {
  const Task* tasks;            // every worker's queue, one after another
  const uint32_t* queue_start;  // workers + 1 offsets into `tasks`
  uint32_t* counters;
  State* state;
  uint32_t end_event, end_count;
  uint32_t epoch;  // steps that this tGraph has run before; counters are never reset
  uint32_t max_steps;
  uint32_t loads_in_flight;
  uint32_t jitter_seed;
  uint64_t deadline_ns;

  // Decoders.
  int32_t* tokens;            // [slot][tokens_per_slot]
  const int32_t* page_table;  // [slot][pages_per_slot]
  int32_t tokens_per_slot, pages_per_slot, vocabulary;

  // Plain graphs, which take `bucket_rows` of `total_rows` a step. Decoders leave `total_rows` at 0.
  uint32_t total_rows, bucket_rows;
  Port ports[kMaxPorts];
};

// What the generated source hands to the runtime.
struct Kernel {
  void (*entry)(Launch);
  uint32_t shared_bytes;
  uint32_t variants;
};

Kernel generated_kernel();
extern const char kBuildId[33];

}  // namespace mpkc
