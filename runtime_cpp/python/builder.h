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
  std::vector<std::string> compilers;    // every program whose version affects the objects
  std::vector<std::string> environment;  // NAME=value of each variable that affects them
};

// An object's cache key covers the compilers' versions, the command, the environment, and the code, without comments,
// of its source and of the files that the source includes from the job's folders.
// Returns how many sources had to be compiled.
int build_library(const BuildJob& job);

}  // namespace mpkc
