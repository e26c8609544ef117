#include "src/session.h"

#include <algorithm>

#include "src/error.h"
#include "src/weights.h"

namespace mpkc {
namespace {

constexpr uint32_t kDefaultDeadlineMs = 10000;

template <class T>
platform::Memory uploaded(const std::vector<T>& values) {
  platform::Memory memory = platform::allocate(values.size() * sizeof(T));
  platform::upload(memory.get(), values.data(), values.size() * sizeof(T), nullptr);
  return memory;
}

uint64_t counter_bytes(const format::Graph& graph) { return uint64_t(graph.event_count) * kCounterStride * 4; }

}  // namespace

Session::Session(const std::string& folder, const mpkc_options& options)
    : blob(folder + "/graph.bin"),
      deadline_ms_(options.deadline_ms ? options.deadline_ms : kDefaultDeadlineMs),
      jitter_seed_(options.jitter_seed),
      loads_in_flight_(options.loads_in_flight ? options.loads_in_flight : blob.model.loads_in_flight) {
  if (loads_in_flight_ >= kRingPages) fail(MPKC_INVALID_ARGUMENT, "loads_in_flight must be below ", kRingPages);
  if (options.weight_count && !options.weights) fail(MPKC_INVALID_ARGUMENT, "the list of weights is null");
  check_fit(folder);
  const std::vector<Tensor> bound(options.weights, options.weights + options.weight_count);
  for (const format::Buffer& buffer : blob.buffers) buffers_.push_back(platform::allocate(size_of(buffer)));
  load_weights(blob, folder, bound, buffers_);

  state_ = platform::allocate(sizeof(State));
  const format::Task* tasks = blob.tasks.data();
  const format::Event* events = blob.events.data();
  for (const format::Graph& graph : blob.graphs) {
    plans_.push_back({graph, tasks, events, nullptr, nullptr, platform::allocate(counter_bytes(graph))});
    upload_queues(plans_.back());
    tasks += graph.task_count, events += graph.event_count;
  }
}

uint64_t Session::size_of(const format::Buffer& buffer) const {
  return buffer.bytes * (buffer.kind == format::kCache ? kv_pages() : 1);
}

uint64_t Session::device_bytes() const {
  uint64_t bytes = blob.tasks.size() * sizeof(Task);
  for (const format::Buffer& buffer : blob.buffers) bytes += size_of(buffer);
  return bytes;
}

void Session::check_fit(const std::string& folder) {
  const auto known = [&](const format::Operator& op) { return op.variant < kernel_.variants; };
  if (blob.build_id() != kBuildId || !std::all_of(blob.operators.begin(), blob.operators.end(), known)) {
    fail(MPKC_BAD_ARTIFACT, folder, "/graph.bin and the library are from different builds; compile the model again");
  }
  const platform::Properties device = platform::properties(kernel_);
  device_name = device.name;
  if (device.compute_capability != blob.model.compute_capability) {
    fail(MPKC_WRONG_DEVICE, "the model was compiled for sm_", blob.model.compute_capability, ", and the ", device.name,
         " is sm_", device.compute_capability, "; compile it again with that --arch");
  }
  if (device.resident_blocks < blob.model.workers) {
    fail(MPKC_WRONG_DEVICE, "the plan has ", blob.model.workers, " workers, and the ", device.name, " can hold ",
         device.resident_blocks, "; compile again with fewer --workers");
  }
  if (const uint64_t needed = device_bytes() + kStagingBytes; needed > device.free_bytes) {
    fail(MPKC_OUT_OF_MEMORY, "the model needs ", needed >> 20, " MiB, and the ", device.name, " has ",
         device.free_bytes >> 20, " MiB free; a lower --max-batch or --max-context shrinks the KV cache");
  }
}

// Each worker gets its tasks in the graph's order, with buffers and counts resolved.
void Session::upload_queues(Plan& plan) const {
  std::vector<uint32_t> start(blob.model.workers + 1);
  for (uint32_t i = 0; i < plan.graph.task_count; ++i) ++start[plan.tasks[i].worker + 1];
  for (uint32_t worker = 0; worker < blob.model.workers; ++worker) start[worker + 1] += start[worker];
  std::vector<uint32_t> next = start;
  std::vector<Task> queues(plan.graph.task_count);
  for (uint32_t i = 0; i < plan.graph.task_count; ++i) {
    const format::Task& record = plan.tasks[i];
    const format::Operator& op = blob.operators[record.operator_index];
    Task& task = queues[next[record.worker]++];
    task.variant = op.variant, task.index = i, task.tile = record.tile;
    task.row = record.row, task.rows = record.rows, task.column = record.column, task.columns = record.columns;
    task.wait_event = record.wait_event, task.trigger_event = record.trigger_event;
    task.wait_count = record.wait_event == kNone ? 0 : plan.events[record.wait_event].trigger_count;
    for (int k = 0; k < kMaxOperands; ++k) {
      task.operands[k] = op.operands[k] == kNone ? nullptr : buffers_[op.operands[k]].get();
    }
  }
  plan.queues = uploaded(queues);
  plan.queue_start = uploaded(start);
}

void Session::launch(Launch arguments, uint32_t rows, State& state, platform::Stream stream) {
  Plan& plan = *std::find_if(plans_.begin(), plans_.end() - 1, [&](const Plan& p) { return p.graph.rows >= rows; });
  if (plan.dirty) platform::clear(plan.counters.get(), counter_bytes(plan.graph), stream), plan.epoch = 0;
  arguments.tasks = reinterpret_cast<const Task*>(plan.queues.get());
  arguments.queue_start = reinterpret_cast<const uint32_t*>(plan.queue_start.get());
  arguments.counters = reinterpret_cast<uint32_t*>(plan.counters.get());
  arguments.state = reinterpret_cast<State*>(state_.get());
  arguments.end_event = plan.graph.event_count - 1;
  arguments.end_count = plan.events[arguments.end_event].trigger_count;
  arguments.epoch = plan.epoch;
  arguments.loads_in_flight = loads_in_flight_;
  arguments.jitter_seed = jitter_seed_;
  arguments.deadline_ns = deadline_ms_ * uint64_t(1000000);
  arguments.bucket_rows = plan.graph.rows;
  if (arguments.total_rows) arguments.max_steps = ceil_div(arguments.total_rows, plan.graph.rows);

  state.fault = kNoFault, state.steps = 0;
  plan.dirty = true;
  platform::upload(state_.get(), &state, sizeof state, stream);
  platform::launch(kernel_, blob.model.workers, arguments, stream);
  platform::download(&state, state_.get(), sizeof state, stream);
  if (state.fault != kNoFault) report_fault(plan, state.fault);
  plan.dirty = false;
  plan.epoch += arguments.total_rows ? arguments.max_steps : state.steps;
}

void Session::report_fault(const Plan& plan, uint64_t fault) const {
  const uint32_t index = uint32_t(fault);
  std::string place = "the end of a step";
  if (index < plan.graph.task_count) {
    const format::Task& task = plan.tasks[index];
    const format::Operator& op = blob.operators[task.operator_index];
    place =
        join("task ", index, " (", blob.text_at(op.kind), " '", blob.text_at(op.name), "') on worker ", task.worker);
    if (task.wait_event != kNone) place += join(", which waits for event ", task.wait_event);
  }
  fail(MPKC_DEADLINE, "the kernel was stopped after ", deadline_ms_, " ms without progress at ", place,
       "; under a debugger or sanitizer, raise the deadline");
}

std::vector<Tensor> Session::match_ports(const mpkc_named_tensor* tensors, size_t count) const {
  if (count && !tensors) fail(MPKC_INVALID_ARGUMENT, "the list of tensors is null");
  std::vector<Tensor> rest(tensors, tensors + count), matched;
  for (const format::Port& port : blob.ports) {
    const char* name = blob.text_at(port.name);
    const auto found = std::find_if(rest.begin(), rest.end(), [&](const Tensor& t) { return t.name == name; });
    if (found == rest.end()) fail(MPKC_INVALID_ARGUMENT, "no tensor was given for '", name, "'");
    matched.push_back(*found);
    rest.erase(found);
  }
  if (!rest.empty()) fail(MPKC_INVALID_ARGUMENT, "'", rest[0].name, "' is given twice, or the model has no such port");
  return matched;
}

}  // namespace mpkc
