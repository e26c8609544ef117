// A follower is a rank other than 0. It launches the kernel whenever rank 0 does, and takes its plans from rank 0.
#pragma once

#include <mutex>

#include "abi/serving.h"
#include "src/artifact/session.h"

namespace mpkc {

class Follower {
 public:
  explicit Follower(Session& session) : session_(session), mailbox_(platform::allocate_mapped(sizeof(Mailbox))) {}

  // Runs until rank 0 closes the group. Its kernel has ended when it returns or throws.
  void follow();

 private:
  Mailbox& mailbox() const { return *reinterpret_cast<Mailbox*>(mailbox_.get()); }
  void run_launch(uint32_t max_steps);
  void halt();

  Session& session_;
  std::mutex mutex_;
  platform::MappedMemory mailbox_;
  bool afresh_ = true;
  platform::Background background_;
};

}  // namespace mpkc
