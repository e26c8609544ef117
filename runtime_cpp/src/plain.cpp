#include "src/plain.h"

#include <algorithm>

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

void run_plain(Session& session, const std::vector<Tensor>& tensors, platform::Stream stream) {
  const std::vector<format::Port>& ports = session.blob.ports;
  Launch arguments = {};
  arguments.total_rows = count_rows(session.blob, tensors);
  if (arguments.total_rows == 0) return;
  std::vector<platform::Memory> staged(tensors.size());
  for (size_t i = 0; i < tensors.size(); ++i) {
    const Tensor& tensor = tensors[i];
    for (const Tensor& other : tensors) {
      const bool overlap = tensor.data < other.data + other.bytes && other.data < tensor.data + tensor.bytes;
      if (ports[i].is_output && &other != &tensor && overlap) {
        fail(MPKC_INVALID_ARGUMENT, "the output '", tensor.name, "' shares memory with '", other.name, "'");
      }
    }
    arguments.ports[i] = {tensor.data, tensor.element()};
    if (tensor.local) continue;
    staged[i] = platform::allocate(tensor.bytes);
    arguments.ports[i].data = staged[i].get();
    if (!ports[i].is_output) platform::upload(staged[i].get(), tensor.data, tensor.bytes, stream);
  }
  State state = {};
  session.launch(arguments, arguments.total_rows, state, stream);
  for (size_t i = 0; i < tensors.size(); ++i) {
    if (staged[i] && ports[i].is_output) platform::download(tensors[i].data, staged[i].get(), tensors[i].bytes, stream);
  }
}

}  // namespace mpkc
