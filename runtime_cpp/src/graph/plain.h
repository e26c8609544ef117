// This runs a model that is not a decoder. One launch takes all rows, a step at a time. A general program has one step.
#pragma once

#include <mutex>

#include "src/artifact/session.h"
#include "src/graph/ports.h"

namespace mpkc {

class Plain {
 public:
  explicit Plain(Session& session);
  ~Plain();

  void run(const std::vector<Tensor>& tensors, platform::Stream stream);
  void enqueue(const std::vector<Tensor>& tensors, platform::Stream stream);

 private:
  void launch(const Binding& binding, platform::Stream stream, bool wait);
  void report_failure();
  volatile uint32_t& failed() const { return *reinterpret_cast<uint32_t*>(failed_.get()); }

  Session& session_;
  const platform::MappedMemory failed_;
  std::mutex mutex_;
  std::vector<uint32_t> epochs_;          // Each graph has one, from the first launch until a launch fails.
  std::optional<platform::Stream> busy_;  // A launch may still be running on this stream.
  bool recorded_ = false;                 // Once this is set, a CUDA graph may run the kernel at any time.
};

}  // namespace mpkc
