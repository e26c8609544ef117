// Admission is the kernel's side of the mailbox. It carries out the host's orders, and admits requests in the order of
// their arrival.
#pragma once

#include <cstddef>

#include "device/manager/slots.cuh"
#include "device/manager/smem.cuh"

namespace mpkc {

class Admission {
 public:
  MPKC_DEVICE Admission(const Launch& launch, ManagerSmem& smem, Slots& slots, int lane)
      : launch_(launch), smem_(smem), slots_(slots), lane_(lane) {}

  // Returns false if the host wants the launch to end. Unless `force` is set, it reads only after the doorbell has
  // rung.
  MPKC_DEVICE bool read_orders(bool force) {
    const uint32_t doorbell = ptx::shuffle(ptx::flag_acquire(&smem_.doorbell), 0);
    if (doorbell == doorbell_ && !force) return true;
    ptx::sync_warp();
    doorbell_ = doorbell;
    has_next_ = false;
    // Arrivals are read before orders, so that a sequence's next request is never seen before its last one's
    // cancellation.
    const uint32_t word = lane_ < 2 ? ptx::host_acquire(&launch_.mailbox->arrivals + lane_) : 0;
    ptx::sync_warp();
    arrivals_ = ptx::shuffle(word, 0);
    const Slot& lane_slot = slots_.lane_slot;
    const Order order = lane_slot.use == Use::kFree ? Order::kRun : Order(ptx::host_load(&lane_slot.record->order));
    slots_.retire(slots_.running() && order != Order::kRun ? Finish::kCancelled : Finish::kRunning);
    for (int slot; (slot = slots_.any(slots_.parked() && order == Order::kDrop)) >= 0;) slots_.release(slot);
    return !ptx::shuffle(word, 1);
  }

  MPKC_DEVICE void admit() {
    for (; taken_ < arrivals_; ++taken_, has_next_ = false) {
      if (ptx::count_bits(ptx::ballot(slots_.running())) == launch_.max_batch) return;
      if (!has_next_) read_next();
      const Record& next = smem_.next;
      if (next.order != Order::kRun) continue;
      const int reserved =
          ptx::reduce_add(slots_.running() ? pages_to_reserve(slots_.lane_slot.length, slots_.lane_slot.limit) : 0);
      if (reserved + pages_to_reserve(next.length, next.limit) > launch_.kv_pages) return;
      assign_slot(next);
    }
  }

 private:
  // Returns the pages that admission reserves. One spare page keeps a request from being preempted as soon as it
  // starts.
  MPKC_DEVICE int pages_to_reserve(int length, int limit) const {
    return pages_for(min(min(length + kKvPagePositions, limit), launch_.max_context));
  }

  MPKC_DEVICE void read_next() {
    const uint32_t half = ptx::host_load(reinterpret_cast<const uint32_t*>(launch_.inbox + taken_) + lane_ % 2);
    const uint64_t high = ptx::shuffle(half, 1);
    record_ = reinterpret_cast<Record*>(high << 32 | ptx::shuffle(half, 0));
    static_assert(offsetof(Record, order) < 4 * 32, "a warp reads what the host wrote with one load a lane");
    const uint32_t word = ptx::host_load(reinterpret_cast<const uint32_t*>(record_) + lane_);
    ptx::sync_warp();
    reinterpret_cast<uint32_t*>(&smem_.next)[lane_] = word;
    ptx::sync_warp();
    has_next_ = true;
  }

  MPKC_DEVICE void assign_slot(const Record& next) {
    Slot& lane_slot = slots_.lane_slot;
    int slot = slots_.any(slots_.parked() && lane_slot.sequence == next.sequence);
    if (slot >= 0) {
      slots_.release(slot, pages_for(next.reusable));
    } else {
      while ((slot = slots_.any(lane_slot.use == Use::kFree)) < 0) slots_.evict();
    }
    const uint64_t ticket = shuffle_64(lane_ == 0 ? ++launch_.serving->tickets : 0, 0);
    if (lane_ == slot) {
      lane_slot.use = Use::kRunning;
      lane_slot.ticket = ticket;
      lane_slot.record = record_;
      lane_slot.sequence = next.sequence;
      lane_slot.cached = min(lane_slot.cached, next.reusable);
      lane_slot.length = next.length;
      lane_slot.limit = next.limit;
      lane_slot.logits = next.logits;
      lane_slot.logits_from = next.logits_from;
      lane_slot.last_token = -1;
      lane_slot.samples = next.sampling.temperature > 0;
      launch_.serving->sampling[slot] = next.sampling;
      launch_.serving->choices[slot] = {};
      ptx::host_store(&record_->stage, uint32_t(Stage::kAdmitted));
    }
    ptx::sync_warp();
  }

  const Launch& launch_;
  ManagerSmem& smem_;
  Slots& slots_;
  const int lane_;
  uint32_t doorbell_ = 0, arrivals_ = 0, taken_ = 0;
  Record* record_ = nullptr;  // `smem_.next` is a copy of this record.
  bool has_next_ = false;
};

}  // namespace mpkc
