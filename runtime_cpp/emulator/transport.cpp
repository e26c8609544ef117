#include "src/distributed/transport.h"

#include <fcntl.h>
#include <sys/mman.h>
#include <unistd.h>

#include <cstring>

#include "src/error.h"

namespace mpkc {

// The file has no name, so it goes with the last rank.
struct Transport::State {
  uint32_t ranks;
  uint64_t bytes;
  int file = -1;
  void* mapped = MAP_FAILED;
};

Transport::Transport(int, uint32_t, uint32_t ranks, uint64_t bytes) : state_(new State{ranks, bytes}) {}

Transport::~Transport() {
  if (state_->mapped != MAP_FAILED) munmap(state_->mapped, state_->ranks * state_->bytes);
  if (state_->file >= 0) close(state_->file);
}

std::string Transport::make_id() {
  state_->file = memfd_create("mpkc", MFD_CLOEXEC);
  if (state_->file < 0 || ftruncate(state_->file, state_->ranks * state_->bytes))
    fail(MPKC_OUT_OF_MEMORY, "the emulator can't make the ranks' memory: ", std::strerror(errno));
  return join("/proc/", getpid(), "/fd/", state_->file);
}

std::vector<char*> Transport::start(const std::string& id) {
  State& state = *state_;
  if (state.file < 0) state.file = open(id.c_str(), O_RDWR | O_CLOEXEC);
  if (state.file >= 0)
    state.mapped = mmap(nullptr, state.ranks * state.bytes, PROT_READ | PROT_WRITE, MAP_SHARED, state.file, 0);
  if (state.mapped == MAP_FAILED)
    fail(MPKC_DEVICE_ERROR, "the emulator can't map the ranks' memory: ", std::strerror(errno));
  std::vector<char*> blocks;
  for (uint32_t rank = 0; rank < state.ranks; ++rank)
    blocks.push_back(static_cast<char*>(state.mapped) + rank * state.bytes);
  return blocks;
}

void Transport::finish() {}

}  // namespace mpkc
