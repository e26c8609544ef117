// This file wraps a model's C API for Python. No call holds the GIL.
#pragma once

#include <pybind11/stl.h>

#include <algorithm>
#include <cstddef>

#include "python/gil.h"
#include "python/library.h"
#include "python/tensors.h"
#include "src/error.h"
#include "src/platform/process.h"

using namespace py::literals;

namespace mpkc {

class LoadedModel {
 public:
  using Tokens = std::vector<int32_t>;

  LoadedModel(const std::string& library, const std::string& folder, const py::dict& weights, const py::kwargs& given)
      : library_(library) {
    const Tensors bound(weights);
    mpkc_options options = {};
    options.weights = bound.list.data();
    options.weight_count = bound.list.size();
    take(given, "device", options.device);
    take(given, "deadline_ms", options.deadline_ms);
    take(given, "jitter_seed", options.jitter_seed);
    take(given, "loads_in_flight", options.loads_in_flight);
    take(given, "kv_positions", options.kv_positions);
    take(given, "step_rows", options.step_rows);
    take(given, "steps_a_launch", options.steps_a_launch);
    take(given, "fill", options.fill);
    std::string group;
    take(given, "group", group);
    take(given, "rank", options.rank);
    take(given, "alone", options.alone);
    take(given, "no_run_ahead", options.no_run_ahead);
    take(given, "steps_before", options.steps_before);
    options.group = group.empty() ? nullptr : group.c_str();
    options.interrupted = LibraryCall::check_signals;
    take(given, "edited_graph", options.edited_graph);
    take(given, "no_prefix_cache", options.no_prefix_cache);
    if (!library_.is_first_release()) {
      take(given, "fit_context", options.fit_context);
      take(given, "speculate", options.speculate);
      take(given, "forced_tokens", options.forced_tokens);
    }
    options.size = used_size(options);
    call(library_.create, folder.c_str(), &options, &handle_);
  }
  LoadedModel(const LoadedModel&) = delete;
  ~LoadedModel() {
    if (owner_.is_current()) library_.destroy(handle_);
  }

  void require_owning_process() const { owner_.require_current(); }

  py::dict describe() {
    mpkc_info info = {};
    info.size = library_.is_first_release() ? offsetof(mpkc_info, draft_depth) : sizeof info;
    call(library_.describe, handle_, &info);
    py::list ports;
    for (int32_t i = 0; i < info.port_count; ++i) {
      mpkc_port port;
      call(library_.describe_port, handle_, i, &port);
      const std::vector<int64_t> shape(port.row_shape, port.row_shape + port.row_rank);
      ports.append(py::make_tuple(port.name, bool(port.is_output), shape));
    }
    py::list size_sets;
    for (int32_t set = 0; set < info.size_sets; ++set) {
      py::list shapes;
      for (int32_t i = 0; i < info.port_count; ++i) {
        mpkc_shape shape;
        call(library_.describe_shape, handle_, set, i, &shape);
        shapes.append(py::make_tuple(int(shape.kind), bool(shape.is_changed),
                                     std::vector<int64_t>(shape.sizes, shape.sizes + shape.rank)));
      }
      size_sets.append(shapes);
    }
    return py::dict("size_sets"_a = size_sets, "is_decoder"_a = bool(info.is_decoder),
                    "is_emulated"_a = bool(info.is_emulated), "max_batch"_a = info.max_batch,
                    "max_context"_a = info.max_context, "vocabulary"_a = info.vocabulary,
                    "device_bytes"_a = info.device_bytes, "device_name"_a = info.device_name,
                    "kv_positions"_a = info.kv_positions, "step_rows"_a = info.step_rows, "ports"_a = ports,
                    "rank"_a = info.rank, "ranks"_a = info.ranks, "draft_depth"_a = info.draft_depth);
  }

  py::dict statistics() {
    mpkc_statistics totals = {};
    totals.size = library_.is_first_release() ? offsetof(mpkc_statistics, kv_positions_cached) : sizeof totals;
    call(library_.get_statistics, handle_, &totals);
    return py::dict("is_running"_a = bool(totals.is_running), "launches"_a = totals.launches, "steps"_a = totals.steps,
                    "wide_steps"_a = totals.wide_steps, "rows"_a = totals.rows, "preemptions"_a = totals.preemptions,
                    "evictions"_a = totals.evictions, "kv_positions_held"_a = totals.kv_positions_held,
                    "expert_reads"_a = totals.expert_reads, "kv_positions_cached"_a = totals.kv_positions_cached,
                    "requests_running"_a = totals.requests_running, "requests_waiting"_a = totals.requests_waiting,
                    "draft_rounds"_a = totals.draft_rounds, "draft_tokens"_a = totals.draft_tokens,
                    "accepted_draft_tokens"_a = totals.accepted_draft_tokens);
  }

  void run(const py::dict& values, uintptr_t stream) {
    const Tensors tensors(values);
    call(library_.run, handle_, tensors.list.data(), tensors.list.size(), reinterpret_cast<void*>(stream));
  }

  // Runs on tensors like those of `like`, at other addresses.
  void run_at(const Tensors& like, const std::vector<uintptr_t>& addresses, uintptr_t stream, bool wait) {
    std::vector<mpkc_named_tensor> tensors = like.list;
    for (size_t i = 0; i < tensors.size(); ++i) tensors[i].tensor.data = reinterpret_cast<void*>(addresses.at(i));
    call(wait ? library_.run : library_.enqueue, handle_, tensors.data(), tensors.size(),
         reinterpret_cast<void*>(stream));
  }

  void read_buffer(uint32_t buffer, py::array_t<uint8_t, py::array::c_style> to) {
    call(library_.read_buffer, handle_, buffer, to.mutable_data(), size_t(to.size()));
  }

  void trace_step(uint32_t step) { call(library_.trace_step, handle_, step); }

  py::array_t<mpkc_task_times> read_trace(size_t tasks) {
    py::array_t<mpkc_task_times> times(tasks);
    call(library_.read_trace, handle_, times.mutable_data(), tasks);
    return times;
  }

  // The arrays among the fields are contiguous. The caller keeps those that polls write alive.
  uint64_t submit(const py::array_t<int32_t, py::array::c_style>& tokens, const Tokens& stops,
                  const py::kwargs& given) {
    mpkc_request request = {};
    request.tokens = tokens.data();
    request.token_count = tokens.size();
    request.stop_tokens = stops.data();
    request.stop_token_count = stops.size();
    take(given, "max_new_tokens", request.max_new_tokens);
    take(given, "ignore_eos", request.ignore_eos);
    take(given, "sequence", request.sequence);
    take(given, "seed", request.seed);
    take(given, "temperature", request.temperature);
    take(given, "top_k", request.top_k);
    take(given, "top_p", request.top_p);
    take(given, "min_p", request.min_p);
    take(given, "repetition_penalty", request.repetition_penalty);
    take(given, "presence_penalty", request.presence_penalty);
    take(given, "frequency_penalty", request.frequency_penalty);
    take(given, "top_logprobs", request.top_logprobs);
    request.logit_bias_count = take_array(given, "logit_bias", request.logit_bias);
    take_array(given, "mask", request.mask);
    take_array(given, "logprobs", request.logprobs);
    take_array(given, "prompt_logprobs", request.prompt_logprobs);
    std::optional<std::string> salt;
    take(given, "cache_salt", salt);
    if (!library_.is_first_release()) {  // Without a prefix cache or a drafter, these have no effect.
      request.cache_salt = salt ? salt->c_str() : nullptr;
      take_array(given, "cached_tokens", request.cached_tokens);
      take_array(given, "draft_counts", request.draft_counts);
    }
    request.size = used_size(request);
    if (library_.is_first_release() && request.size > offsetof(mpkc_request, logit_bias)) {
      fail(MPKC_INVALID_ARGUMENT,
           "the model was compiled by release 0.1.0, whose kernel has no min_p, penalties, "
           "logit_bias, log-probabilities or structured output; compile it again");
    }
    uint64_t id;
    call(library_.submit, handle_, &request, &id);
    return id;
  }

  // Returns those of `ids` that are worth a poll.
  std::vector<uint64_t> wait(const std::vector<uint64_t>& ids, uint32_t timeout_ms, uint32_t max_steps) {
    std::vector<uint8_t> flags(ids.size());
    call(library_.wait, handle_, ids.data(), ids.size(), flags.data(), timeout_ms, max_steps);
    std::vector<uint64_t> ready;
    for (size_t i = 0; i < ids.size(); ++i) {
      if (flags[i]) ready.push_back(ids[i]);
    }
    return ready;
  }

  std::pair<Tokens, int> poll(uint64_t id) {
    Tokens tokens(1024);
    size_t count;
    mpkc_finish finish;
    call(library_.poll, handle_, id, tokens.data(), tokens.size(), &count, &finish);
    tokens.resize(count);
    return {tokens, finish};
  }

  void set_mask(uint64_t id, const py::array_t<uint32_t, py::array::c_style>& mask) {
    call(library_.set_mask, handle_, id, mask.data(), size_t(mask.size()));
  }

  void cancel(uint64_t id) { call(library_.cancel, handle_, id); }

  void follow() { call(library_.follow, handle_); }

  uint64_t open_sequence() {
    uint64_t sequence;
    call(library_.sequence_open, handle_, &sequence);
    return sequence;
  }

  uint64_t fork_sequence(uint64_t sequence) {
    uint64_t fork;
    call(library_.sequence_fork, handle_, sequence, &fork);
    return fork;
  }

  void set_salt(uint64_t sequence, const std::string& salt) {
    if (!library_.is_first_release()) call(library_.sequence_set_salt, handle_, sequence, salt.c_str());
  }

  // `output` is empty, or has the tensor that receives the logits.
  void append(uint64_t sequence, const Tokens& tokens, const py::dict& output, bool log_softmax, uintptr_t stream) {
    const Tensors logits(output);
    call(library_.sequence_append, handle_, sequence, tokens.data(), tokens.size(),
         logits.list.empty() ? nullptr : &logits.list[0].tensor, log_softmax, reinterpret_cast<void*>(stream));
  }

  Tokens sequence_tokens(uint64_t sequence) {
    size_t length;
    call(library_.sequence_tokens, handle_, sequence, nullptr, 0, &length);
    Tokens tokens(length);
    call(library_.sequence_tokens, handle_, sequence, tokens.data(), tokens.size(), &length);
    tokens.resize(std::min(length, tokens.size()));
    return tokens;
  }

  void truncate(uint64_t sequence, size_t length) { call(library_.sequence_truncate, handle_, sequence, length); }
  void close_sequence(uint64_t sequence) { call(library_.sequence_close, handle_, sequence); }

 private:
  template <class T>
  static void take(const py::kwargs& given, const char* name, T& field) {
    field = given[name].cast<T>();
  }

  // Returns the number of elements. None stands for null.
  template <class T>
  static size_t take_array(const py::kwargs& given, const char* name, T*& field) {
    if (given[name].is_none()) return 0;
    const py::array array = given[name].cast<py::array>();
    field = static_cast<T*>(const_cast<void*>(array.data()));
    return array.nbytes() / sizeof(T);
  }

  template <class Function, class... Arguments>
  void call(Function function, Arguments... arguments) const {
    owner_.require_current();
    try {
      const LibraryCall without_gil;
      checked(function, arguments...);
    } catch (const Error&) {
      if (PyErr_Occurred()) throw py::error_already_set();  // A signal handler raised this.
      throw;
    }
  }

  // Libraries check the process too, except those that an earlier release has built.
  const OwningProcess owner_;
  const Library library_;
  mpkc_model* handle_ = nullptr;
};

}  // namespace mpkc
