// Runs nvcc, or the host compiler for the emulator, with a cache of object files.
#pragma once

#include <string>
#include <vector>

namespace mpkc {

struct BuildJob {
  std::string folder;                      // where the commands run; the paths below may be relative to it
  std::vector<std::string> compile, link;  // commands without their inputs and outputs
  std::vector<std::string> sources, include_folders;
  std::string output;
  std::string cache;
};

// An object is keyed by the compiler's version, the command, its source and all files in the include folders.
// Returns how many sources had to be compiled.
int build_library(const BuildJob& job);

}  // namespace mpkc
