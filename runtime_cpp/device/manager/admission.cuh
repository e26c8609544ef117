// The kernel's side of the mailbox: carries out the host's orders, and admits requests in the order of their arrival.
#pragma once

#include <cstddef>

#include "device/manager/desk.cuh"
#include "device/manager/slots.cuh"

namespace mpkc {

class Admission {
 public:
  MPKC_DEVICE Admission(const Launch& launch, Desk& desk, Slots& slots, int lane)
      : launch_(launch), desk_(desk), slots_(slots), lane_(lane) {}

  // False if the host wants the launch to end.
  MPKC_DEVICE bool read_orders(bool regardless) {
    const uint32_t bell = ptx::shuffle(ptx::flag_acquire(&desk_.bell), 0);
    if (bell == bell_ && !regardless) return true;
    ptx::sync_warp();
    bell_ = bell, has_next_ = false;
    // Arrivals before orders: a sequence's next request must not be seen without the cancelling of its last.
    const uint32_t word = lane_ < 2 ? ptx::host_acquire(&launch_.mailbox->arrivals + lane_) : 0;
    ptx::sync_warp();
    arrivals_ = ptx::shuffle(word, 0);
    const Slot& own = slots_.own;
    const Order order = own.use == Use::kFree ? Order::kRun : Order(ptx::host_load(&own.record->order));
    slots_.retire(slots_.running() && order != Order::kRun ? Finish::kCancelled : Finish::kRunning);
    for (int slot; (slot = slots_.any(slots_.parked() && order == Order::kDrop)) >= 0;) slots_.release(slot);
    return !ptx::shuffle(word, 1);
  }

  MPKC_DEVICE void admit() {
    for (; taken_ < arrivals_; ++taken_, has_next_ = false) {
      if (ptx::count_bits(ptx::ballot(slots_.running())) == launch_.max_batch) return;
      if (!has_next_) read_next();
      const Record& next = desk_.next;
      if (next.order != Order::kRun) continue;
      const int claimed = ptx::reduce_add(slots_.running() ? claim(slots_.own.length, slots_.own.limit) : 0);
      if (claimed + claim(next.length, next.limit) > launch_.kv_pages) return;
      seat(next);
    }
  }

 private:
  // A page to grow into keeps a request from being preempted as soon as it has started.
  MPKC_DEVICE int claim(int length, int limit) const {
    return pages_for(least(least(length + kKvPagePositions, limit), launch_.max_context));
  }

  MPKC_DEVICE void read_next() {
    const uint32_t half = ptx::host_load(reinterpret_cast<const uint32_t*>(launch_.inbox + taken_) + lane_ % 2);
    const uint64_t high = ptx::shuffle(half, 1);
    record_ = reinterpret_cast<Record*>(high << 32 | ptx::shuffle(half, 0));
    static_assert(offsetof(Record, order) < 4 * 32, "a warp reads what the host wrote with one load a lane");
    const uint32_t word = ptx::host_load(reinterpret_cast<const uint32_t*>(record_) + lane_);
    ptx::sync_warp();
    reinterpret_cast<uint32_t*>(&desk_.next)[lane_] = word;
    ptx::sync_warp();
    has_next_ = true;
  }

  MPKC_DEVICE void seat(const Record& next) {
    Slot& own = slots_.own;
    int slot = slots_.any(slots_.parked() && own.sequence == next.sequence);
    if (slot >= 0) {
      slots_.release(slot, pages_for(next.reusable));
    } else {
      while ((slot = slots_.any(own.use == Use::kFree)) < 0) slots_.evict();
    }
    const uint64_t ticket = shuffle_64(lane_ == 0 ? ++launch_.serving->tickets : 0, 0);
    if (lane_ == slot) {
      own.use = Use::kRunning, own.ticket = ticket, own.record = record_, own.sequence = next.sequence;
      own.cached = least(own.cached, next.reusable), own.length = next.length, own.limit = next.limit;
      own.logits = next.logits, own.logits_from = next.logits_from;
      own.last_token = -1, own.samples = next.sampling.temperature > 0;
      launch_.serving->sampling[slot] = next.sampling;
      launch_.serving->choices[slot] = {};
      ptx::host_store(&record_->stage, uint32_t(Stage::kAdmitted));
    }
    ptx::sync_warp();
  }

  const Launch& launch_;
  Desk& desk_;
  Slots& slots_;
  const int lane_;
  uint32_t bell_ = 0, arrivals_ = 0, taken_ = 0;
  Record* record_ = nullptr;  // of which `desk_.next` is a copy
  bool has_next_ = false;
};

}  // namespace mpkc
