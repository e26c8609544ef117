#include <algorithm>
#include <cstdio>
#include <cstdlib>
#include <functional>
#include <utility>

#include "emulator/machine.h"

namespace mpkc::emulator {
namespace {

// In a warp-wide instruction, each lane leaves its operands, and the last to arrive executes it for all.
template <class Operands, class Execute>
void converge(Operands& operands, Execute execute) {
  Machine& machine = Machine::current();
  Warp& warp = machine.warp();
  warp.operands[machine.lane()] = &operands;
  warp.gathered |= 1u << machine.lane();
  if (warp.gathered != ~0u) return machine.suspend();
  execute([&](int lane) -> Operands& { return *static_cast<Operands*>(warp.operands[lane]); });
  machine.wake(warp, std::exchange(warp.gathered, 0));
}

template <class Combine>
uint32_t reduce(uint32_t value, Combine combine) {
  converge(value, [&](auto of) {
    for (int lane = 1; lane < 32; ++lane) of(0) = combine(of(0), of(lane));
    for (int lane = 1; lane < 32; ++lane) of(lane) = of(0);
  });
  return value;
}

template <bool kTransposed>
Words4 load_matrices(const void* row) {
  struct Operands {
    const uint16_t* row;
    uint32_t result[4];
  } mine{static_cast<const uint16_t*>(row), {}};
  require_alignment(reinterpret_cast<uintptr_t>(row), 16, "ldmatrix");
  converge(mine, [](auto of) {
    for (int matrix = 0; matrix < 4; ++matrix) {
      const auto at = [&](int r, int c) -> uint32_t {
        return kTransposed ? of(matrix * 8 + c).row[r] : of(matrix * 8 + r).row[c];
      };
      for (int lane = 0; lane < 32; ++lane) {
        of(lane).result[matrix] = at(lane / 4, lane % 4 * 2) | at(lane / 4, lane % 4 * 2 + 1) << 16;
      }
    }
  });
  return {mine.result[0], mine.result[1], mine.result[2], mine.result[3]};
}

template <class T>
void mma(float (&sums)[4], Words4 a_fragment, uint32_t b0, uint32_t b1) {
  struct Operands {
    float* c;
    uint32_t a[4], b[2];
  } mine{sums, {a_fragment.x, a_fragment.y, a_fragment.z, a_fragment.w}, {b0, b1}};
  converge(mine, [](auto of) {
    float a[16][16], b[16][8];
    for (int lane = 0; lane < 32; ++lane) {
      const Operands& operands = of(lane);
      for (int half = 0; half < 2; ++half) {
        const int k = lane % 4 * 2 + half;
        for (int i = 0; i < 4; ++i)
          a[lane / 4 + i % 2 * 8][k + i / 2 * 8] = ptx::to_float(T{}, operands.a[i] >> 16 * half);
        for (int i = 0; i < 2; ++i) b[k + i * 8][lane / 4] = ptx::to_float(T{}, operands.b[i] >> 16 * half);
      }
    }
    using Floats = float __attribute__((vector_size(16), aligned(4)));
    for (int row = 0; row < 16; ++row) {
      Floats c[2] = {};
      for (int k = 0; k < 16; ++k) {
        for (int i = 0; i < 2; ++i) c[i] += a[row][k] * *reinterpret_cast<const Floats*>(&b[k][4 * i]);
      }
      for (int n = 0; n < 8; ++n) of(row % 8 * 4 + n / 2).c[row / 8 * 2 + n % 2] += c[n / 4][n % 4];
    }
  });
}

Mbarrier& as_mbarrier(uint64_t* word) { return *reinterpret_cast<Mbarrier*>(word); }
Block& this_block() { return *Machine::current().warp().block; }

}  // namespace

void report_misalignment(int bytes, const char* instruction) {
  std::fprintf(stderr, "mpkc emulator: %s needs %d-byte alignment\n", instruction, bytes);
  std::abort();
}

void signal() { Machine::current().notify_all(); }

void barrier(int id, int threads, bool wait, int site) {
  Machine& machine = Machine::current();
  Block& block = this_block();
  NamedBarrier& named = block.barriers[id];
  if (wait) {
    if (named.site >= 0 && named.site != site) {
      std::fprintf(stderr, "mpkc emulator: warps wait at barrier %d in different code, which needs barrier_meet\n", id);
      std::abort();
    }
    named.site = site;
  }
  if (++named.arrived == threads) {
    named.arrived = 0;
    named.site = -1;
    machine.note_progress();
    for (Warp& warp : block.warps) machine.wake(warp, std::exchange(named.waiting[warp.index], 0));
  } else if (wait) {
    named.waiting[machine.warp().index] |= 1u << machine.lane();
    machine.suspend();
  }
}

}  // namespace mpkc::emulator

namespace mpkc::ptx {
using namespace emulator;

int thread_index() { return Machine::current().warp().index * 32 + Machine::current().lane(); }
int block_index() { return this_block().index; }
void* shared_memory() { return this_block().shared.data(); }

uint64_t now_ns() { return Machine::current().now(); }
void sleep_ns(uint32_t) { Machine::current().sleep(); }
void spin() { Machine::current().sleep(); }

void sync_warp() {
  int nothing;
  converge(nothing, [](auto) {});
}

uint32_t shuffle(uint32_t value, int from) {
  struct Operands {
    uint32_t value, from, result;
  } mine{value, uint32_t(from), 0};
  converge(mine, [](auto of) {
    for (int lane = 0; lane < 32; ++lane) of(lane).result = of(of(lane).from % 32).value;
  });
  return mine.result;
}

uint32_t ballot(bool vote) { return reduce_add(uint32_t(vote) << Machine::current().lane()); }
uint32_t reduce_add(uint32_t value) { return reduce(value, std::plus<>()); }
uint32_t reduce_min(uint32_t value) {
  return reduce(value, [](uint32_t a, uint32_t b) { return std::min(a, b); });
}

void mbarrier_init(uint64_t* barrier, uint32_t count) { as_mbarrier(barrier) = {uint16_t(count), uint16_t(count), 0}; }
void mbarrier_arrive(uint64_t* barrier) { Machine::current().arrive(this_block(), as_mbarrier(barrier)); }
bool mbarrier_try_wait(uint64_t* barrier, uint32_t parity) { return as_mbarrier(barrier).phase != parity; }

void copy_pieces(void* to, uint32_t to_stride, const void* from, uint32_t from_stride, uint32_t bytes, uint32_t pieces,
                 uint64_t* barrier) {
  const uintptr_t all =
      reinterpret_cast<uintptr_t>(to) | reinterpret_cast<uintptr_t>(from) | to_stride | from_stride | bytes;
  require_alignment(all, 16, "cp.async.bulk");
  std::vector<char> image(pieces ? (pieces - 1) * to_stride + bytes : 0, char(0xFF));
  for (uint64_t i = 0; i < pieces; ++i)
    std::memcpy(&image[i * to_stride], static_cast<const char*>(from) + i * from_stride, bytes);
  Machine::current().start_transfer(to, std::move(image));
  arrive_after_copies(barrier);
}

void copy_async(void* to, const void* from) {
  require_alignment(reinterpret_cast<uintptr_t>(to) | reinterpret_cast<uintptr_t>(from), 16, "cp.async");
  Machine::current().start_transfer(to, {static_cast<const char*>(from), static_cast<const char*>(from) + 16});
}
void arrive_after_copies(uint64_t* barrier) { Machine::current().arrive_after_transfers(as_mbarrier(barrier)); }

void flag_set(uint32_t* flag, uint32_t value) {
  *flag = value;
  Machine::current().notify(this_block());
}

Words4 load_matrices(const void* row) { return emulator::load_matrices<false>(row); }
Words4 load_matrices_transposed(const void* row) { return emulator::load_matrices<true>(row); }
void mma(Bf16, float (&c)[4], Words4 a, uint32_t b0, uint32_t b1) { emulator::mma<Bf16>(c, a, b0, b1); }
void mma(Fp16, float (&c)[4], Words4 a, uint32_t b0, uint32_t b1) { emulator::mma<Fp16>(c, a, b0, b1); }

}  // namespace mpkc::ptx
