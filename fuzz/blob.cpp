// A libFuzzer target for the reader of graph.bin. Whatever that accepts is then followed along each of its indices.
#include "src/artifact/blob.cpp"

#include <sys/mman.h>

namespace {

using namespace mpkc;

// Otherwise nearly every input would end at the checksum.
void seal(std::vector<uint8_t>& bytes) {
  const uint64_t size = bytes.size();
  if (size < sizeof(format::Header)) return;
  std::memcpy(&bytes[offsetof(format::Header, bytes)], &size, 8);
  const uint64_t checksum = format::checksum(&bytes[format::kChecksumStart], size - format::kChecksumStart);
  std::memcpy(&bytes[offsetof(format::Header, checksum)], &checksum, 8);
}

uint64_t follow_memory(const Blob& blob) {
  uint64_t sum = blob.layout_checksum() + blob.max_rows() + blob.page_table_bytes();
  for (const format::Port& port : blob.ports) sum += std::strlen(blob.text_at(port.name));
  for (const format::Weight& weight : blob.weights) sum += std::strlen(blob.text_at(weight.name));
  for (const format::Buffer& buffer : blob.buffers) {
    if (buffer.kind == format::kPort) sum += blob.ports[buffer.columns].name;
    if (buffer.kind == format::kBorrowed) sum += blob.weights[buffer.columns].name;
  }
  for (size_t i = 0; i < blob.pieces.size(); ++i)
    sum +=
        blob.slice_of(i).column + blob.weights[blob.pieces[i].weight].rows + blob.buffers[blob.pieces[i].buffer].kind;
  for (const format::Operator& op : blob.operators) {
    sum += std::strlen(blob.text_at(op.name)) + std::strlen(blob.text_at(op.kind));
    for (uint32_t operand : op.operands) sum += operand == kNone ? 0 : blob.buffers[operand].bytes;
  }
  return sum;
}

uint64_t follow_graphs(const Blob& blob) {
  uint64_t sum = 0;
  const format::Task* first_task = blob.tasks.data();
  const format::Event* first_event = blob.events.data();
  for (const format::Graph& graph : blob.graphs) {
    // Copies, so that an index into the next graph is out of bounds too.
    const std::vector<format::Task> tasks(first_task, first_task + graph.task_count);
    const std::vector<format::Event> events(first_event, first_event + graph.event_count);
    const std::vector<int> workers(blob.model.workers);
    for (const format::Task& task : tasks) {
      sum += blob.operators[task.operator_index].variant + (task.worker == kNone ? 0 : workers[task.worker]);
      for (uint32_t event : {task.wait_event, task.trigger_event})
        sum += event == kNone ? 0 : events[event].trigger_count;
    }
    for (const format::Event& event : events) {
      for (uint32_t task : {event.first_task, event.last_task}) sum += task == kNone ? 0 : tasks[task].tile;
    }
    first_task += graph.task_count;
    first_event += graph.event_count;
  }
  return sum;
}

}  // namespace

extern "C" int LLVMFuzzerTestOneInput(const uint8_t* data, size_t size) {
  static const int file = memfd_create("graph.bin", 0);
  std::vector<uint8_t> bytes(data, data + size);
  seal(bytes);
  if (ftruncate(file, 0) || pwrite(file, bytes.data(), size, 0) != ssize_t(size)) std::abort();
  try {
    const Blob blob(join("/proc/self/fd/", file));
    [[maybe_unused]] volatile uint64_t kept = follow_memory(blob) + follow_graphs(blob);
  } catch (const Error& error) {
    if (error.status != MPKC_BAD_ARTIFACT) throw;
  }
  return 0;
}
