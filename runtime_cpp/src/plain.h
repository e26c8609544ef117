// Runs a graph that maps rows to rows, with no state.
#pragma once

#include "src/session.h"

namespace mpkc {

void run_plain(Session& session, const std::vector<Tensor>& tensors, platform::Stream stream);

}  // namespace mpkc
