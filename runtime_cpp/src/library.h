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
};

}  // namespace mpkc
