// A Tensor is a caller's tensor that has been checked.
#pragma once

#include <string>
#include <vector>

#include "abi/launch.h"
#include "mpkc.h"

namespace mpkc {

using Shape = std::vector<int64_t>;
std::string to_string(const Shape& shape);

constexpr uint64_t bytes_of(Element element) { return element == Element::kFp32 ? 4 : 2; }

struct Tensor {
  // Throws unless the tensor is contiguous, aligned, and on the host or the model's device.
  explicit Tensor(const mpkc_named_tensor& named);

  // Each throws if the tensor is of another kind.
  Element element() const;
  Element integer_element() const;
  std::vector<int64_t> integers(void* stream) const;
  bool is_bool() const;
  bool is_aligned() const { return reinterpret_cast<uintptr_t>(data) % 16 == 0; }

  std::string name;
  char* data;
  Shape shape;
  uint64_t size = 1, bytes;
  bool local;  // Tasks can address its memory.
  int code, bits;
};

}  // namespace mpkc
