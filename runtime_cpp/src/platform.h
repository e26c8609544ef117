// All that the runtime asks of a GPU. src/cuda_platform.cu and emulator/platform.cpp implement it.
#pragma once

#include <memory>
#include <string>

#include "device/abi.h"
#include "device/pack.cuh"

namespace mpkc::platform {

using Stream = void*;

struct Properties {
  std::string name;
  uint32_t compute_capability;  // 0 for the emulator
  uint32_t resident_blocks;     // of the megakernel, at one an SM
  uint64_t free_bytes;
};

// Makes a device current for the calling thread, until the end of the scope.
class DeviceScope {
 public:
  explicit DeviceScope(int device);
  DeviceScope(const DeviceScope&) = delete;
  ~DeviceScope();

 private:
  int previous_ = -1;
};

Properties properties(const Kernel& kernel);
// Whether tasks can address memory on this DLPack device.
bool is_local(int device_type, int device_id);

struct Release {
  void operator()(char* data) const;
};
using Memory = std::unique_ptr<char, Release>;
// The contents are undefined; on the emulator they are NaN.
Memory allocate(uint64_t bytes);

void clear(void* data, uint64_t bytes, Stream stream);
// Both return once the host's memory is free to use.
void upload(void* to, const void* from, uint64_t bytes, Stream stream);
void download(void* to, const void* from, uint64_t bytes, Stream stream);
void synchronize(Stream stream);

void pack(const PackJob& job);
void launch(const Kernel& kernel, uint32_t workers, const Launch& arguments, Stream stream);

}  // namespace mpkc::platform
