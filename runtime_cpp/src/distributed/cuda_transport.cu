// NVSHMEM's host library allocates the blocks and maps them. The kernel then stores through those mappings, and needs
// none of its device library, under whose -rdc ptxas would ignore setmaxnreg.
#include "src/distributed/transport.h"
#include "src/error.h"
#include "src/platform/platform.h"

#ifdef MPKC_NVSHMEM
#include <nvshmem_host.h>
#endif

namespace mpkc {

struct Transport::State {
  int device;
  uint32_t rank, ranks;
  uint64_t bytes;
  void* block = nullptr;
};

Transport::~Transport() = default;

#ifdef MPKC_NVSHMEM

Transport::Transport(int device, uint32_t rank, uint32_t ranks, uint64_t bytes)
    : state_(new State{device, rank, ranks, bytes}) {
  // Even once it is finalized, NVSHMEM remembers the processes that it started with.
  if (nvshmemx_init_status() != NVSHMEM_STATUS_NOT_INITIALIZED) {
    fail(MPKC_DEVICE_ERROR,
         "NVSHMEM has been started in this process before, and can't be again; load the model in a new one");
  }
  // The ranks are on one machine, and use none of NVSHMEM's collectives. Variables that the user has set stay.
  setenv("NVSHMEM_BOOTSTRAP_UID_SOCK_IFNAME", "lo", 0);
  setenv("NVSHMEM_REMOTE_TRANSPORT", "none", 0);
  setenv("NVSHMEM_DISABLE_NCCL", "1", 0);
  setenv("NVSHMEM_DISABLE_NVLS", "1", 0);
}

std::string Transport::make_id() {
  nvshmemx_uniqueid_t id = NVSHMEMX_UNIQUEID_INITIALIZER;
  if (const int status = nvshmemx_get_uniqueid(&id))
    fail(MPKC_DEVICE_ERROR, "NVSHMEM can't make an id: status ", status);
  std::ostringstream text;
  for (size_t i = 0; i < sizeof id; ++i) text << std::hex << +reinterpret_cast<const uint8_t*>(&id)[i] << ' ';
  return text.str();
}

std::vector<char*> Transport::start(const std::string& text) {
  State& state = *state_;
  const platform::DeviceScope scope(state.device);
  nvshmemx_uniqueid_t id;
  std::istringstream bytes(text);
  for (uint32_t i = 0, byte; i < sizeof id && bytes >> std::hex >> byte; ++i) reinterpret_cast<uint8_t*>(&id)[i] = byte;
  nvshmemx_init_attr_t attributes = NVSHMEMX_INIT_ATTR_INITIALIZER;
  nvshmemx_set_attr_uniqueid_args(state.rank, state.ranks, &id, &attributes);
  if (const int status = nvshmemx_hostlib_init_attr(NVSHMEMX_INIT_WITH_UNIQUEID, &attributes))
    fail(MPKC_DEVICE_ERROR, "NVSHMEM didn't start: status ", status, "; NVSHMEM_DEBUG=INFO shows why");
  if (!(state.block = nvshmem_malloc(state.bytes))) {
    fail(MPKC_OUT_OF_MEMORY, "NVSHMEM can't allocate ", state.bytes >> 20,
         " MiB; raise NVSHMEM_SYMMETRIC_SIZE, or lower --prefill-rows");
  }
  std::vector<char*> blocks;
  for (uint32_t rank = 0; rank < state.ranks; ++rank) {
    if (!blocks.emplace_back(static_cast<char*>(nvshmem_ptr(state.block, rank)))) {
      fail(MPKC_WRONG_DEVICE, "its GPU can't map the memory of rank ", rank,
           "'s; the GPUs need peer access, over NVLink or PCIe");
    }
  }
  return blocks;
}

void Transport::finish() {
  const platform::DeviceScope scope(state_->device);
  nvshmem_free(state_->block);
  nvshmemx_hostlib_finalize();
}

#else

Transport::Transport(int, uint32_t, uint32_t, uint64_t) {
  fail(MPKC_BAD_ARTIFACT, "the library was built for one GPU");
}
std::string Transport::make_id() { return {}; }
std::vector<char*> Transport::start(const std::string&) { return {}; }
void Transport::finish() {}

#endif

}  // namespace mpkc
