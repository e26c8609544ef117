// A model's shared library, loaded at run time.
#pragma once

#include <string>

#include "mpkc.h"

namespace mpkc {

// It is never unloaded: the CUDA runtime inside it registers handlers that run at exit.
struct Library {
  explicit Library(const std::string& path);

  decltype(&mpkc_create) create;
  decltype(&mpkc_destroy) destroy;
  decltype(&mpkc_describe) describe;
  decltype(&mpkc_describe_port) describe_port;
  decltype(&mpkc_run) run;
  decltype(&mpkc_submit) submit;
  decltype(&mpkc_advance) advance;
  decltype(&mpkc_poll) poll;
  decltype(&mpkc_cancel) cancel;

  // A library of format 1 has none of these.
  decltype(&mpkc_wait) wait = nullptr;
  decltype(&mpkc_get_statistics) get_statistics = nullptr;
  decltype(&mpkc_sequence_open) sequence_open = nullptr;
  decltype(&mpkc_sequence_append) sequence_append = nullptr;
  decltype(&mpkc_sequence_tokens) sequence_tokens = nullptr;
  decltype(&mpkc_sequence_truncate) sequence_truncate = nullptr;
  decltype(&mpkc_sequence_close) sequence_close = nullptr;

  // Nor has one of format 2 these.
  decltype(&mpkc_describe_shape) describe_shape = nullptr;
  decltype(&mpkc_enqueue) enqueue = nullptr;
  decltype(&mpkc_read_buffer) read_buffer = nullptr;

  // Nor has one of format 3 these.
  decltype(&mpkc_follow) follow = nullptr;
  decltype(&mpkc_trace_step) trace_step = nullptr;
  decltype(&mpkc_read_trace) read_trace = nullptr;
};

}  // namespace mpkc
