// What the host and the workers both read: resolved tasks, the step's plan and the launch arguments.
#pragma once

#include <cstdint>

#include "device/formats/packed.h"

namespace mpkc {

constexpr int kThreads = 384;  // two compute warpgroups, and one of helper warps
constexpr int kMaxRingPages = 11;
constexpr int kMaxRows = 16;  // of a decode step, and requests in any step
constexpr int kMaxWideRows = 4096;
constexpr int kMaxGraphs = 32;
constexpr int kMaxWorkers = 256;
constexpr int kMaxOperands = 11;
constexpr int kMaxPorts = 256;
constexpr int kMaxStopTokens = 16;
constexpr int kMaxExperts = 512, kMaxChosen = 16;  // of a layer, and of a row
constexpr int kMaxRanks = 8;
constexpr int kKvPagePositions = 64;
constexpr int kCounterStride = 32;  // one 128-byte line per event counter
constexpr uint32_t kNone = 0xFFFFFFFF;

enum class Element : uint32_t { kBf16, kFp16, kFp32, kInt32, kInt64, kBool };

// One tile of an operator. It has 32 words, so that a warp fetches it with one load a lane.
struct alignas(16) Task {
  uint32_t variant;  // which instantiation in the generated source runs it
  uint32_t row, column, columns, rows;
  uint32_t index;                                  // among the blob's tasks
  uint32_t tile;                                   // among its operator's tasks
  uint32_t wait_event, wait_count, trigger_event;  // either event may be kNone
  void* operands[kMaxOperands];
};
static_assert(sizeof(Task) == 128);

// The rows of one request in a step, which are consecutive positions. In a decode step it is one row.
struct alignas(16) Segment {
  int32_t slot, position, row, rows;
  int32_t output, outputs;  // its last `outputs` rows need logits, and are the head's rows from `output` on
  int32_t last_token;       // that of its last row, or -1 if it is in `tokens`
  const int32_t* tokens;    // by position, in host memory
  float* logits;            // where they go; null if the best token is enough
};

struct alignas(16) StepPlan {
  int32_t rows;  // 0 ends the launch
  int32_t outputs, segment_count;
  uint32_t graph;
  uint32_t epoch;  // the steps that this graph has run, with this one; its counters are never reset
  Segment segments[kMaxRows];
};

// Just-in-time tasks reach a worker through a scheduler's queue and then its own. Both are circular.
constexpr int kMaxSchedulers = 8;
constexpr int kWorkerQueueDepth = 2;  // the running task and the next; the rest wait for whoever is free first
constexpr uint32_t kMaxTasks = 1 << 24;

struct JitEvent {
  uint32_t trigger_count;
  uint32_t first, tasks;  // what it releases, in Launch::tasks. A graph's last event lists the tasks that start a step
};

struct alignas(128) WorkerQueue {
  uint64_t entries[kWorkerQueueDepth];
  alignas(64) uint32_t done;
};

// What blocks tell one another besides events. It is zero when a launch starts.
struct Signals {
  uint64_t fault;      // the complement of the lowest (step << 32 | task index) at which a worker timed out
  uint64_t bad_value;  // the complement of the lowest task index that met an index out of range, or a divisor of zero
  alignas(128) uint32_t expert_reads;
  alignas(128) uint32_t plans_written;
  alignas(128) uint32_t plans_read;  // summed over the workers
  alignas(128) StepPlan plan;
};

// The same for a plan with just-in-time tasks. Each scheduler's entries follow it.
struct JitSignals {
  WorkerQueue workers[kMaxWorkers];
  uint32_t scheduler_tails[kMaxSchedulers][kCounterStride];
};

struct GraphView {
  uint32_t rows;
  uint32_t end_event, end_count;
  uint32_t jit_pages;  // stages of the ring; 0 if it has no just-in-time task
};

// A caller's contiguous tensor. It is one word, so that many fit the launch arguments.
struct Port {
  uint64_t bits;

  static Port of(void* data, Element element) { return {reinterpret_cast<uint64_t>(data) | uint64_t(element) << 60}; }
  MPKC_ANYWHERE void* data() const { return reinterpret_cast<void*>(bits << 4 >> 4); }
  MPKC_ANYWHERE Element element() const { return Element(bits >> 60); }
};

// In nanoseconds of the GPU's clock; as mpkc_task_times.
struct TaskTimes {
  uint64_t begun, ready, ended, load_begun, load_ended, worker;
};

struct Serving;  // see serving.h
struct Mailbox;
struct Record;
struct Exchange;

// Of a split model; see ranks.cuh.
struct Ranks {
  uint32_t count, own;
  uint32_t alone;     // for timing: no signal is waited for
  int32_t head_rows;  // the tokens that each has logits of
  uint64_t launch_stamp;
  Exchange* exchange;
  int64_t offsets[kMaxRanks];  // from this rank's symmetric memory to each one's
};

// Blocks below `workers` run tasks. One more, the manager, plans a decoder's steps and holds the schedulers.
struct Launch {
  const Task* tasks;            // the queues, then the just-in-time tasks
  const uint32_t* queue_start;  // [graph][worker] offsets into `tasks`, and one for the end
  uint32_t* counters;           // of all graphs' events
  Signals* signals;
  uint32_t workers, graph_count;
  GraphView graphs[kMaxGraphs];
  uint32_t max_steps;
  uint32_t loads_in_flight;
  uint32_t jitter_seed;
  uint32_t no_run_ahead;  // for comparison: a task's loads wait for its event
  uint64_t deadline_ns;
  Spills spills;
  Words4* polled;  // all buffers of that kind
  uint32_t polled_pieces;
  uint32_t trace_step;  // counted from 1; 0 for none
  TaskTimes* trace;     // for each of the blob's tasks

  JitSignals* jit;
  const JitEvent* jit_events;
  uint32_t schedulers, scheduler_capacity;

  // Decoders.
  Serving* serving;
  Mailbox* mailbox;
  Record* const* inbox;
  int32_t* page_table;  // [slot][pages_per_slot]
  int32_t* free_pages;
  float* sampled_logits;  // [segment][vocabulary]; in a split model, [row of the head][vocabulary]
  int32_t kv_pages, pages_per_slot, max_context, vocabulary, max_batch, step_rows;
  Ranks ranks;

  // Plain graphs, which run one graph and take its rows of `total_rows` a step. Decoders leave `total_rows` at 0.
  uint32_t total_rows, graph, epoch;
  uint32_t* failed;  // in host memory; set with either report in `signals`
  Port ports[kMaxPorts];
};
static_assert(sizeof(Launch) <= 4096);

// What the generated source hands to the runtime.
struct Kernel {
  void (*entry)(Launch);
  uint32_t shared_bytes;
  uint32_t variants;
  bool has_jit;
};

Kernel generated_kernel();
extern const char kBuildId[33];
extern const uint64_t kLayoutChecksum;  // see Blob
// For a graph of rows: how many leading dimensions the model's own inputs have, and the first condition of its export
// that these sizes of them break, or null.
extern const int kLeadingRank;
const char* broken_condition(const double* leading);

}  // namespace mpkc
