// The runtime reaches a GPU only through this. src/platform/cuda_platform.cu and emulator/platform.cpp implement it.
#pragma once

#include <memory>
#include <string>

#include "abi/launch.h"
#include "device/formats/pack.cuh"

namespace mpkc::platform {

using Stream = void*;

struct Properties {
  std::string name;
  uint32_t compute_capability;  // This is 0 for the emulator.
  uint32_t resident_blocks;     // This many blocks of the megakernel fit, at one per SM.
  uint64_t free_bytes;
};

// Makes a device current for the calling thread, until the end of the scope.
class DeviceScope {
 public:
  explicit DeviceScope(int device);
  DeviceScope(const DeviceScope&) = delete;
  ~DeviceScope();

 private:
  void* previous_context_ = nullptr;
  bool restores_ = false;
};

Properties properties(const Kernel& kernel);
// Says whether tasks can address memory on this DLPack device.
bool is_local(int device_type, int device_id);

struct Release {
  void operator()(char* data) const;
};
using Memory = std::unique_ptr<char, Release>;
// The contents are undefined; on the emulator they are NaN.
Memory allocate(uint64_t bytes);

struct ReleaseMapped {
  void operator()(char* data) const;
};
using MappedMemory = std::unique_ptr<char, ReleaseMapped>;
// Allocates host memory that a running kernel reads and writes at the same addresses.
MappedMemory allocate_mapped(uint64_t bytes);

void fill(void* data, uint8_t byte, uint64_t bytes, Stream stream);
// Both return once the host's memory is free to use.
void upload(void* to, const void* from, uint64_t bytes, Stream stream);
void download(void* to, const void* from, uint64_t bytes, Stream stream);
void synchronize(Stream stream);
void synchronize_device();
// Says whether work on the stream is being captured into a CUDA graph, rather than run.
bool is_capturing(Stream stream);

// Runs each item of a job of pack.cuh.
template <class Job>
void run(const Job& job);
void launch(const Kernel& kernel, uint32_t blocks, const Launch& arguments, Stream stream);

// This stream waits for no other, and runs a launch while the host goes on. Destroying it waits for the launch.
class Background {
 public:
  Background();
  ~Background();

  Stream stream() const;
  void launch(const Kernel& kernel, uint32_t blocks, const Launch& arguments);
  // Says whether the last launch has finished; don't ask again after that. It throws if the device failed.
  bool finished();
  // Use this instead for a launch whose result no longer matters.
  void await_end();

 private:
  struct State;
  std::unique_ptr<State> state_;
};

// The host calls this between two polls of what the kernel has written. An eager pause keeps the core.
void pause(bool eager);

}  // namespace mpkc::platform
