#include "src/platform.h"

#include <unistd.h>

#include <cstdlib>

#include "emulator/machine.h"
#include "src/error.h"

namespace mpkc::platform {

DeviceScope::DeviceScope(int device) {
  if (device != 0) fail(MPKC_WRONG_DEVICE, "there is no device ", device, ": the model was compiled for the emulator");
}
DeviceScope::~DeviceScope() = default;

Properties properties(const Kernel&) {
  constexpr uint32_t kMostWorkers = 256;
  return {"CPU emulator", 0, kMostWorkers, uint64_t(sysconf(_SC_PHYS_PAGES)) * sysconf(_SC_PAGESIZE)};
}

bool is_local(int device_type, int) { return device_type == 1; }

void Release::operator()(char* data) const { std::free(data); }

Memory allocate(uint64_t bytes) {
  void* data;
  if (posix_memalign(&data, 256, bytes)) fail(MPKC_OUT_OF_MEMORY, "the emulator can't allocate ", bytes, " bytes");
  return Memory(static_cast<char*>(std::memset(data, 0xFF, bytes)));
}

void clear(void* data, uint64_t bytes, Stream) { std::memset(data, 0, bytes); }
void upload(void* to, const void* from, uint64_t bytes, Stream) { std::memcpy(to, from, bytes); }
void download(void* to, const void* from, uint64_t bytes, Stream) { std::memcpy(to, from, bytes); }
void synchronize(Stream) {}

void pack(const PackJob& job) {
  for (uint64_t item = 0; item < job.size(); ++item) job.move(item);
}

void launch(const Kernel& kernel, uint32_t workers, const Launch& arguments, Stream) {
  emulator::Machine(kernel, workers, arguments).run();
}

}  // namespace mpkc::platform
