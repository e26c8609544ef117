// With tensor parallelism only rank 0 plans. It sends each step's plan to the other ranks, whose managers just follow.
//
// Rank 0 sends a plan only when all ranks have finished the previous step, so two steps never overlap.
#pragma once

#include "device/manager/smem.cuh"
#include "device/ranks.cuh"

namespace mpkc {

// The planner's warp calls this once it has published the plan. It also sends the prompts' tokens and the page tables.
MPKC_DEVICE void send_plan(const Launch& launch, int lane, uint32_t step) {
  constexpr int kBatch = 8;  // A read of host memory takes microseconds, so several are issued at once.
  const StepPlan& plan = launch.signals->plan;
  Exchange& exchange = *launch.ranks.exchange;
  const auto send = [&](auto* place, auto value) {
    MPKC_NO_UNROLL
    for (uint32_t rank = 1; rank < launch.ranks.count; ++rank) *at_rank(launch, place, rank) = value;
  };
  for (uint32_t i = lane; i < sizeof(StepPlan) / sizeof(Words4); i += 32)
    send(reinterpret_cast<Words4*>(&exchange.plan) + i, load_piece(reinterpret_cast<const Words4*>(&plan) + i));
  bool has_prompt = false;
  if (lane < plan.segment_count) {
    const Segment& segment = plan.segments[lane];
    int32_t* const pages = launch.page_table + segment.slot * launch.pages_per_slot;
    for (int page = segment.position / kKvPagePositions; page * kKvPagePositions < segment.position + segment.rows;
         ++page)
      send(pages + page, load_int(pages + page));
    has_prompt = segment.rows > 1 || segment.last_token < 0;
  }
  ptx::sync_warp();
  for (uint32_t prompts = ptx::ballot(has_prompt); prompts; prompts &= prompts - 1) {
    const Segment& segment = plan.segments[ptx::lowest_bit(prompts)];
    for (int first = lane; first < segment.rows; first += 32 * kBatch) {
      int32_t tokens[kBatch];
      MPKC_UNROLL
      for (int i = 0; i < kBatch; ++i)
        tokens[i] = ptx::host_load(segment.tokens + segment.position + min(first + i * 32, segment.rows - 1));
      MPKC_UNROLL
      for (int i = 0; i < kBatch; ++i) {
        if (first + i * 32 < segment.rows) send(exchange.tokens + segment.row + first + i * 32, tokens[i]);
      }
    }
  }
  ptx::sync_warp();
  if (lane > 0 && uint32_t(lane) < launch.ranks.count) signal_rank(launch, exchange.planned, lane, step);
  ptx::sync_warp();
}

MPKC_DEVICE bool await_followers(const Launch& launch, const ManagerSmem& smem, int lane, uint32_t step) {
  uint32_t rank = 1;
  return warp_wait(smem, lane, [&] {
    while (rank < launch.ranks.count && has_signalled(launch, launch.ranks.exchange->finished, rank, step)) ++rank;
    return rank == launch.ranks.count;
  });
}

// On the other ranks, one warp runs this in place of the planner.
MPKC_DEVICE void follow_plans(const Launch& launch, const ManagerSmem& smem, int lane) {
  Exchange& exchange = *launch.ranks.exchange;
  StepPlan& plan = launch.signals->plan;
  for (uint32_t step = 0;; ++step) {
    if (!warp_wait(smem, lane, [&] { return has_signalled(launch, exchange.planned, 0, step); })) return;
    for (uint32_t i = lane; i < sizeof(StepPlan) / sizeof(Words4); i += 32)
      store_piece(reinterpret_cast<Words4*>(&plan) + i,
                  load_piece(reinterpret_cast<const Words4*>(&exchange.plan) + i));
    ptx::sync_warp();
    if (lane < plan.segment_count) {
      Segment& segment = plan.segments[lane];
      const int64_t first = int64_t(segment.output) * launch.vocabulary + first_token_of(launch, launch.ranks.rank);
      segment.tokens = exchange.tokens + segment.row - segment.position;
      if (segment.logits) segment.logits = at_rank(launch, launch.sampled_logits + first, 0);
    }
    ptx::sync_warp();
    if (lane == 0) ptx::increment_release(&launch.signals->plans_written);
    if (plan.rows == 0) break;
    if (!await_end(launch, smem, lane, step, plan.graph, plan.epoch)) return;
    if (lane == 0) signal_rank(launch, exchange.finished, 0, step);
  }
  if (lane == 0) ptx::host_store(&launch.mailbox->ended_well, 1);
}

}  // namespace mpkc
