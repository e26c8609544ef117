#include "src/graph/tensor.h"

#include <cstring>

#include "src/error.h"
#include "src/platform/platform.h"

namespace mpkc {
namespace {

// DLPack defines these numbers.
constexpr int kCpu = 1, kPinnedHost = 3;
constexpr int kInt = 0, kFloat = 2, kBfloat = 4, kBool = 6;

}  // namespace

std::string to_string(const Shape& shape) {
  std::string text;
  for (int64_t extent : shape) text += join(text.empty() ? "" : ", ", extent);
  return "[" + text + "]";
}

Tensor::Tensor(const mpkc_named_tensor& named) : code(named.tensor.dtype.code), bits(named.tensor.dtype.bits) {
  const mpkc_tensor& tensor = named.tensor;
  if (!named.name) fail(MPKC_INVALID_ARGUMENT, "a tensor has no name");
  name = named.name;
  if (tensor.ndim < 0 || (tensor.ndim && !tensor.shape) || tensor.dtype.lanes != 1 || bits < 8) {
    fail(MPKC_INVALID_ARGUMENT, "'", name, "' has no valid shape or element type");
  }
  shape.assign(tensor.shape, tensor.shape + tensor.ndim);
  bool contiguous = true;
  for (int axis = tensor.ndim - 1; axis >= 0; --axis) {
    contiguous &= !tensor.strides || shape[axis] == 1 || uint64_t(tensor.strides[axis]) == size;
    if (shape[axis] < 0 || __builtin_mul_overflow(size, shape[axis], &size) || size >> 48) {
      fail(MPKC_INVALID_ARGUMENT, "'", name, "' has the impossible shape ", to_string(shape));
    }
  }
  if (size && !contiguous) fail(MPKC_INVALID_ARGUMENT, "'", name, "' is not contiguous; pass a contiguous copy");
  bytes = size * (bits / 8);
  data = static_cast<char*>(tensor.data) + tensor.byte_offset;
  if (size && (!tensor.data || reinterpret_cast<uintptr_t>(data) % (bits / 8))) {
    fail(MPKC_INVALID_ARGUMENT, "the data of '", name, "' is null or not aligned to its elements");
  }
  const int device = tensor.device.device_type;
  local = platform::is_local(device, tensor.device.device_id);
  if (!local && device != kCpu && device != kPinnedHost) {
    fail(MPKC_INVALID_ARGUMENT, "'", name, "' is neither on the host nor on the model's device");
  }
}

Element Tensor::element() const {
  if (code == kBfloat && bits == 16) return Element::kBf16;
  if (code == kFloat && bits == 16) return Element::kFp16;
  if (code == kFloat && bits == 32) return Element::kFp32;
  fail(MPKC_INVALID_ARGUMENT, "'", name, "' must be float32, float16 or bfloat16");
}

Element Tensor::integer_element() const {
  if (code != kInt || (bits != 32 && bits != 64)) fail(MPKC_INVALID_ARGUMENT, "'", name, "' must be int32 or int64");
  return bits == 32 ? Element::kInt32 : Element::kInt64;
}

bool Tensor::is_bool() const { return code == kBool && bits == 8; }

std::vector<int64_t> Tensor::integers(void* stream) const {
  const bool is_short = integer_element() == Element::kInt32;
  const auto read = [&](auto values) {
    local ? platform::download(values.data(), data, bytes, stream) : void(std::memcpy(values.data(), data, bytes));
    return std::vector<int64_t>(values.begin(), values.end());
  };
  return is_short ? read(std::vector<int32_t>(size)) : read(std::vector<int64_t>(size));
}

}  // namespace mpkc
