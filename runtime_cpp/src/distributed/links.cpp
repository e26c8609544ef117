#include "src/distributed/links.h"

#include <poll.h>
#include <sys/socket.h>
#include <sys/un.h>
#include <unistd.h>

#include <algorithm>
#include <cstring>

namespace mpkc {
namespace {

constexpr int kListenMs = 20;
constexpr size_t kMaxGroupBytes = 64;

struct Address {
  explicit Address(const std::string& group) {
    if (group.empty() || group.size() > kMaxGroupBytes)
      fail(MPKC_INVALID_ARGUMENT, "a group's name must have 1 to ", kMaxGroupBytes, " bytes");
    join("mpkc-", getuid(), "-", group).copy(native.sun_path + 1, sizeof native.sun_path - 1);
  }
  const sockaddr* get() const { return reinterpret_cast<const sockaddr*>(&native); }
  sockaddr_un native = {AF_UNIX, {}};
};

int open_socket() { return socket(AF_UNIX, SOCK_SEQPACKET | SOCK_CLOEXEC | SOCK_NONBLOCK, 0); }

// An abstract socket has no permissions, so the peer's user is checked instead.
bool is_own_user(int descriptor) {
  ucred peer;
  socklen_t size = sizeof peer;
  return !getsockopt(descriptor, SOL_SOCKET, SO_PEERCRED, &peer, &size) && peer.uid == getuid();
}

}  // namespace

Links::Socket::Socket(int descriptor) : descriptor(descriptor) {
  if (descriptor < 0) fail(MPKC_RANK_FAILED, "can't open a socket for the other ranks: ", std::strerror(errno));
}

Links::Socket::~Socket() {
  if (descriptor >= 0) close(descriptor);
}

Links::Links(const mpkc_options& options, uint32_t ranks, const std::string& build_id, uint32_t deadline_ms)
    : rank_(options.rank), deadline_(deadline_ms), interruption_(options) {
  rank_ ? join_rank_0(options.group, build_id) : gather(options.group, ranks, build_id);
}

void Links::gather(const std::string& group, uint32_t ranks, const std::string& build_id) {
  const Address address(group);
  const Socket door(open_socket());
  if (bind(door.descriptor, address.get(), sizeof address.native) || ::listen(door.descriptor, 2 * ranks))
    fail(MPKC_RANK_FAILED, "can't be rank 0 of the group '", group, "': ", std::strerror(errno));
  std::vector<bool> present(ranks);
  present[0] = true;
  for (const auto start = Clock::now();; keep_alive(2), check_interruption()) {
    if (const int descriptor = accept4(door.descriptor, nullptr, nullptr, SOCK_CLOEXEC | SOCK_NONBLOCK);
        descriptor >= 0) {
      if (Socket socket(descriptor); is_own_user(descriptor)) links_.push_back({std::move(socket), kNoRank});
    }
    for (Link& link : links_) {
      if (link.waiting.empty() || link.waiting.front().kind != Message::kHello) continue;
      const Message hello = link.waiting.front();
      link.waiting.pop_front();
      if (hello.text != build_id)
        stop(join("rank ", link.rank, " holds another artifact than rank 0: its build is ", hello.text, ", not ",
                  build_id));
      if (link.rank >= ranks || present[link.rank]) stop(join("two processes are rank ", link.rank));
      present[link.rank] = true;
    }
    const uint32_t missing = std::find(present.begin(), present.end(), false) - present.begin();
    if (missing == ranks) return;
    if (has_passed(start))
      stop(join("rank ", missing, " of ", ranks, " didn't start within the deadline of ", deadline_.count(), " ms"));
  }
}

void Links::join_rank_0(const std::string& group, const std::string& build_id) {
  const Address address(group);
  for (const auto start = Clock::now(); !has_passed(start); listen(2), check_interruption()) {
    Socket socket(open_socket());
    if (connect(socket.descriptor, address.get(), sizeof address.native) || !is_own_user(socket.descriptor)) continue;
    links_.push_back({std::move(socket), 0});
    return send(Message::kHello, rank_, build_id);
  }
  stop(join("rank 0 didn't start within the deadline of ", deadline_.count(), " ms"));
}

// A rank that has gone is noticed by listening.
void Links::send(Message::Kind kind, uint32_t number, const std::string& text) {
  Message message = {kind, number, {}};
  text.copy(message.text, sizeof message.text - 1);
  for (const Link& link : links_) ::send(link.socket.descriptor, &message, sizeof message, MSG_NOSIGNAL);
  spoken_ = Clock::now();
  is_closed_ |= kind == Message::kClose;
}

void Links::listen(int timeout_ms) {
  if (failure_) throw *failure_;
  std::vector<pollfd> watched;
  for (const Link& link : links_) watched.push_back({is_closed_ ? -1 : link.socket.descriptor, POLLIN, 0});
  if (poll(watched.data(), watched.size(), timeout_ms) <= 0) return;
  for (Link& link : links_) receive(link);
}

void Links::receive(Link& link) {
  while (!is_closed_) {
    Message message;
    const ssize_t bytes = recv(link.socket.descriptor, &message, sizeof message, 0);
    if (bytes < 0 && errno == EAGAIN) return;
    // A connection reset arrives before the last message of the rank that caused it.
    if (bytes < 0 && (errno == EINTR || errno == ECONNRESET)) continue;
    if (bytes != sizeof message)
      stop(link.rank == kNoRank ? "a rank has ended while it started" : join("rank ", link.rank, " has ended"));
    message.text[sizeof message.text - 1] = 0;
    link.heard = Clock::now();
    if (message.kind == Message::kFailure) stop(message.text);
    if (message.kind == Message::kHello) link.rank = message.number;
    is_closed_ = message.kind == Message::kClose;
    if (message.kind != Message::kAlive && !is_closed_) link.waiting.push_back(message);
  }
}

void Links::keep_alive(int timeout_ms) {
  if (Clock::now() - spoken_ > deadline_ / 4) send(Message::kAlive);
  listen(timeout_ms);
}

uint32_t Links::late_rank() const {
  const auto late = std::find_if(links_.begin(), links_.end(), [](const Link& link) { return link.waiting.empty(); });
  return late == links_.end() ? kNoRank : late->rank;
}

std::optional<std::vector<Message>> Links::take() {
  if (late_rank() != kNoRank) return std::nullopt;
  std::vector<Message> messages;
  for (Link& link : links_) {
    messages.push_back(link.waiting.front());
    link.waiting.pop_front();
  }
  return messages;
}

std::vector<Message> Links::await(const char* purpose) {
  for (const auto start = Clock::now();; check_interruption()) {
    if (auto messages = take()) return *messages;
    keep_alive(kListenMs);
    for (const Link& link : links_) {
      if (link.waiting.empty() && has_passed(std::max(start, link.heard)))
        stop(join("rank ", link.rank, " was silent for the deadline of ", deadline_.count(), " ms, and didn't ",
                  purpose));
    }
  }
}

void Links::stop(const std::string& cause) {
  send(Message::kFailure, 0, cause);
  throw failure_.emplace(MPKC_RANK_FAILED, cause);
}

Error Links::report(const Error& error) {
  if (failure_) return *failure_;
  const std::string cause = join("rank ", rank_, " has failed: ", error.what());
  send(Message::kFailure, 0, cause);
  return failure_.emplace(MPKC_RANK_FAILED, cause);
}

}  // namespace mpkc
