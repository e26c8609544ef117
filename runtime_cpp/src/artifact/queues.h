// Queues hold the blob's graphs as the kernel reads them: each worker's tasks, with buffers and counts resolved.
#pragma once

#include "src/artifact/blob.h"
#include "src/platform/platform.h"

namespace mpkc {

class Queues {
 public:
  Queues(const Blob& blob, const std::vector<void*>& buffers);

  // Fills the fields that describe the graphs.
  void describe(Launch& launch) const;

 private:
  void add_graph(const format::Graph& graph, uint32_t first_task, uint32_t first_event);
  Task resolve(uint32_t index, uint32_t first_event) const;

  const Blob& blob_;
  const std::vector<void*>& buffers_;
  std::vector<GraphView> graphs_;
  std::vector<Task> queued_, handed_;  // These are the ahead-of-time tasks and the just-in-time tasks.
  std::vector<uint32_t> starts_;
  std::vector<JitEvent> events_;
  uint32_t scheduler_capacity_ = 1;
  platform::Memory device_tasks_, device_starts_, device_events_;
};

}  // namespace mpkc
