// The planner: one warp that runs between a decoder's steps. It takes each request's new token, retires and admits
// requests, hands out KV pages, and publishes the next step's rows and graph.
//
// It decides from the requests and their order alone, never from a clock or from where a launch ends.
#pragma once

#include "device/manager/admission.cuh"
#include "device/manager/relay.cuh"

namespace mpkc {

template <bool kIsSplit>
class Planner {
 public:
  MPKC_DEVICE Planner(const Launch& launch, Desk& desk, int lane)
      : launch_(launch), desk_(desk), lane_(lane), slots_(launch, lane) {}

  MPKC_DEVICE void run() {
    Admission admission(launch_, desk_, slots_, lane_);
    uint32_t epochs = launch_.serving->epochs[least(lane_, kMaxGraphs - 1)];  // a graph's in each lane
    uint32_t step = 0;
    for (; step < launch_.max_steps && admission.read_orders(step == 0); ++step) {
      admission.admit();
      slots_.provide_pages();
      const int rows = share_rows(), total = ptx::reduce_add(rows);
      if (total == 0) break;
      const bool wide = ptx::ballot(rows > 1);
      const uint32_t graph = graph_for(wide ? most(total, kMaxRows + 1) : total);
      epochs += uint32_t(lane_) == graph;
      const uint32_t epoch = ptx::shuffle(epochs, graph);
      publish(rows, total, wide, graph, epoch);
      if constexpr (kIsSplit) send_plan(launch_, lane_, step);

      slots_.report_token();
      Statistics& statistics = slots_.statistics;
      ++statistics.steps, statistics.wide_steps += wide, statistics.rows += total;
      report_statistics();
      if (!await_end(launch_, desk_, lane_, step, graph, epoch)) return;
      if (kIsSplit && !await_followers(launch_, desk_, lane_, step)) return;
      slots_.retire(rows ? advance(rows) : Finish::kRunning);
    }
    publish(0, 0, false, 0, 0);
    if constexpr (kIsSplit) send_plan(launch_, lane_, step);
    slots_.report_token();
    report_statistics();
    slots_.save();
    if (lane_ < kMaxGraphs) launch_.serving->epochs[lane_] = epochs;
    if (lane_ == 0) ptx::host_store(&launch_.mailbox->ended_well, 1);
  }

 private:
  MPKC_DEVICE uint32_t graph_for(int rows) const {
    return ptx::lowest_bit(ptx::ballot(uint32_t(lane_) < launch_.graph_count &&
                                       launch_.graphs[least(lane_, kMaxGraphs - 1)].rows >= uint32_t(rows)));
  }

  // Every request gets a row, so none stalls behind a prompt. Prompts share the rest, the oldest first.
  MPKC_DEVICE int share_rows() const {
    const int pending = slots_.ready() ? slots_.own.length - slots_.own.cached : 0;
    int rows = least(pending, 1);
    if (!ptx::ballot(pending > 1)) return rows;
    int budget = least<int>(ptx::reduce_add(pending), launch_.step_rows);
    if (kIsSplit && ptx::ballot(pending && slots_.own.logits)) budget = least(budget, +kMaxJointOutputs);
    // A step takes about as long as its graph's rows. One that is far from full costs more than two smaller ones.
    if (budget > kPanelRows) {
      const uint32_t graph = graph_for(budget);
      if (4 * budget < 3 * int(launch_.graphs[graph].rows)) budget = launch_.graphs[graph - 1].rows;
    }
    budget -= ptx::reduce_add(rows);
    for (int slot; budget > 0 && (slot = slots_.oldest(pending > rows)) >= 0;) {
      const int more = least<int>(ptx::shuffle(pending - rows, slot), budget);
      budget -= more;
      if (lane_ == slot) rows += more;
    }
    return rows;
  }

  MPKC_DEVICE void publish(int rows, int total, bool wide, uint32_t graph, uint32_t epoch) {
    const Slot& own = slots_.own;
    const uint32_t present = ptx::ballot(rows > 0);
    const int index = ptx::count_bits(present & ((1u << lane_) - 1)), end = own.cached + rows;
    const bool at_end = end == own.length;
    const int outputs = !rows        ? 0
                        : own.logits ? most(least(end - own.logits_from, rows), 0)
                                     : at_end && own.length < own.limit;
    int row = index, output = index, total_outputs = total;
    if (wide) {
      row = running_sum(rows, lane_) - rows, output = running_sum(outputs, lane_) - outputs;
      total_outputs = ptx::reduce_add(outputs);
    }
    StepPlan& plan = launch_.signals->plan;
    if (rows) {
      float* logits = nullptr;
      if (outputs && own.logits) {
        logits = own.logits + int64_t(end - outputs - own.logits_from) * launch_.vocabulary;
      } else if (outputs && (wide || own.samples)) {
        logits = launch_.sampled_logits + int64_t(kIsSplit ? output : index) * launch_.vocabulary;
      }
      const int32_t* tokens = reinterpret_cast<const int32_t*>(own.record + 1);
      plan.segments[index] = {lane_,  own.cached, row, rows, output, outputs, at_end ? own.last_token : -1,
                              tokens, logits};
    }
    if (lane_ == 0) {
      plan.rows = total, plan.outputs = total_outputs, plan.segment_count = ptx::count_bits(present);
      plan.graph = graph, plan.epoch = epoch;
    }
    ptx::sync_warp();
    if (lane_ == 0) ptx::increment_release(&launch_.signals->plans_written);
    ptx::sync_warp();
  }

  MPKC_DEVICE Finish advance(int rows) {
    Slot& own = slots_.own;
    const Words4 words = load_piece(&launch_.serving->choices[lane_]);
    const Choice choice = {int32_t(words.x), words.y, uint64_t(words.w) << 32 | words.z};
    own.cached += rows;
    if (choice.not_finite) {
      ptx::host_store(&own.record->not_finite_at, ~choice.not_finite);
      return Finish::kNotFinite;
    }
    if (own.cached < own.length) return Finish::kRunning;
    if (own.length == own.limit) return Finish::kLength;
    own.last_token = choice.token, ++own.length, slots_.unreported = true;
    return choice.stops ? Finish::kStop : own.length == own.limit ? Finish::kLength : Finish::kRunning;
  }

  MPKC_DEVICE void report_statistics() {
    Statistics& own = slots_.statistics;
    const uint32_t expert_reads = ptx::load_relaxed(&launch_.signals->expert_reads);
    own.expert_reads += expert_reads - expert_reads_, expert_reads_ = expert_reads;
    Statistics& host = launch_.mailbox->statistics;
    if (lane_ == 0) {
      ptx::host_store_64(&host.steps, own.steps), ptx::host_store_64(&host.wide_steps, own.wide_steps);
      ptx::host_store_64(&host.rows, own.rows), ptx::host_store_64(&host.free_pages, own.free_pages);
      ptx::host_store_64(&host.preemptions, own.preemptions), ptx::host_store_64(&host.evictions, own.evictions);
      ptx::host_store_64(&host.expert_reads, own.expert_reads);
    }
  }

  const Launch& launch_;
  Desk& desk_;
  const int lane_;
  uint32_t expert_reads_ = 0;  // of this launch, that have been counted
  Slots slots_;
};

}  // namespace mpkc
