// The program's own buffers and stream: CUDA's, or plain memory for the emulator.
#pragma once

#include <cstdlib>
#include <cstring>
#include <stdexcept>

#ifdef EMULATED
struct Device {
  static constexpr int kType = 1;  // as DLPack numbers them
  void* stream = nullptr;

  void* allocate(size_t bytes) { return std::malloc(bytes); }
  void release(void* data) { std::free(data); }
  void copy(void* to, const void* from, size_t bytes) { std::memcpy(to, from, bytes); }
  void synchronize() {}
};
#else
#include <cuda_runtime.h>

struct Device {
  static constexpr int kType = 2;
  cudaStream_t stream;

  Device() { check(cudaStreamCreateWithFlags(&stream, cudaStreamNonBlocking)); }
  ~Device() { cudaStreamDestroy(stream); }

  void* allocate(size_t bytes) {
    void* data;
    check(cudaMalloc(&data, bytes));
    return data;
  }
  void release(void* data) { check(cudaFree(data)); }
  void copy(void* to, const void* from, size_t bytes) {
    check(cudaMemcpyAsync(to, from, bytes, cudaMemcpyDefault, stream));
  }
  void synchronize() { check(cudaStreamSynchronize(stream)); }

  static void check(cudaError_t result) {
    if (result) throw std::runtime_error(cudaGetErrorString(result));
  }
};
#endif
