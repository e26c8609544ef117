// An artifact on a device: its memory, its workers' queues, and launches of the kernel.
#pragma once

#include "src/blob.h"
#include "src/platform.h"
#include "src/tensor.h"

namespace mpkc {

class Session {
 public:
  Session(const std::string& folder, const mpkc_options& options);

  // Runs the smallest tGraph that holds `rows` and waits for it. `state` goes to the device and comes back.
  void launch(Launch arguments, uint32_t rows, State& state, platform::Stream stream);
  // The caller's tensors in the order of the ports.
  std::vector<Tensor> match_ports(const mpkc_named_tensor* tensors, size_t count) const;

  uint32_t pages_per_slot() const { return ceil_div(blob.model.max_context, kKvPagePositions); }
  uint32_t kv_pages() const { return pages_per_slot() * blob.max_batch(); }
  uint64_t device_bytes() const;

  const Blob blob;
  std::string device_name;

 private:
  struct Plan {
    format::Graph graph;
    const format::Task* tasks;
    const format::Event* events;
    platform::Memory queues, queue_start, counters;
    uint32_t epoch = 0;
    bool dirty = true;  // the counters must be cleared: it is new, or a launch failed
  };

  uint64_t size_of(const format::Buffer& buffer) const;
  void check_fit(const std::string& folder);
  void upload_queues(Plan& plan) const;
  [[noreturn]] void report_fault(const Plan& plan, uint64_t fault) const;

  const Kernel kernel_ = generated_kernel();
  const uint32_t deadline_ms_, jitter_seed_, loads_in_flight_;
  std::vector<platform::Memory> buffers_;
  std::vector<Plan> plans_;
  platform::Memory state_;
};

}  // namespace mpkc
