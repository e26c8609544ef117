// These jobs bring weights into the form in which tasks read them. They run once, at load.
#pragma once

#include "device/element.cuh"
#include "device/formats/packed.h"

namespace mpkc {

// Moves one piece of a weight.
struct PlaceJob {
  // The job covers this rectangle of the weight, as the weight is stored.
  uint32_t row, rows, column, columns;
  uint32_t weight_columns;
  const void* source;  // This points to the start of the rectangle's first row, or is null to fill at random.
  Element source_element;
  uint64_t seed;
  float mean, deviation;

  void* target;
  Element target_element;
  bool transposed, fragments;
  uint32_t first_row;  // If the weight is transposed, this row of it is the target's first column.
  uint32_t start, destination, step, target_columns;

  MPKC_ANYWHERE uint64_t size() const { return uint64_t(rows) * columns; }

  MPKC_DEVICE void run(uint64_t item) const {
    const uint32_t r = row + item / columns, c = column + item % columns;
    const float value = source ? read_element(source, source_element, uint64_t(r - row) * weight_columns + c)
                               : mean + deviation * unit_normal(uint64_t(r) * weight_columns + c);
    const uint32_t to_row = destination + ((transposed ? c : r) - start) * step,
                   to_column = transposed ? r - first_row : c - column;
    const uint64_t to =
        fragments ? fragment_offset(to_row, to_column, target_columns) : uint64_t(to_row) * target_columns + to_column;
    write_element(target, target_element, to, value);
  }

 private:
  // Returns the sum of four uniform numbers from a hash, scaled to unit variance. One result in 4,096 is zero, so that
  // packing meets as many escapes as in trained weights.
  MPKC_DEVICE float unit_normal(uint64_t index) const {
    uint64_t hash = ((seed << 40) + index + 1) * 0x9E3779B97F4A7C15ull;
    hash = (hash ^ hash >> 30) * 0xBF58476D1CE4E5B9ull;
    hash = (hash ^ hash >> 27) * 0x94D049BB133111EBull;
    hash ^= hash >> 31;
    if (hash * 0x9E3779B97F4A7C15ull >> 52 == 0) return 0;
    const int sum = (hash & 0xFFFF) + (hash >> 16 & 0xFFFF) + (hash >> 32 & 0xFFFF) + (hash >> 48);
    return (sum - 2 * 0xFFFF) * (1.7320508f / 0x10000);
  }
};

// Packs a whole matrix. A unit that finds the pool full is only counted.
struct PackJob {
  const uint16_t* matrix;
  uint32_t depth;
  uint64_t units;
  PackedUnit* target;
  Spills spills;
  uint32_t* spill_count;

  MPKC_ANYWHERE uint64_t size() const { return units; }

  MPKC_DEVICE void run(uint64_t number) const {
    const UnitPacker packer(matrix, depth, number);
    const uint32_t index = packer.spills() ? ptx::take_number(spill_count) : 0;
    if (index <= spills.last) packer.write(target[number], spills.pool + index, index);
  }
};

}  // namespace mpkc
