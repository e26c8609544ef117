#include "src/distributed/follower.h"

#include <utility>

#include "src/serving/records.h"

namespace mpkc {

void Follower::follow() {
  constexpr int kIdleMs = 20;
  const std::lock_guard<std::mutex> lock(mutex_);
  Group& group = *session_.group;
  Links& links = group.links();
  try {
    // Rank 0 may be idle indefinitely, so this wait has no deadline. If rank 0 exits, that is noticed at once.
    for (links.listen(0); !links.is_closed();) {
      if (const auto order = links.take()) {
        run_launch(order->front().number);
      } else {
        links.check_interruption();
        links.listen(kIdleMs);
      }
    }
    halt();
    group.finish();
  } catch (const Error& error) {
    const Error first = group.report(error);
    halt();
    throw error.status == MPKC_INTERRUPTED ? error : first;
  }
}

void Follower::run_launch(uint32_t max_steps) {
  Links& links = session_.group->links();
  Launch arguments = session_.prepare_launch(std::exchange(afresh_, false), background_.stream());
  arguments.max_steps = max_steps;
  arguments.mailbox = new (mailbox_.get()) Mailbox{};
  background_.launch(session_.kernel, session_.blocks(), arguments);
  for (; !background_.finished(); platform::pause(true)) {
    if (links.listen(0), links.is_closed()) return;
  }
  if (!acquire(mailbox().ended_well)) throw session_.read_failure(background_.stream());
  links.send(Message::kFinished);
}

void Follower::halt() {
  publish(mailbox().abort, 1u);
  background_.await_end();
}

}  // namespace mpkc
