#include "src/plain.h"

#include <algorithm>
#include <utility>

#include "src/error.h"

namespace mpkc {
namespace {

// The number of rows, once all tensors agree on their leading dimensions.
uint32_t count_rows(const Blob& blob, const std::vector<Tensor>& tensors) {
  const Shape& first = tensors[0].shape;
  const Shape leading(first.begin(), first.end() - std::min<size_t>(blob.ports[0].row_rank, first.size()));
  for (size_t i = 0; i < tensors.size(); ++i) {
    Shape expected = leading;
    expected.insert(expected.end(), blob.ports[i].row_shape, blob.ports[i].row_shape + blob.ports[i].row_rank);
    if (tensors[i].shape != expected) {
      fail(MPKC_INVALID_ARGUMENT, "'", tensors[i].name, "' has the shape ", to_string(tensors[i].shape),
           ", and the model needs ", to_string(expected));
    }
  }
  uint64_t rows = 1;
  for (int64_t extent : leading) rows *= extent;
  if (rows > 1u << 30) fail(MPKC_INVALID_ARGUMENT, "one call takes 2^30 rows at most, not ", rows);
  return rows;
}

}  // namespace

void Plain::run(const std::vector<Tensor>& tensors, platform::Stream stream) {
  const std::vector<format::Port>& ports = session_.blob.ports;
  const uint32_t rows = count_rows(session_.blob, tensors);
  if (rows == 0) return;
  std::vector<Port> bound(tensors.size());
  std::vector<platform::Memory> staged(tensors.size());
  for (size_t i = 0; i < tensors.size(); ++i) {
    const Tensor& tensor = tensors[i];
    for (const Tensor& other : tensors) {
      const bool overlap = tensor.data < other.data + other.bytes && other.data < tensor.data + tensor.bytes;
      if (ports[i].is_output && &other != &tensor && overlap) {
        fail(MPKC_INVALID_ARGUMENT, "the output '", tensor.name, "' shares memory with '", other.name, "'");
      }
    }
    bound[i] = {tensor.data, tensor.element()};
    if (tensor.local) continue;
    staged[i] = platform::allocate(tensor.bytes);
    bound[i].data = staged[i].get();
    if (!ports[i].is_output) platform::upload(staged[i].get(), tensor.data, tensor.bytes, stream);
  }
  launch(rows, bound, stream);
  for (size_t i = 0; i < tensors.size(); ++i) {
    if (staged[i] && ports[i].is_output) platform::download(tensors[i].data, staged[i].get(), tensors[i].bytes, stream);
  }
}

void Plain::launch(uint32_t rows, const std::vector<Port>& ports, platform::Stream stream) {
  const std::lock_guard<std::mutex> lock(mutex_);
  std::vector<uint32_t> epochs = std::exchange(epochs_, {});
  Launch arguments = session_.prepare_launch(epochs.empty(), stream);
  epochs.resize(arguments.graph_count);
  while (arguments.graph + 1 < arguments.graph_count && arguments.graphs[arguments.graph].rows < rows)
    ++arguments.graph;
  arguments.total_rows = rows, arguments.max_steps = ceil_div(rows, arguments.graphs[arguments.graph].rows);
  arguments.epoch = epochs[arguments.graph];
  std::copy(ports.begin(), ports.end(), arguments.ports);
  platform::launch(session_.kernel, session_.blocks(), arguments, stream);
  if (const std::optional<Error> fault = session_.read_fault(stream)) throw *fault;
  epochs[arguments.graph] += arguments.max_steps;
  epochs_ = std::move(epochs);
}

}  // namespace mpkc
