// Links are sockets from rank 0 to each other rank, and carry all messages between their hosts.
//
// NVSHMEM waits for a missing rank forever, and says nothing when one dies; a socket closes. These are local ones in
// Linux's abstract namespace, so they open no port and leave no file.
#pragma once

#include <chrono>
#include <deque>
#include <optional>

#include "src/error.h"

namespace mpkc {

struct Message {
  enum Kind : uint32_t { kHello, kAlive, kValue, kLaunch, kFinished, kClose, kFailure };
  Kind kind;
  uint32_t number;
  char text[512];
};

// Once a rank has failed, every call that listens throws that failure.
class Links {
 public:
  // Returns when all ranks have come, and hold the same build.
  Links(const mpkc_options& options, uint32_t ranks, const std::string& build_id, uint32_t deadline_ms);

  // A message goes from rank 0 to all the others, or from one of those to rank 0.
  void send(Message::Kind kind, uint32_t number = 0, const std::string& text = "");
  // Receives the messages that have come, after waiting up to `timeout_ms` for one.
  void listen(int timeout_ms);
  // Listens while this rank is busy, and sends a heartbeat so that the others' deadlines start anew.
  void keep_alive(int timeout_ms = 0);
  // Returns the next message of each link, if each has one.
  std::optional<std::vector<Message>> take();
  // Waits for a message on each link, unless a rank stays silent until the deadline.
  std::vector<Message> await(const char* purpose);
  // Returns the first rank that has no message waiting.
  uint32_t late_rank() const;

  // Tells the other ranks, unless a failure is already known. Returns the first failure.
  Error report(const Error& error);
  bool is_closed() const { return is_closed_; }  // Rank 0 has closed the links in good order.
  void check_interruption() const { interruption_.check(); }

 private:
  using Clock = std::chrono::steady_clock;
  static constexpr uint32_t kNoRank = ~0u;

  class Socket {
   public:
    explicit Socket(int descriptor);
    Socket(Socket&& other) : descriptor(other.descriptor) { other.descriptor = -1; }
    ~Socket();
    int descriptor;
  };
  struct Link {
    Socket socket;
    uint32_t rank;
    Clock::time_point heard = Clock::now();
    std::deque<Message> waiting = {};
  };

  void gather(const std::string& group, uint32_t ranks, const std::string& build_id);
  void join_rank_0(const std::string& group, const std::string& build_id);
  void receive(Link& link);
  [[noreturn]] void stop(const std::string& cause);
  bool has_passed(Clock::time_point since) const { return Clock::now() - since > deadline_; }

  const uint32_t rank_;
  const std::chrono::milliseconds deadline_;
  const Interruption interruption_;
  std::vector<Link> links_;
  Clock::time_point spoken_ = Clock::now();
  std::optional<Error> failure_;
  bool is_closed_ = false;
};

}  // namespace mpkc
