#include "emulator/machine.h"

#include <sys/mman.h>

#include <algorithm>
#include <thread>
#include <utility>

#include "abi/serving.h"
#include "src/error.h"

namespace mpkc::emulator {

// The odd size spreads the stacks over the cache's sets. Only touched pages take memory.
constexpr size_t kStackBytes = 128 * 1024 + 4096 + 320;

thread_local Machine* Machine::current_ = nullptr;

Machine::Machine(const Kernel& kernel, int blocks, const Launch& launch)
    : kernel_(kernel),
      launch_(launch),
      blocks_(blocks),
      stack_bytes_(kStackBytes * kThreads * blocks),
      alive_(kThreads * blocks),
      random_(launch.jitter_seed * 7919u + launch.epoch + (launch.serving ? launch.serving->statistics.steps : 0) + 1) {
  void* stacks =
      mmap(nullptr, stack_bytes_, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0);
  if (stacks == MAP_FAILED)
    fail(MPKC_OUT_OF_MEMORY, "the emulator has no room for its stacks; compile with fewer --workers");
  char* stack = stacks_ = static_cast<char*>(stacks);
  for (int b = 0; b < blocks; ++b) {
    Block& block = blocks_[b];
    block.index = b;
    block.shared.assign(kernel.shared_bytes / sizeof(Words4), {~0u, ~0u, ~0u, ~0u});
    for (int w = 0; w < kWarps; ++w) {
      Warp& warp = block.warps[w];
      warp.block = &block;
      warp.index = w;
      for (Fiber& fiber : warp.fibers) {
        fiber.prepare(stack, kStackBytes, thread_main);
        stack += kStackBytes;
      }
      wake(warp, ~0u);
    }
  }
}

Machine::~Machine() { munmap(stacks_, stack_bytes_); }

void Machine::run(const std::atomic<bool>& abandoned) {
  current_ = this;
  abandoned_ = &abandoned;
  if ((warp_ = choose_warp())) host_.switch_to(warp_->fibers[lane_]);
  current_ = nullptr;
  if (abandoned) return;
  if (alive_) fail(MPKC_DEVICE_ERROR, alive_, " emulated threads wait at a barrier that the others never reach");
  if (!copies_.empty()) fail(MPKC_DEVICE_ERROR, "the kernel ended with TMA bulk copies under way");
}

void Machine::thread_main() {
  Machine& machine = current();
  machine.kernel_.entry(machine.launch_);
  --machine.alive_;
  machine.suspend();
}

void Machine::suspend() {
  Fiber& from = warp_->fibers[lane_];
  warp_->runnable &= ~(1u << lane_);
  if (!warp_->runnable || --quantum_ < 0) {
    wake(*warp_, 0);
    if (!(warp_ = choose_warp())) return from.switch_to(host_);
  }
  const uint32_t later = warp_->runnable & ~0u << lane_;
  lane_ = __builtin_ctz(later ? later : warp_->runnable);
  if (&from != &warp_->fibers[lane_]) from.switch_to(warp_->fibers[lane_]);
}

void Machine::wake(Warp& warp, uint32_t lanes) {
  warp.runnable |= lanes;
  if (warp.runnable && !warp.queued) {
    warp.queued = true;
    queue_.push_back(&warp);
  }
}

void Machine::sleep() {
  warp_->sleeping |= 1u << lane_;
  suspend();
}

void Machine::notify(Block& block) {
  for (Warp& warp : block.warps) wake(warp, std::exchange(warp.sleeping, 0));
}

void Machine::notify_all() {
  for (Block& block : blocks_) notify(block);
}

Warp* Machine::choose_warp() {
  while (!abandoned_->load(std::memory_order_relaxed)) {
    if (!copies_.empty() && (queue_.empty() || random_() % 16 == 0)) land_a_copy();
    if (queue_.empty()) {
      if (copies_.empty() && !pass_time()) return nullptr;
      continue;
    }
    std::swap(queue_[random_() % queue_.size()], queue_.back());
    Warp* warp = queue_.back();
    queue_.pop_back();
    warp->queued = false;
    if (!warp->runnable) continue;
    quantum_ = 1 << random_() % 14;
    lane_ = random_() % 32;
    return warp;
  }
  return nullptr;
}

// The clock runs only while every thread waits, and then ever faster: a deadlock meets its deadline at once,
// and a slow host never does. Other ranks take real time, so where there are some, the waiting does too.
bool Machine::pass_time() {
  const bool has_peers = launch_.ranks.count > 1;
  if (has_peers && idle_tick_ > 8) {
    const auto start = std::chrono::steady_clock::now();
    std::this_thread::sleep_for(std::chrono::microseconds(idle_tick_ * 4));
    now_ += std::chrono::nanoseconds(std::chrono::steady_clock::now() - start).count();
  }
  now_ += idle_tick_;
  idle_tick_ = std::min<uint64_t>(2 * idle_tick_ + 1, uint64_t(1) << (has_peers ? 9 : 40));
  notify_all();
  return !queue_.empty();
}

void Machine::arrive(Block& block, Mbarrier& barrier) {
  if (--barrier.pending) return;
  barrier.pending = barrier.count;
  barrier.phase ^= 1;
  note_progress();
  notify(block);
}

void Machine::start_transfer(void* to, std::vector<char> bytes) {
  std::memset(to, 0xFF, bytes.size());
  warp_->transfers[lane_].push_back({to, std::move(bytes)});
}

void Machine::arrive_after_transfers(Mbarrier& barrier) {
  copies_.push_back({warp_->block, std::exchange(warp_->transfers[lane_], {}), &barrier});
}

void Machine::land_a_copy() {
  std::swap(copies_[random_() % copies_.size()], copies_.back());
  const Copy& copy = copies_.back();
  for (const auto& [to, bytes] : copy.transfers) std::copy(bytes.begin(), bytes.end(), static_cast<char*>(to));
  arrive(*copy.block, *copy.barrier);
  copies_.pop_back();
}

}  // namespace mpkc::emulator
