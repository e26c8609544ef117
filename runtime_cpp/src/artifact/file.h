// This class reads a file of an artifact at given offsets.
#pragma once

#include <fcntl.h>
#include <sys/stat.h>
#include <unistd.h>

#include <cerrno>
#include <cstring>

#include "src/error.h"

namespace mpkc {

class File {
 public:
  // Opening a pipe would wait for its writer.
  explicit File(const std::string& path)
      : path(path), descriptor_(open(path.c_str(), O_RDONLY | O_CLOEXEC | O_NONBLOCK)) {
    if (descriptor_ < 0) fail(MPKC_BAD_ARTIFACT, "can't open ", path, ": ", std::strerror(errno));
    if (is_lfs_pointer()) {
      close(descriptor_);
      fail(MPKC_BAD_ARTIFACT, path, " is a Git LFS pointer; `git lfs pull` fetches the file");
    }
  }
  File(const File&) = delete;
  ~File() { close(descriptor_); }

  uint64_t size() const {
    struct stat status;
    if (fstat(descriptor_, &status) || !S_ISREG(status.st_mode)) fail(MPKC_BAD_ARTIFACT, path, " is not a file");
    return status.st_size;
  }

  void read(void* to, uint64_t offset, size_t bytes) const {
    for (size_t done = 0; done < bytes;) {
      const ssize_t got = pread(descriptor_, static_cast<char*>(to) + done, bytes - done, offset + done);
      if (got == 0) fail(MPKC_BAD_ARTIFACT, path, " is cut short; copy it or compile the model again");
      if (got < 0 && errno != EINTR) fail(MPKC_BAD_ARTIFACT, "can't read ", path, ": ", std::strerror(errno));
      if (got > 0) done += got;
    }
  }

  const std::string path;

 private:
  bool is_lfs_pointer() const {
    constexpr char kStart[] = "version https://git-lfs";
    char start[sizeof kStart] = {};
    return pread(descriptor_, start, sizeof start - 1, 0) > 0 && !std::strcmp(start, kStart);
  }

  const int descriptor_;
};

}  // namespace mpkc
