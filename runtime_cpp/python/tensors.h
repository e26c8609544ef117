// This file converts Python's tensors to those of the C API.
#pragma once

#include <pybind11/numpy.h>

#include <deque>

#include "src/error.h"

namespace py = pybind11;

namespace mpkc {

// Takes a dict of DLPack capsules or NumPy arrays, which must outlive it. NumPy can't export bfloat16 or read-only
// arrays through DLPack.
class Tensors {
 public:
  explicit Tensors(const py::dict& values) {
    for (const auto& [name, value] : values) {
      const bool is_array = py::isinstance<py::array>(value);
      list.push_back({names_.emplace_back(name.cast<std::string>()).c_str(),
                      is_array ? from_array(value.cast<py::array>()) : from_capsule(value)});
    }
  }

  // A description is a name, DLPack's code and bits, and a shape. Such tensors have no addresses yet.
  using Description = std::tuple<std::string, uint8_t, uint8_t, std::vector<int64_t>>;
  Tensors(const std::vector<Description>& described, int32_t device_type, int32_t device) {
    for (const auto& [name, code, bits, sizes] : described) {
      std::vector<int64_t>& shape = shapes_.emplace_back(sizes);
      list.push_back(
          {names_.emplace_back(name).c_str(),
           {nullptr, {device_type, device}, int32_t(shape.size()), {code, bits, 1}, shape.data(), nullptr, 0}});
    }
  }

  static mpkc_tensor from_capsule(py::handle capsule) {
    void* managed = PyCapsule_GetPointer(capsule.ptr(), "dltensor");
    if (!managed) throw py::error_already_set();
    return *static_cast<mpkc_tensor*>(managed);
  }

  std::vector<mpkc_named_tensor> list;

 private:
  mpkc_tensor from_array(const py::array& array) {
    if (!(array.flags() & py::array::c_style)) fail(MPKC_INVALID_ARGUMENT, "'", names_.back(), "' is not contiguous");
    // dtype.name would run Python code, in which an exiting interpreter could end this thread.
    const bool is_bfloat16 = array.dtype().attr("type").attr("__name__").cast<std::string>() == "bfloat16";
    const char kind = array.dtype().kind();
    constexpr uint8_t kOpaque = 3;
    const uint8_t code = is_bfloat16 ? 4 : kind == 'b' ? 6 : kind == 'f' ? 2 : kind == 'i' ? 0 : kOpaque;
    std::vector<int64_t>& shape = shapes_.emplace_back(array.shape(), array.shape() + array.ndim());
    return {const_cast<void*>(array.data()),
            {1, 0},
            int32_t(array.ndim()),
            {code, uint8_t(array.itemsize() * 8), 1},
            shape.data(),
            nullptr,
            0};
  }

  std::deque<std::string> names_;
  std::deque<std::vector<int64_t>> shapes_;
};

}  // namespace mpkc
