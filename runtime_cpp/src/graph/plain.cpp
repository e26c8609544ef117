#include "src/graph/plain.h"

#include <algorithm>
#include <utility>

#include "src/error.h"

namespace mpkc {

Plain::Plain(Session& session) : session_(session), failed_(platform::allocate_mapped(4)) { failed() = 0; }

Plain::~Plain() {
  try {
    if (busy_) platform::synchronize_device();
  } catch (const Error&) {  // After an error the kernel has ended too.
  }
}

void Plain::run(const std::vector<Tensor>& tensors, platform::Stream stream) {
  Binding binding(session_.blob, tensors);
  std::vector<platform::Memory> staged(tensors.size());
  for (size_t i = 0; i < tensors.size(); ++i) {
    const Tensor& tensor = tensors[i];
    if (tensor.local || !tensor.size) continue;
    staged[i] = platform::allocate(tensor.bytes);
    binding.ports[i] = Port::of(staged[i].get(), binding.ports[i].element());
    if (!session_.blob.ports[i].is_output) platform::upload(staged[i].get(), tensor.data, tensor.bytes, stream);
  }
  launch(binding, stream, true);
  for (size_t i = 0; i < tensors.size(); ++i) {
    if (staged[i] && binding.written[i]) platform::download(tensors[i].data, staged[i].get(), tensors[i].bytes, stream);
  }
}

void Plain::enqueue(const std::vector<Tensor>& tensors, platform::Stream stream) {
  for (const Tensor& tensor : tensors) {
    if (!tensor.local) fail(MPKC_INVALID_ARGUMENT, "'", tensor.name, "' must be on the model's device to be enqueued");
  }
  launch(Binding(session_.blob, tensors), stream, false);
}

void Plain::launch(const Binding& binding, platform::Stream stream, bool wait) {
  if (binding.rows == 0) return;
  const std::lock_guard<std::mutex> lock(mutex_);
  const bool recording = platform::is_capturing(stream);
  if (!recording) {
    // All launches share the buffers. The other stream may be gone by now, so only the device can be asked.
    if (busy_ && *busy_ != stream) platform::synchronize_device();
    report_failure();
  }
  // A CUDA graph replay repeats its arguments, so it must start from zeroed counters, and leaves their epochs unknown.
  recorded_ |= recording;
  std::vector<uint32_t> epochs = std::exchange(epochs_, {});
  Launch arguments = session_.prepare_launch(epochs.empty() || recording, stream);
  epochs.resize(arguments.graph_count, session_.steps_before);
  arguments.graph = binding.graph;
  arguments.epoch = recording ? 0 : epochs[binding.graph];
  arguments.total_rows = binding.rows,
  arguments.max_steps = ceil_div(binding.rows, arguments.graphs[binding.graph].rows);
  arguments.failed = reinterpret_cast<uint32_t*>(failed_.get());
  std::copy(binding.ports.begin(), binding.ports.end(), arguments.ports);
  platform::launch(session_.kernel, session_.blocks(), arguments, stream);
  if (recording) return;
  busy_ = stream;
  epochs[binding.graph] += arguments.max_steps;
  if (!recorded_) epochs_ = std::move(epochs);
  if (!wait) return;
  platform::synchronize(stream);
  busy_.reset();
  report_failure();
}

void Plain::report_failure() {
  if (!failed()) return;
  if (busy_ || recorded_) platform::synchronize_device();
  busy_.reset();
  epochs_.clear();
  failed() = 0;
  throw session_.read_fault(nullptr).value_or(Error(MPKC_DEVICE_ERROR, "an earlier run failed in the kernel"));
}

}  // namespace mpkc
