// The requests that the kernel holds, one for each lane of the planner, and their KV pages.
//
// The whole warp makes each call with the same arguments, but for the predicates, which speak of a lane's own slot.
#pragma once

#include "abi/layout.h"
#include "abi/serving.h"
#include "device/math.cuh"

namespace mpkc {

MPKC_DEVICE int pages_for(int positions) { return ceil_div(positions, kKvPagePositions); }

class Slots {
 public:
  MPKC_DEVICE Slots(const Launch& launch, int lane)
      : own(launch.serving->slots[lane]), statistics(launch.serving->statistics), launch_(launch), lane_(lane) {}

  MPKC_DEVICE void save() const {
    launch_.serving->slots[lane_] = own;
    if (lane_ == 0) launch_.serving->statistics = statistics;
  }

  MPKC_DEVICE bool running() const { return own.use == Use::kRunning; }
  MPKC_DEVICE bool parked() const { return own.use == Use::kParked; }
  // It runs, and has pages for every token that is known.
  MPKC_DEVICE bool ready() const { return running() && own.pages >= pages_for(own.length); }

  // Each gives -1 if there is none.
  MPKC_DEVICE int any(bool among) const { return ptx::lowest_bit(ptx::ballot(among)); }
  MPKC_DEVICE int oldest(bool among) const { return lowest(among, own.ticket); }
  MPKC_DEVICE int youngest(bool among) const { return lowest(among, ~own.ticket); }

  // Tells the host of the newest token. The write is slow, so the planner leaves it until the next step runs.
  MPKC_DEVICE void report_token() {
    if (!unreported) return;
    ptx::host_store(reinterpret_cast<int32_t*>(own.record + 1) + own.length - 1, own.last_token);
    ptx::host_release(&own.record->known, own.length);
    unreported = false;
  }

  // Ends the lanes' requests that have a `finish`. A kept sequence stays parked until its room is needed.
  MPKC_DEVICE void retire(Finish finish) {
    const bool ends = finish != Finish::kRunning;
    if (!ptx::ballot(ends)) return;
    if (ends) {
      report_token();
      ptx::host_release(&own.record->finish, uint32_t(finish));
      own.use = Use::kParked;
    }
    for (int slot; (slot = any(parked() && !own.sequence)) >= 0;) release(slot);
  }

  // Frees a parked slot, all but its first pages if another request of its sequence takes it over.
  MPKC_DEVICE void release(int slot, int kept_pages = 0) {
    shrink(slot, kept_pages);
    if (lane_ == slot) ptx::host_release(&own.record->stage, uint32_t(Stage::kReleased)), own.use = Use::kFree;
  }

  // False if no slot is parked.
  MPKC_DEVICE bool evict() {
    const int slot = oldest(parked());
    if (slot >= 0) release(slot), ++statistics.evictions;
    return slot >= 0;
  }

  // Gives pages for all known tokens, to the oldest request first. It takes them from parked sequences, and then from
  // the youngest requests, which compute their KV again later. The pool holds a whole context, so the oldest always
  // runs.
  MPKC_DEVICE void provide_pages() {
    for (int slot; (slot = oldest(running() && !ready())) >= 0;) {
      const int missing = ptx::shuffle(pages_for(own.length) - own.pages, slot);
      const uint64_t ticket = shuffle_64(own.ticket, slot);
      const bool younger = running() && own.ticket > ticket;
      if (free_count() + int(ptx::reduce_add(younger || parked() ? own.pages : 0)) < missing) return;
      while (free_count() < missing) {
        if (!evict()) shrink(youngest(younger && own.pages), 0), ++statistics.preemptions;
      }
      grow(slot, missing);
    }
  }

  Slot own;
  Statistics statistics;  // the same in every lane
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
    const int count = int(ptx::shuffle(own.pages, slot)) - kept;
    if (count <= 0) return;
    move_pages(launch_.free_pages + free_count(), launch_.page_table + slot * launch_.pages_per_slot + kept, count);
    statistics.free_pages += count;
    if (lane_ == slot) own.pages = kept, own.cached = least(own.cached, kept * kKvPagePositions);
  }

  MPKC_DEVICE void grow(int slot, int count) {
    statistics.free_pages -= count;
    const int held = ptx::shuffle(own.pages, slot);
    move_pages(launch_.page_table + slot * launch_.pages_per_slot + held, launch_.free_pages + free_count(), count);
    if (lane_ == slot) own.pages += count;
  }

  const Launch& launch_;
  const int lane_;
};

}  // namespace mpkc
