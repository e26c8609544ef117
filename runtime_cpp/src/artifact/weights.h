// This file fills the constant buffers from weights.safetensors, from the caller's tensors, or at random.
#pragma once

#include <functional>

#include "src/artifact/blob.h"
#include "src/artifact/packer.h"
#include "src/graph/tensor.h"

namespace mpkc {

// Weights pass through one area of this size on the host and one on the device, so neither holds them twice.
constexpr uint64_t kStagingBytes = 32 << 20;

// Takes the pieces of this rank, and calls `progress` now and then. Returns what tasks get for each buffer.
std::vector<void*> load_weights(const Blob& blob, const std::string& folder, const std::vector<Tensor>& bound,
                                const std::vector<platform::Memory>& buffers, Packer& packer, uint32_t rank,
                                const std::function<void()>& progress);

}  // namespace mpkc
