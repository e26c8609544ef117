// A transport provides symmetric memory: each rank has a block of one size, and maps those of the others.
// src/distributed/cuda_transport.cu implements it with NVSHMEM, and emulator/transport.cpp with a file in memory.
#pragma once

#include <cstdint>
#include <memory>
#include <string>
#include <vector>

namespace mpkc {

class Transport {
 public:
  Transport(int device, uint32_t rank, uint32_t ranks, uint64_t bytes);
  // Without `finish`, the destructor waits for no rank, and may leave its memory to the end of the process.
  ~Transport();

  // Rank 0 makes the id, which is text, for all ranks.
  std::string make_id();
  // These two wait for all ranks, with no deadline. The first returns each rank's block.
  std::vector<char*> start(const std::string& id);
  void finish();

 private:
  struct State;
  const std::unique_ptr<State> state_;
};

}  // namespace mpkc
