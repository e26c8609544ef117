// Requests lie in mapped host memory, and the host reads and writes them through this file while the kernel runs.
#pragma once

#include <map>
#include <vector>

#include "abi/serving.h"
#include "src/platform/platform.h"

namespace mpkc {

template <class T>
T acquire(const T& field) {
  T value;
  __atomic_load(&field, &value, __ATOMIC_ACQUIRE);
  return value;
}
template <class T>
void publish(T& field, T value) {
  __atomic_store(&field, &value, __ATOMIC_RELEASE);
}

inline int32_t* tokens_of(Record& record) { return reinterpret_cast<int32_t*>(&record + 1); }

// Freeing mapped memory waits for the device, so records are reused instead.
class RecordPool {
 public:
  Record* take(const Record& contents) {
    const uint64_t bytes = size_for(contents);
    std::vector<char*>& free = free_[bytes];
    if (free.empty()) {
      const uint64_t slab_bytes = std::max(bytes, kSlabBytes);
      char* const slab = slabs_.emplace_back(platform::allocate_mapped(slab_bytes)).get();
      for (uint64_t at = 0; at < slab_bytes; at += bytes) free.push_back(slab + at);
    }
    Record* record = new (free.back()) Record(contents);
    free.pop_back();
    return record;
  }

  void give_back(Record* record) { free_[size_for(*record)].push_back(reinterpret_cast<char*>(record)); }

 private:
  static constexpr uint64_t kSlabBytes = 1 << 20;

  static uint64_t size_for(const Record& record) {
    uint64_t bytes = 1024;
    while (bytes < sizeof(Record) + uint64_t(record.limit) * 4) bytes *= 2;
    return bytes;
  }

  std::vector<platform::MappedMemory> slabs_;
  std::map<uint64_t, std::vector<char*>> free_;
};

}  // namespace mpkc
