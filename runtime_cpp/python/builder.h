// The builder runs nvcc, or the host compiler for the emulator, with a cache of object files.
#pragma once

#include <string>
#include <vector>

namespace mpkc {

struct BuildJob {
  std::string folder;                      // The commands run here, and the paths below may be relative to it.
  std::vector<std::string> compile, link;  // These commands lack their inputs and outputs.
  std::vector<std::string> sources, include_folders;
  std::string output;
  std::string cache;
  std::vector<std::string> compilers;    // These programs' versions affect the objects.
  std::vector<std::string> environment;  // These NAME=value pairs affect the objects too.
};

// An object's cache key covers the compilers' versions, the command, the environment, and the code, without comments,
// of its source and of the files that the source includes from the job's folders.
// Returns how many sources had to be compiled.
int build_library(const BuildJob& job);

}  // namespace mpkc
