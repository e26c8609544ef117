// These are the last tasks of a decoder's step. Each checks rows of logits, and chooses their tokens for the planner.
#pragma once

#include "device/tasks/common/pieces.cuh"
#include "device/tasks/common/segments.cuh"
#include "device/tasks/sampling/adjustments.cuh"
#include "device/tasks/sampling/distribution.cuh"
#include "device/worker/loader.cuh"

namespace mpkc {

// In a decode step the LM head's tiles have left candidates, which spare a pass over the logits. A step has a task for
// each row of the LM head, or for each worker if those are fewer. The task of an anchor also takes its drafts.
template <class Op>
struct Sample : LoadsNothing {
  static MPKC_DEVICE void run(const Task& task, Compute& self) {
    run(task, self, [](Compute&, int, float*, Candidate best) { return best; });
  }

  // `complete(self, output, logits, best)` adds what other ranks have of a row.
  template <class Complete>
  static MPKC_DEVICE void run(const Task& task, Compute& self, Complete complete) {
    const bool is_prefill = is_prefill_step(self);
    uint32_t rows_done = 0;
    // Returns the row's token, if the request may go on after it, and otherwise a negative number.
    const auto choose = [&](int output, const Segment& segment) MPKC_INLINE -> int {
      self.locate();
      const Sampling& sampling = self.launch.serving->sampling[segment.slot];
      const Purpose purpose = Purpose(ptx::load(reinterpret_cast<const uint32_t*>(&sampling.purpose)));
      const bool needs_logits = ptx::load(&sampling.needs_logits);
      const int32_t stop_token = load_int(sampling.stop_tokens + self.lane % kMaxStopTokens);
      if (rows_done++ == 0) self.await_inputs();

      const int within = output - segment.output;
      const int depth = last_node_of(segment) ? self.launch.drafting->nodes[within].depth : within;
      const int position = segment.position + segment.rows - segment.outputs + depth;
      float* const row =
          kSpeculates && !segment.logits ? nullptr : segment.logits + int64_t(within) * self.launch.vocabulary;
      Candidate best = complete(self, output, row, is_prefill ? Candidate{} : best_of_tiles(task, self, output));
      Logits logits(self, row, self.launch.vocabulary);
      if (is_prefill || needs_logits) summarise(task, output, logits);
      if (is_prefill) best = logits.best;
      Choice& choice = self.launch.serving->choices[segment.slot];
      if (!best.finite() || best.token() >= uint32_t(self.launch.vocabulary)) {
        if (self.thread == 0) ptx::atomic_max(&choice.not_finite, ~uint64_t(position));
        return kNothingToChoose;
      }
      if (purpose == Purpose::kLogits) return kNothingToChoose;
      const int token = needs_logits ? use_logits(task, output, segment, position, logits) : best.token();
      if (token == kNothingToChoose) return token;
      self.locate();
      const bool stops = ptx::ballot(token == stop_token);
      if (self.thread == 0) {
        choice.token = token;
        choice.stops = stops;
      }
      return stops ? kNothingToChoose : token;
    };
    for_each_output(task, self, [&](int output, const Segment& segment) {
      if constexpr (kSpeculates) {
        if (output == segment.output || !last_node_of(segment)) walk_drafts(self, segment, output, choose);
      } else {
        choose(output, segment);
      }
    });
    if (rows_done == 0) self.await_inputs();
  }

  // A prefill step's head stores whole rows of logits, and no candidates. This is not a setting, because a second copy
  // of this large task would add seconds to every compile.
  static MPKC_DEVICE bool is_prefill_step(const Compute& self) {
    return int(self.launch.graphs[self.shared.plan.graph].rows) > self.launch.max_decode_rows;
  }

  template <class Visit>
  static MPKC_DEVICE void for_each_output(const Task& task, const Compute& self, Visit visit) {
    const StepPlan& plan = self.shared.plan;
    MPKC_NO_UNROLL
    for (int output = task.tile; output < plan.outputs; output += min<int>(task.rows, Op::kWorkers)) {
      if (const Segment* segment = segment_of_output(plan, output)) visit(output, *segment);
    }
  }

  static MPKC_DEVICE Candidate best_of_tiles(const Task& task, Compute& self, int row, int first = 0) {
    Candidate best;
    MPKC_UNROLL
    for (int tile = 0; tile < Op::kTiles; tile += 32)
      best.keep_best(candidate_at(task, row, first + min(tile + self.lane, Op::kTiles - 1)));
    best.keep_best_of_warp();
    return best;
  }

 private:
  static constexpr int kNothingToChoose = Choice::kMaskWasLate - 1;

  // Chooses the token after the anchor, and goes on to the draft that equals it, if there is one. So penalties and
  // log-probabilities see the tokens one at a time, as without drafts.
  template <class Choose>
  static MPKC_DEVICE void walk_drafts(Compute& self, const Segment& segment, int first_output, Choose choose) {
    uint64_t path = 0;
    MPKC_NO_UNROLL
    for (int node = 0;; path |= 1ull << node) {
      const int token = choose(first_output + node, segment);
      ptx::sync_warp();
      if (token < 0 || !last_node_of(segment) || !(node = child_with(self, segment, node, token))) break;
    }
    if (self.thread == 0 && last_node_of(segment)) self.launch.serving->paths[segment.slot] = path;
  }

  // Returns the child of a node that has this token, or 0.
  static MPKC_DEVICE int child_with(const Compute& self, const Segment& segment, int parent, int token) {
    const Drafting& drafting = *self.launch.drafting;
    const DraftNode node = drafting.nodes[parent];
    if (!node.children || node.first_child > last_node_of(segment)) return 0;
    if (drafting.forced_tokens) return node.depth + 1 < drafting.forced_tokens ? node.first_child : 0;
    const int32_t* const nodes = segment.tokens + segment.position + segment.rows - segment.outputs;
    const int child = node.first_child + min<int>(self.lane, node.children - 1);
    const uint32_t matches = ptx::ballot(load_int(nodes + child) == token);
    return matches ? node.first_child + ptx::lowest_bit(matches) : 0;
  }

  static MPKC_DEVICE Candidate candidate_at(const Task& task, int row, int place) {
    const Words2 words = ptx::load(operand<Words2>(task, Op::kCandidates) + row * row_stride(2 * Op::kTiles) + place);
    return {uint64_t(words.y) << 32 | words.x};
  }

  static MPKC_DEVICE void summarise(const Task& task, int output, Logits& logits) {
    if (!Op::kTilesSample || is_prefill_step(logits.self) || logits.self.launch.ranks.count > 1)
      return logits.summarise();
    logits.summarise_tiles(Op::kTiles, candidate_at(task, output, min(logits.self.thread, Op::kTiles - 1)));
  }

  // Gives the log-probabilities that the request asks for, and returns the token that follows `position`.
  static MPKC_DEVICE int use_logits(const Task& task, int output, const Segment& segment, int position,
                                    Logits& logits) {
    Compute& self = logits.self;
    const Sampling& sampling = self.launch.serving->sampling[segment.slot];
    const Adjustments adjustments(self, segment);
    const int index = position + 1;
    const auto is_in_prompt = [&] { return index < load_int(&sampling.prompt_length); };
    float* const raw = logits.row;

    LogSoftmax log_softmax;
    if (sampling.logprobs || sampling.purpose == Purpose::kLogProbabilities) log_softmax = LogSoftmax(logits);
    if (sampling.purpose == Purpose::kLogProbabilities) {
      logits.for_each(-INFINITY, [&](float logit, int token) { raw[token] = log_softmax(logit); });
      return kNothingToChoose;
    }
    const auto entries = [&] {
      return sampling.logprobs + int64_t(index - sampling.logprobs_from) * (1 + sampling.top_logprobs);
    };
    if (sampling.top_logprobs) store_top_logprobs(logits, log_softmax, sampling.top_logprobs, entries() + 1);

    int token;
    if (is_in_prompt()) {
      token = ptx::host_load(segment.tokens + index);
    } else {
      if (sampling.mask && !adjustments.has_mask_for(index)) return Choice::kMaskWasLate;
      if (sampling.adjusts_logits()) adjustments.apply(logits);
      const bool is_by_tiles = Op::kTilesSample && !is_prefill_step(self) && Sampler::is_by_tiles(self.launch, segment);
      // A worker that has halted may find anything in the candidates.
      const auto in_vocabulary = [&](uint32_t chosen) { return int(min<uint32_t>(chosen, logits.count - 1)); };
      const int first_winner = is_by_tiles ? in_vocabulary(best_of_tiles(task, self, output, Op::kTiles).token()) : -1;
      token = in_vocabulary(sampling.temperature > 0 ? sample_token(logits, sampling, position, first_winner)
                                                     : logits.best.token());
      if (self.thread == 0) adjustments.record(token);
    }
    if (sampling.logprobs && self.thread == 0) store_logprob(entries(), token, log_softmax(load_float(raw + token)));
    ptx::sync_warp();
    return is_in_prompt() ? kNothingToChoose : token;
  }
};

}  // namespace mpkc
