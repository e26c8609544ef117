#include "src/artifact/session.h"

#include <algorithm>

#include "src/artifact/weights.h"

namespace mpkc {
namespace {

constexpr uint32_t kDefaultDeadlineMs = 10000;
constexpr uint32_t kSpareStates = 8, kKvPagesForASpareWindowPage = 8;

}  // namespace

Session::Session(const std::string& folder, const mpkc_options& options)
    : blob(folder + "/graph.bin"),
      steps_before(options.steps_before),
      deadline_ms_(options.deadline_ms ? options.deadline_ms : kDefaultDeadlineMs),
      fill_(mpkc_fill(options.fill)) {
  if (blob.split.ranks == 1) {
    if (options.group || options.rank || options.alone)
      fail(MPKC_INVALID_ARGUMENT, "the model was compiled without --tp, so it has no ranks");
    load(folder, options);
    return;
  }
  group.emplace(blob, options, deadline_ms_);
  try {
    load(folder, options);
    group->min_over_ranks(0, "load the model");
  } catch (const Error& error) {
    group->report(error);
    throw;
  }
}

void Session::load(const std::string& folder, const mpkc_options& options) {
  common_.loads_in_flight = options.loads_in_flight ? options.loads_in_flight : blob.model.loads_in_flight;
  common_.no_run_ahead = options.no_run_ahead;
  common_.jitter_seed = options.jitter_seed;
  common_.deadline_ns = deadline_ms_ * uint64_t(1000000);
  if (common_.loads_in_flight >= kMaxRingStages)
    fail(MPKC_INVALID_ARGUMENT, "loads_in_flight must be below ", kMaxRingStages);
  if (options.fill > MPKC_FILL_NAN) fail(MPKC_INVALID_ARGUMENT, "fill must be an mpkc_fill, not ", options.fill);
  if (options.weight_count && !options.weights) fail(MPKC_INVALID_ARGUMENT, "the list of weights is null");
  const platform::Properties device = check_device(folder);
  if (!options.edited_graph && blob.layout_checksum() != kLayoutChecksum) {
    fail(MPKC_BAD_ARTIFACT, folder,
         "/graph.bin is damaged: its tiles or buffers are not those that the library was built for; copy it or compile "
         "the model again");
  }
  device_name = device.name;
  size_cache(options.kv_positions, options.fit_context, device);
  if (group) {
    kv_pages_ = group->min_over_ranks(kv_pages_, "size its cache");
    if (states_) states_ = group->min_over_ranks(states_, "size its pool of states");
    group->map_memory();
  }
  common_.kv_pages = kv_pages_;
  common_.pages_per_slot = pages_per_slot();
  common_.window_table_offset = window_reach_ ? kMaxRequests * pages_per_slot() : 0;
  common_.max_context = std::min<uint64_t>(blob.model.max_context, uint64_t(kv_pages_) * kKvPagePositions);
  common_.vocabulary = blob.model.vocabulary;
  common_.max_decode_rows = kernel.max_decode_rows;

  describe_drafter(options);
  allocate_buffers(folder, options);
  queues_.emplace(blob, addresses_).describe(common_);
  if (kernel.has_jit)
    signal_bytes_ += sizeof(JitSignals) + uint64_t(common_.schedulers) * common_.scheduler_capacity * 8;
  counters_ = platform::allocate(counter_bytes());
  signals_ = platform::allocate(signal_bytes_);
  common_.counters = reinterpret_cast<uint32_t*>(counters_.get());
  common_.signals = reinterpret_cast<Signals*>(signals_.get());
  common_.jit = reinterpret_cast<JitSignals*>(common_.signals + 1);
}

void Session::describe_drafter(const mpkc_options& options) {
  if (options.speculate > MPKC_SPECULATE_NEVER)
    fail(MPKC_INVALID_ARGUMENT, "speculate must be an mpkc_speculate, not ", options.speculate);
  if (!kernel.drafting) {
    if (options.speculate != MPKC_SPECULATE_ALWAYS && !options.forced_tokens) return;
    fail(MPKC_INVALID_ARGUMENT, "the model has no drafter; compile it with --draft");
  }
  Drafting drafting = *kernel.drafting;
  if (options.forced_tokens > drafting.depth + 1u)
    fail(MPKC_INVALID_ARGUMENT, "a round gives up to ", drafting.depth + 1, " tokens, not ", options.forced_tokens);
  std::copy_n(blob.first_graphs().begin(), kGraphRoles + 1, drafting.first_graph);
  drafting.speculate = options.forced_tokens ? Speculate::kAlways : Speculate(options.speculate);
  drafting.forced_tokens = options.forced_tokens;
  drafting_ = platform::allocate(sizeof drafting);
  platform::upload(drafting_.get(), &drafting, sizeof drafting, nullptr);
  common_.drafting = reinterpret_cast<const Drafting*>(drafting_.get());
}

uint64_t Session::history_bytes() const {
  return kernel.drafting ? uint64_t(kernel.max_batch) * history_stride(blob.model.max_context) * 4 : 0;
}

uint64_t Session::ngram_bytes() const {
  const bool looks_up = kernel.drafting && kernel.drafting->method == DraftMethod::kLookup;
  return looks_up ? uint64_t(kernel.max_batch) * ngram_entries(blob.model.max_context) * 8 : 0;
}

void Session::allocate_buffers(const std::string& folder, const mpkc_options& options) {
  constexpr uint64_t kLineBytes = 128;
  std::vector<uint64_t> polled_starts;
  uint64_t polled_bytes = 0;
  for (const format::Buffer& buffer : blob.buffers) {
    const bool needs_allocation =
        !is_callers(buffer) && buffer.kind != format::kSymmetric && buffer.kind != format::kPolled;
    buffers_.push_back(needs_allocation ? allocate(size_of(buffer)) : nullptr);
    polled_starts.push_back(polled_bytes);
    if (buffer.kind == format::kPolled) polled_bytes += (buffer.bytes + kLineBytes - 1) / kLineBytes * kLineBytes;
  }
  if (polled_bytes >> 32) fail(MPKC_BAD_ARTIFACT, folder, "/graph.bin is damaged: its polled buffers are too large");
  if (polled_bytes) polled_ = platform::allocate(polled_bytes);
  common_.polled = reinterpret_cast<Words4*>(polled_.get());
  common_.polled_pieces = polled_bytes / sizeof(Words4);

  const std::vector<Tensor> bound(options.weights, options.weights + options.weight_count);
  addresses_ =
      load_weights(blob, folder, bound, buffers_, packer_, options.rank, [&] { group ? group->keep_alive() : void(); });
  common_.spills = packer_.spills();
  for (size_t i = 0; i < addresses_.size(); ++i) {
    if (blob.buffers[i].kind == format::kSymmetric) addresses_[i] = group->at(group->layout.buffers[i]);
    if (blob.buffers[i].kind == format::kPolled) addresses_[i] = polled_.get() + polled_starts[i];
  }
}

platform::Memory Session::allocate(uint64_t bytes) const {
  platform::Memory memory = platform::allocate(bytes);
  if (fill_ != MPKC_FILL_NOTHING) {
    platform::fill(memory.get(), fill_ == MPKC_FILL_NAN ? 0xFF : 0, bytes, nullptr);
    platform::synchronize(nullptr);
  }
  return memory;
}

void Session::read_buffer(uint32_t index, void* to, uint64_t bytes) const {
  if (index >= buffers_.size() || is_callers(blob.buffers[index]) || bytes > size_of(blob.buffers[index])) {
    fail(MPKC_INVALID_ARGUMENT, "the model has no buffer ", index, " of ", bytes, " bytes");
  }
  platform::download(to, addresses_[index], bytes, nullptr);
}

uint64_t Session::size_of(const format::Buffer& buffer) const {
  if (buffer.kind == format::kWindowCache) return buffer.bytes * window_pages();
  return buffer.bytes * (buffer.kind == format::kCache ? kv_pages_ : buffer.kind == format::kState ? states_ : 1);
}

uint64_t Session::device_bytes() const {
  uint64_t bytes = blob.tasks.size() * sizeof(Task) + counter_bytes() + packer_.bytes();
  bytes += group ? group->layout.bytes : uint64_t(kMaxSampledRows) * blob.model.vocabulary * 4;
  bytes += adjustment_bytes() + history_bytes() + ngram_bytes();
  for (const format::Buffer& buffer : blob.buffers) bytes += buffer.kind == format::kSymmetric ? 0 : size_of(buffer);
  return bytes;
}

platform::Properties Session::check_device(const std::string& folder) const {
  const auto known = [&](const format::Operator& op) { return op.variant < kernel.variants; };
  const auto runnable = [&](const format::Task& task) { return task.worker != kNone || kernel.has_jit; };
  if (blob.build_id() != kBuildId || !std::all_of(blob.operators.begin(), blob.operators.end(), known) ||
      !std::all_of(blob.tasks.begin(), blob.tasks.end(), runnable)) {
    fail(MPKC_BAD_ARTIFACT, folder, "/graph.bin and the library are from different builds; compile the model again");
  }
  const platform::Properties device = platform::properties(kernel);
  if (device.compute_capability != blob.model.compute_capability) {
    fail(MPKC_WRONG_DEVICE, "the model was compiled for sm_", blob.model.compute_capability, ", and the ", device.name,
         " is sm_", device.compute_capability, "; compile it again with that --arch");
  }
  if (std::min<uint32_t>(device.resident_blocks, kMaxWorkers + 1) < blocks()) {
    fail(MPKC_WRONG_DEVICE, "the plan has ", blob.model.workers,
         blocks() > blob.model.workers ? " workers and a manager" : " workers", ", and the ", device.name, " can hold ",
         device.resident_blocks, "; compile again with fewer --workers");
  }
  return device;
}

const char* Session::memory_remedy(bool has_positions, bool without_cache) const {
  if (!blob.model.is_decoder) return "a smaller --dim or --max-batch, or a 16-bit --dtype, needs less";
  if (without_cache)
    return "that is too little even without the KV cache: try --weights packed, fewer --prefill-rows, or --tp";
  return has_positions ? "fewer --kv-positions shrink the KV cache" : "a lower --max-context shrinks the KV cache";
}

// A step never runs out of window pages: either each KV page can have one, or every request can hold its window and its
// new tokens. The spare ones keep the windows of chats between their turns.
uint32_t Session::window_pages_for(uint64_t kv_pages) const {
  if (!window_reach_) return 0;
  const uint64_t for_a_step = kernel.max_batch * (window_reach_ + 2ull) + blob.max_rows() / kKvPagePositions;
  return std::min(kv_pages, for_a_step + kv_pages / kKvPagesForASpareWindowPage);
}

// By default the KV cache holds a context for each request of a step, or as much as leaves a tenth of the free memory.
// Recurrent states get up to half of that room first.
void Session::size_cache(uint64_t positions, bool fits_context, const platform::Properties& device) {
  if (positions && ((!fits_context && positions < blob.model.max_context) || positions >> 32)) {
    fail(MPKC_INVALID_ARGUMENT, "kv_positions must be from the context of ", blob.model.max_context, " to 2^32, not ",
         positions);
  }
  uint64_t page_bytes = 0, window_page_bytes = 0, state_bytes = 0, unpacked_bytes = 0;
  for (const format::Buffer& buffer : blob.buffers) {
    if (buffer.kind == format::kCache) page_bytes += buffer.bytes;
    if (buffer.kind == format::kWindowCache) window_page_bytes += buffer.bytes;
    if (buffer.kind == format::kState) state_bytes += buffer.bytes;
    if (buffer.kind == format::kPacked) unpacked_bytes = std::max(unpacked_bytes, plain_bytes(buffer));
  }
  const auto room_beside = [&](uint64_t bytes) {
    return device.free_bytes > bytes ? (device.free_bytes - bytes) / 10 * 9 : 0;
  };
  uint64_t others = device_bytes() + kStagingBytes + unpacked_bytes;
  if (state_bytes) {
    const uint64_t wanted = std::min<uint64_t>(3 * kernel.max_batch + kSpareStates, kMaxStates);
    states_ = std::clamp<uint64_t>(room_beside(others) / 2 / state_bytes, 2, wanted);
    others += states_ * state_bytes;
  }
  const uint64_t room = room_beside(others);
  const uint64_t one = pages_per_slot(), min_pages = fits_context ? std::min<uint64_t>(one, 1) : one;
  const auto bytes_for = [&](uint64_t pages) {
    return double(page_bytes) * pages + double(window_page_bytes) * window_pages_for(pages);
  };
  uint64_t fitting = min_pages;
  for (uint64_t step = 1ull << 31; step; step /= 2) {
    if (fitting + step <= one * kernel.max_batch && bytes_for(fitting + step) <= room) fitting += step;
  }
  kv_pages_ = positions ? (positions + kKvPagePositions - 1) / kKvPagePositions : fitting;
  if (const double needed = others + bytes_for(kv_pages_); needed > device.free_bytes) {
    fail(MPKC_OUT_OF_MEMORY, "the model needs ", uint64_t(needed / (1 << 20)), " MiB, and the ", device.name, " has ",
         device.free_bytes >> 20, " MiB free; ", memory_remedy(positions, others > device.free_bytes));
  }
}

void Session::advance_counters(platform::Stream stream) {
  if (platform::is_capturing(stream))
    fail(MPKC_INVALID_ARGUMENT, "a CUDA graph can't record a model with steps_before");
  std::vector<uint32_t> counters(counter_bytes() / 4);
  for (size_t i = 0; i < blob.events.size(); ++i)
    counters[i * kCounterStride] = steps_before * blob.events[i].trigger_count;
  platform::upload(counters_.get(), counters.data(), counter_bytes(), stream);
}

Launch Session::prepare_launch(bool afresh, platform::Stream stream) {
  if (afresh) {
    platform::fill(counters_.get(), 0, counter_bytes(), stream);
    if (steps_before) advance_counters(stream);
    for (size_t i = 0; i < buffers_.size(); ++i) {
      if (blob.buffers[i].kind == format::kCounts) platform::fill(buffers_[i].get(), 0, blob.buffers[i].bytes, stream);
    }
  }
  // Without a manager, only a failed launch leaves anything in the signals.
  if (afresh || blocks() > blob.model.workers) platform::fill(signals_.get(), 0, signal_bytes_, stream);
  if (polled_) platform::fill(polled_.get(), 0xFF, common_.polled_pieces * sizeof(Words4), stream);
  if (group) group->describe(common_);
  tracer.describe(common_, stream);
  return common_;
}

Error Session::read_failure(platform::Stream stream) const {
  return read_fault(stream).value_or(Error(MPKC_INTERNAL_ERROR, "the planner didn't end"));
}

std::optional<Error> Session::read_fault(platform::Stream stream) const {
  uint64_t reports[2];
  platform::download(reports, &common_.signals->fault, sizeof reports, stream);
  const auto [fault, bad_value] = reports;
  if (!fault && bad_value && ~bad_value < blob.tasks.size()) {
    const format::Operator& op = blob.operators[blob.tasks[~bad_value].operator_index];
    return Error(
        MPKC_INVALID_ARGUMENT,
        join("an index is out of range, or an integer is divided by zero, at or just before ", blob.text_at(op.name)));
  }
  if (!fault) return std::nullopt;
  std::string place = "the end of a step";
  if (uint32_t index = ~fault; index < blob.tasks.size()) {
    const format::Task& task = blob.tasks[index];
    const format::Operator& op = blob.operators[task.operator_index];
    const format::Graph* graph = blob.graphs.data();
    for (; index >= graph->task_count; ++graph) index -= graph->task_count;
    place = join("task ", index, " (", blob.text_at(op.kind), " '", blob.text_at(op.name), "') of the ", graph->rows,
                 "-row graph");
    if (task.worker != kNone) place += join(" on worker ", task.worker);
    if (task.wait_event != kNone) place += join(", which waits for event ", task.wait_event);
  }
  return Error(MPKC_DEADLINE, join("the kernel was stopped after ", deadline_ms_, " ms without progress at ", place,
                                   "; under a debugger or sanitizer, raise the deadline"));
}

}  // namespace mpkc
