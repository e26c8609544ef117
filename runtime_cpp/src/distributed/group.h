// A Group joins this rank to the other tensor-parallel ranks, with their symmetric memory and their joint launches.
#pragma once

#include "src/artifact/blob.h"
#include "src/distributed/links.h"
#include "src/distributed/transport.h"
#include "src/platform/platform.h"

namespace mpkc {

// These are offsets into a rank's symmetric memory, after the Exchange.
struct SymmetricLayout {
  explicit SymmetricLayout(const Blob& blob);

  uint64_t page_table, logits, bytes = 0;
  std::vector<uint64_t> buffers;  // Only the blob's symmetric buffers use their entries.
};

class Group {
 public:
  // Connects to the other ranks.
  Group(const Blob& blob, const mpkc_options& options, uint32_t deadline_ms);
  ~Group();

  // The ranks call these while they load. The first returns once every rank has given its number.
  uint32_t min_over_ranks(uint32_t number, const char* purpose);
  void map_memory();
  void keep_alive();

  char* at(uint64_t offset) const { return blocks_[rank] + offset; }
  // Counts a launch, and gives its arguments.
  void describe(Launch& launch);

  // Rank 0 calls these, and ends a launch only when all others have. Both throw once a rank has failed.
  void announce(uint32_t max_steps);
  bool have_finished(bool has_own_finished);

  // Tells the other ranks, and returns the group's first failure. No launch follows it.
  Error report(const Error& error) { return links_ ? links_->report(error) : error; }
  Links& links() { return *links_; }
  // All ranks call this together, once rank 0 has closed the links.
  void finish();

  const uint32_t rank;
  const SymmetricLayout layout;

 private:
  using Clock = std::chrono::steady_clock;

  template <class Work>
  auto bounded(const char* purpose, Work work);

  const format::Split split_;
  const int device_;
  const std::chrono::milliseconds deadline_;
  std::optional<Links> links_;  // This is empty if the rank runs alone.
  std::shared_ptr<Transport> transport_;
  platform::Memory stand_ins_;
  std::vector<char*> blocks_;
  uint64_t launches_ = 0;
  std::optional<Clock::time_point> finished_at_;
};

}  // namespace mpkc
