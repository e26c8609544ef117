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

}  // namespace mpkc
