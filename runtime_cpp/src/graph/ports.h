// This file checks a caller's tensors against the ports, and chooses the graph that fits them.
#pragma once

#include "src/artifact/blob.h"
#include "src/graph/tensor.h"

namespace mpkc {

// Returns the caller's tensors in the order of the ports.
std::vector<Tensor> match_ports(const Blob& blob, const mpkc_named_tensor* tensors, size_t count);

mpkc_kind kind_of(const format::Shape& shape);

// A binding describes one run of a model that is not a decoder.
struct Binding {
  // Throws unless the tensors have the shapes and types of one graph, and those that are written overlap no other.
  Binding(const Blob& blob, const std::vector<Tensor>& tensors);

  uint32_t graph = 0, rows = 0;
  std::vector<Port> ports;
  std::vector<bool> written;
};

}  // namespace mpkc
