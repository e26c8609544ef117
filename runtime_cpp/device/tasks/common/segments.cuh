// These functions find the request that a token of a step belongs to.
#pragma once

#include "device/worker/compute.cuh"

namespace mpkc {

MPKC_DEVICE const Segment& segment_of_row(const StepPlan& plan, int row) {
  const Segment* segment = plan.segments;
  while (row >= segment->row + segment->rows) ++segment;
  return *segment;
}

// Finds the segment of a row of the LM head. It returns null where a decode step's token needs no logits.
MPKC_DEVICE const Segment* segment_of_output(const StepPlan& plan, int output) {
  MPKC_NO_UNROLL
  for (const Segment* segment = plan.segments; segment < plan.segments + plan.segment_count; ++segment) {
    if (output >= segment->output && output < segment->output + segment->outputs) return segment;
  }
  return nullptr;
}

MPKC_DEVICE int position_of(const Segment& segment, int row) { return segment.position + row - segment.row; }

MPKC_DEVICE int token_of(const Segment& segment, int row) {
  const int within = row - segment.row;
  if (within == segment.rows - 1 && segment.last_token >= 0) return segment.last_token;
  return ptx::host_load(segment.tokens + segment.position + within);
}

}  // namespace mpkc
