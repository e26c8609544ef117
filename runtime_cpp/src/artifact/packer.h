// The packer packs matrices at load, and owns the pool of their spills.
#pragma once

#include <vector>

#include "abi/blob_format.h"
#include "src/platform/platform.h"

namespace mpkc {

// This is a packed buffer's plain form, in which it is assembled.
inline uint64_t plain_bytes(const format::Buffer& buffer) {
  return buffer.bytes / group_bytes(buffer.columns, true) * group_bytes(buffer.columns, false);
}

class Packer {
 public:
  void pack(const format::Buffer& buffer, const void* plain, void* target) {
    if (!pool_) {
      count_ = platform::allocate(4);
      grow(1);
    }
    const uint64_t units = buffer.bytes / group_bytes(buffer.columns, true) * ceil_div(buffer.columns, kUnitColumns);
    for (uint32_t count;; grow(count + count / 4)) {
      platform::upload(count_.get(), &used_, 4, nullptr);
      platform::run(PackJob{static_cast<const uint16_t*>(plain), buffer.columns, units,
                            static_cast<PackedUnit*>(target), spills(), reinterpret_cast<uint32_t*>(count_.get())});
      platform::download(&count, count_.get(), 4, nullptr);
      if (count <= capacity_) return void(used_ = count);
    }
  }

  Spills spills() const { return {reinterpret_cast<Spill*>(pool_.get()), capacity_ - 1}; }
  uint64_t bytes() const { return uint64_t(capacity_) * sizeof(Spill); }

 private:
  void grow(uint32_t capacity) {
    std::vector<Spill> kept(used_);
    if (used_) platform::download(kept.data(), pool_.get(), used_ * sizeof(Spill), nullptr);
    pool_.reset();
    capacity_ = capacity;
    pool_ = platform::allocate(bytes());
    if (used_) platform::upload(pool_.get(), kept.data(), used_ * sizeof(Spill), nullptr);
  }

  platform::Memory pool_, count_;
  uint32_t capacity_ = 0, used_ = 0;
};

}  // namespace mpkc
