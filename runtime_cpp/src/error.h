// Failures are exceptions inside the runtime, and become a status and a message at the C boundary.
#pragma once

#include <sstream>

#include "mpkc.hpp"

namespace mpkc {

template <class... Parts>
std::string join(const Parts&... parts) {
  std::ostringstream text;
  (text << ... << parts);
  return text.str();
}

template <class... Parts>
[[noreturn]] void fail(mpkc_status status, const Parts&... parts) {
  throw Error(status, join(parts...));
}

// The caller can end a wait through this.
class Interruption {
 public:
  explicit Interruption(const mpkc_options& options)
      : ask_(options.interrupted), context_(options.interrupted_context) {}
  void check() const {
    if (ask_ && ask_(context_)) fail(MPKC_INTERRUPTED, "the call was interrupted");
  }

 private:
  int (*const ask_)(void*);
  void* const context_;
};

}  // namespace mpkc
