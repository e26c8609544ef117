// This file runs the kernel's packing and decoding on the host, to tell the compiler what a matrix would gain.
#pragma once

#include <pybind11/numpy.h>

#include <cstring>
#include <vector>

#include "device/formats/packed.h"

namespace mpkc {

// Takes the bits of a bf16 matrix. Returns what they decode to, and the escapes of each unit.
inline pybind11::tuple pack_and_decode(const pybind11::array_t<uint16_t, pybind11::array::c_style>& matrix) {
  const auto given = matrix.unchecked<2>();
  const int rows = given.shape(0), depth = given.shape(1), units = ceil_div(depth, kUnitColumns);
  pybind11::array_t<uint16_t> decoded({rows, depth});
  pybind11::array_t<int32_t> escapes({ceil_div(rows, kGroupRows), units});
  for (int first = 0; first < rows; first += kGroupRows) {
    std::vector<uint16_t> group(units * kUnitColumns * kGroupRows);
    const auto for_each_weight = [&](auto visit) {
      for (int row = first; row < std::min(first + kGroupRows, rows); ++row) {
        for (int column = 0; column < depth; ++column)
          visit(group[fragment_offset(row - first, column, depth)], row, column);
      }
    };
    for_each_weight([&](uint16_t& weight, int row, int column) { weight = given(row, column); });
    for (int number = 0; number < units; ++number) {
      const UnitPacker packer(group.data(), depth, number);
      PackedUnit unit;
      Spill spill;
      packer.write(unit, &spill, 0);
      escapes.mutable_at(first / kGroupRows, number) = packer.escapes;
      for (int lane = 0; lane < 32; ++lane) {
        Words4 blocks[kUnitBlocks];
        unpack_unit(unit, lane, {&spill, 0}, blocks);
        for (int b = 0; b < kUnitBlocks; ++b)
          std::memcpy(&group[((number * kUnitBlocks + b) * 32 + lane) * 8], &blocks[b], 16);
      }
    }
    for_each_weight([&](uint16_t weight, int row, int column) { *decoded.mutable_data(row, column) = weight; });
  }
  return pybind11::make_tuple(decoded, escapes);
}

}  // namespace mpkc
