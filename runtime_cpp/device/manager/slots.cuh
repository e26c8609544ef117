// Slots hold the kernel's requests, one for each lane of the planner, and their KV pages.
//
// The whole warp makes each call with the same arguments, except for predicates, which describe the calling lane's
// slot. A parked slot runs no request, and holds the KV of a kept sequence.
#pragma once

#include "abi/layout.h"
#include "abi/serving.h"
#include "device/math.cuh"

namespace mpkc {

MPKC_DEVICE int pages_for(int positions) { return ceil_div(positions, kKvPagePositions); }

class Slots {
 public:
  MPKC_DEVICE Slots(const Launch& launch, int lane)
      : lane_slot(launch.serving->slots[lane]), statistics(launch.serving->statistics), launch_(launch), lane_(lane) {}

  MPKC_DEVICE void save() const {
    launch_.serving->slots[lane_] = lane_slot;
    if (lane_ == 0) launch_.serving->statistics = statistics;
  }

  MPKC_DEVICE bool running() const { return lane_slot.use == Use::kRunning; }
  MPKC_DEVICE bool parked() const { return lane_slot.use == Use::kParked; }
  // A request is ready if it runs and has pages for every token that is known.
  MPKC_DEVICE bool ready() const { return running() && lane_slot.pages >= pages_for(lane_slot.length); }

  // Each returns the index of a slot whose lane passes true, or -1 if there is none.
  MPKC_DEVICE int any(bool among) const { return ptx::lowest_bit(ptx::ballot(among)); }
  MPKC_DEVICE int oldest(bool among) const { return lowest(among, lane_slot.ticket); }
  MPKC_DEVICE int youngest(bool among) const { return lowest(among, ~lane_slot.ticket); }

  // Tells the host of the newest token. The write is slow, so the planner leaves it until the next step runs.
  MPKC_DEVICE void report_token() {
    if (!unreported) return;
    ptx::host_store(reinterpret_cast<int32_t*>(lane_slot.record + 1) + lane_slot.length - 1, lane_slot.last_token);
    ptx::host_release(&lane_slot.record->known, lane_slot.length);
    unreported = false;
  }

  // Ends the lanes' requests that have a `finish`. A kept sequence stays parked until its room is needed.
  MPKC_DEVICE void retire(Finish finish) {
    const bool ends = finish != Finish::kRunning;
    if (!ptx::ballot(ends)) return;
    if (ends) {
      report_token();
      ptx::host_release(&lane_slot.record->finish, uint32_t(finish));
      lane_slot.use = Use::kParked;
    }
    for (int slot; (slot = any(parked() && !lane_slot.sequence)) >= 0;) release(slot);
  }

  // Frees a parked slot. Its first `kept_pages` stay, for the next request of the same sequence.
  MPKC_DEVICE void release(int slot, int kept_pages = 0) {
    shrink(slot, kept_pages);
    if (lane_ == slot) {
      ptx::host_release(&lane_slot.record->stage, uint32_t(Stage::kReleased));
      lane_slot.use = Use::kFree;
    }
  }

  // Frees the oldest parked slot. Returns false if there is none.
  MPKC_DEVICE bool evict() {
    const int slot = oldest(parked());
    if (slot >= 0) {
      release(slot);
      ++statistics.evictions;
    }
    return slot >= 0;
  }

  // Allocates pages for all known tokens, to the oldest request first. When the pool is short, it evicts parked
  // sequences and then preempts the youngest requests, which recompute their KV later. The pool holds a whole context,
  // so the oldest request always runs.
  MPKC_DEVICE void provide_pages() {
    for (int slot; (slot = oldest(running() && !ready())) >= 0;) {
      const int missing = ptx::shuffle(pages_for(lane_slot.length) - lane_slot.pages, slot);
      const uint64_t ticket = shuffle_64(lane_slot.ticket, slot);
      const bool younger = running() && lane_slot.ticket > ticket;
      if (free_count() + int(ptx::reduce_add(younger || parked() ? lane_slot.pages : 0)) < missing) return;
      while (free_count() < missing) {
        if (!evict()) {
          shrink(youngest(younger && lane_slot.pages), 0);
          ++statistics.preemptions;
        }
      }
      grow(slot, missing);
    }
  }

  Slot lane_slot;         // This is the calling lane's slot.
  Statistics statistics;  // Every lane holds the same values.
  bool unreported = false;

 private:
  MPKC_DEVICE int lowest(bool among, uint64_t key) const {
    if (!ptx::ballot(among)) return -1;
    const uint32_t high = ptx::reduce_min(among ? uint32_t(key >> 32) : kNone);
    among = among && key >> 32 == high;
    const uint32_t low = ptx::reduce_min(among ? uint32_t(key) : kNone);
    return any(among && uint32_t(key) == low);
  }

  MPKC_DEVICE int free_count() const { return statistics.free_pages; }

  MPKC_DEVICE void move_pages(int32_t* to, const int32_t* from, int count) const {
    for (int i = lane_; i < count; i += 32) to[i] = load_int(from + i);
    ptx::sync_warp();
  }

  MPKC_DEVICE void shrink(int slot, int kept) {
    const int count = int(ptx::shuffle(lane_slot.pages, slot)) - kept;
    if (count <= 0) return;
    move_pages(launch_.free_pages + free_count(), launch_.page_table + slot * launch_.pages_per_slot + kept, count);
    statistics.free_pages += count;
    if (lane_ == slot) {
      lane_slot.pages = kept;
      lane_slot.cached = min(lane_slot.cached, kept * kKvPagePositions);
    }
  }

  MPKC_DEVICE void grow(int slot, int count) {
    statistics.free_pages -= count;
    const int held = ptx::shuffle(lane_slot.pages, slot);
    move_pages(launch_.page_table + slot * launch_.pages_per_slot + held, launch_.free_pages + free_count(), count);
    if (lane_ == slot) lane_slot.pages += count;
  }

  const Launch& launch_;
  const int lane_;
};

}  // namespace mpkc
