// Runs a graph that is not a decoder: one launch takes all rows, a step at a time.
#pragma once

#include <mutex>

#include "src/session.h"

namespace mpkc {

class Plain {
 public:
  explicit Plain(Session& session) : session_(session) {}

  void run(const std::vector<Tensor>& tensors, platform::Stream stream);

 private:
  void launch(uint32_t rows, const std::vector<Port>& ports, platform::Stream stream);

  Session& session_;
  std::mutex mutex_;
  std::vector<uint32_t> epochs_;  // of each graph; empty before the first launch and after a failed one
};

}  // namespace mpkc
