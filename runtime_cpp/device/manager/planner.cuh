// The planner is one warp that runs between a decoder's steps. It takes each request's new token, retires and admits
// requests, hands out KV pages, and publishes the next step's tokens and graph.
//
// The planner decides from the requests and their order alone, never from a clock or from where a launch ends.
#pragma once

#include "device/manager/admission.cuh"
#include "device/manager/relay.cuh"

namespace mpkc {

template <bool kIsSplit>
class Planner {
 public:
  MPKC_DEVICE Planner(const Launch& launch, ManagerSmem& smem, int lane)
      : launch_(launch), smem_(smem), lane_(lane), slots_(launch, lane) {}

  MPKC_DEVICE void run() {
    Admission admission(launch_, smem_, slots_, lane_);
    uint32_t epochs = launch_.serving->epochs[min(lane_, kMaxGraphs - 1)];  // Lane i holds graph i's epoch.
    uint32_t step = 0;
    for (; step < launch_.max_steps && admission.read_orders(step == 0); ++step) {
      admission.admit();
      slots_.provide_pages();
      const int rows = schedule_tokens(), total = ptx::reduce_add(rows);
      if (total == 0) break;
      const bool is_prefill = ptx::ballot(rows > 1);
      const uint32_t graph = graph_for(is_prefill ? max(total, kMaxRows + 1) : total);
      epochs += uint32_t(lane_) == graph;
      const uint32_t epoch = ptx::shuffle(epochs, graph);
      publish(rows, total, is_prefill, graph, epoch);
      if constexpr (kIsSplit) send_plan(launch_, lane_, step);

      slots_.report_token();
      Statistics& statistics = slots_.statistics;
      ++statistics.steps;
      statistics.wide_steps += is_prefill;
      statistics.rows += total;
      report_statistics();
      if (!await_end(launch_, smem_, lane_, step, graph, epoch)) return;
      if (kIsSplit && !await_followers(launch_, smem_, lane_, step)) return;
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
                                       launch_.graphs[min(lane_, kMaxGraphs - 1)].rows >= uint32_t(rows)));
  }

  // Returns the number of tokens that this lane's request gets in the step. Every request gets one, so that none stalls
  // behind a prompt. Prompts share the rest of the budget, the oldest first (chunked prefill).
  MPKC_DEVICE int schedule_tokens() const {
    const int pending = slots_.ready() ? slots_.lane_slot.length - slots_.lane_slot.cached : 0;
    int rows = min(pending, 1);
    if (!ptx::ballot(pending > 1)) return rows;
    int budget = min<int>(ptx::reduce_add(pending), launch_.step_rows);
    if (kIsSplit && ptx::ballot(pending && slots_.lane_slot.logits)) budget = min(budget, +kMaxJointOutputs);
    // A step's time depends on its graph's size, so a graph that is far from full costs more than two smaller ones.
    if (budget > kPanelRows) {
      const uint32_t graph = graph_for(budget);
      if (4 * budget < 3 * int(launch_.graphs[graph].rows)) budget = launch_.graphs[graph - 1].rows;
    }
    budget -= ptx::reduce_add(rows);
    for (int slot; budget > 0 && (slot = slots_.oldest(pending > rows)) >= 0;) {
      const int more = min<int>(ptx::shuffle(pending - rows, slot), budget);
      budget -= more;
      if (lane_ == slot) rows += more;
    }
    return rows;
  }

  MPKC_DEVICE void publish(int rows, int total, bool is_prefill, uint32_t graph, uint32_t epoch) {
    const Slot& lane_slot = slots_.lane_slot;
    const uint32_t present = ptx::ballot(rows > 0);
    const int index = ptx::count_bits(present & ((1u << lane_) - 1)), end = lane_slot.cached + rows;
    const bool at_end = end == lane_slot.length;
    const int outputs = !rows              ? 0
                        : lane_slot.logits ? max(min(end - lane_slot.logits_from, rows), 0)
                                           : at_end && lane_slot.length < lane_slot.limit;
    int row = index, output = index, total_outputs = total;
    if (is_prefill) {
      row = running_sum(rows, lane_) - rows;
      output = running_sum(outputs, lane_) - outputs;
      total_outputs = ptx::reduce_add(outputs);
    }
    StepPlan& plan = launch_.signals->plan;
    if (rows) {
      float* logits = nullptr;
      if (outputs && lane_slot.logits) {
        logits = lane_slot.logits + int64_t(end - outputs - lane_slot.logits_from) * launch_.vocabulary;
      } else if (outputs && (is_prefill || lane_slot.samples)) {
        logits = launch_.sampled_logits + int64_t(kIsSplit ? output : index) * launch_.vocabulary;
      }
      const int32_t* tokens = reinterpret_cast<const int32_t*>(lane_slot.record + 1);
      plan.segments[index] = {
          lane_, lane_slot.cached, row, rows, output, outputs, at_end ? lane_slot.last_token : -1, tokens, logits};
    }
    if (lane_ == 0) {
      plan.rows = total;
      plan.outputs = total_outputs;
      plan.segment_count = ptx::count_bits(present);
      plan.graph = graph;
      plan.epoch = epoch;
    }
    ptx::sync_warp();
    if (lane_ == 0) ptx::increment_release(&launch_.signals->plans_written);
    ptx::sync_warp();
  }

  MPKC_DEVICE Finish advance(int rows) {
    Slot& lane_slot = slots_.lane_slot;
    const Words4 words = load_piece(&launch_.serving->choices[lane_]);
    const Choice choice = {int32_t(words.x), words.y, uint64_t(words.w) << 32 | words.z};
    lane_slot.cached += rows;
    if (choice.not_finite) {
      ptx::host_store(&lane_slot.record->not_finite_at, ~choice.not_finite);
      return Finish::kNotFinite;
    }
    if (lane_slot.cached < lane_slot.length) return Finish::kRunning;
    if (lane_slot.length == lane_slot.limit) return Finish::kLength;
    lane_slot.last_token = choice.token;
    ++lane_slot.length;
    slots_.unreported = true;
    return choice.stops ? Finish::kStop : lane_slot.length == lane_slot.limit ? Finish::kLength : Finish::kRunning;
  }

  MPKC_DEVICE void report_statistics() {
    Statistics& totals = slots_.statistics;
    const uint32_t expert_reads = ptx::load_relaxed(&launch_.signals->expert_reads);
    totals.expert_reads += expert_reads - expert_reads_;
    expert_reads_ = expert_reads;
    Statistics& host = launch_.mailbox->statistics;
    if (lane_ == 0) {
      ptx::host_store_64(&host.steps, totals.steps);
      ptx::host_store_64(&host.wide_steps, totals.wide_steps);
      ptx::host_store_64(&host.rows, totals.rows);
      ptx::host_store_64(&host.free_pages, totals.free_pages);
      ptx::host_store_64(&host.preemptions, totals.preemptions);
      ptx::host_store_64(&host.evictions, totals.evictions);
      ptx::host_store_64(&host.expert_reads, totals.expert_reads);
    }
  }

  const Launch& launch_;
  ManagerSmem& smem_;
  const int lane_;
  uint32_t expert_reads_ = 0;  // This many of the launch's expert reads are in the statistics.
  Slots slots_;
};

}  // namespace mpkc
