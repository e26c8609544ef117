// These functions access a tensor whose element type is known only at run time.
#pragma once

#include "abi/launch.h"
#include "device/arch/ptx.cuh"

namespace mpkc {

MPKC_DEVICE float read_element(const void* data, Element element, uint64_t index) {
  if (element == Element::kFp32) return static_cast<const float*>(data)[index];
  const uint16_t bits = static_cast<const uint16_t*>(data)[index];
  return element == Element::kFp16 ? ptx::to_float(Fp16{}, bits) : ptx::to_float(Bf16{}, bits);
}

MPKC_DEVICE void write_element(void* data, Element element, uint64_t index, float value) {
  if (element == Element::kFp32) {
    static_cast<float*>(data)[index] = value;
  } else {
    static_cast<uint16_t*>(data)[index] =
        element == Element::kFp16 ? ptx::from_float(Fp16{}, value) : ptx::from_float(Bf16{}, value);
  }
}

}  // namespace mpkc
