// Moves one piece of a weight into the order in which tasks read it. Runs once, at load.
#pragma once

#include "device/element.cuh"
#include "device/layout.h"

namespace mpkc {

struct PackJob {
  // A rectangle of the weight, as the weight is stored.
  uint32_t row, rows, column, columns;
  uint32_t weight_columns;
  const void* source;  // the rectangle's first row, whole; null to fill at random
  Element source_element;
  uint64_t seed;
  float mean, deviation;

  void* target;
  Element target_element;
  bool transposed, fragments;
  uint32_t first_row;  // of the weight, that is the target's first column if it is transposed
  uint32_t start, destination, step, target_columns;

  MPKC_ANYWHERE uint64_t size() const { return uint64_t(rows) * columns; }

  MPKC_DEVICE void move(uint64_t item) const {
    const uint32_t r = row + item / columns, c = column + item % columns;
    const float value = source ? read_element(source, source_element, uint64_t(r - row) * weight_columns + c)
                               : mean + deviation * bell(uint64_t(r) * weight_columns + c);
    const uint32_t to_row = destination + ((transposed ? c : r) - start) * step,
                   to_column = transposed ? r - first_row : c - column;
    const uint64_t to =
        fragments ? fragment_offset(to_row, to_column, target_columns) : uint64_t(to_row) * target_columns + to_column;
    write_element(target, target_element, to, value);
  }

 private:
  // The sum of four uniform numbers from a hash, scaled to unit variance.
  MPKC_DEVICE float bell(uint64_t index) const {
    uint64_t hash = ((seed << 40) + index + 1) * 0x9E3779B97F4A7C15ull;
    hash = (hash ^ hash >> 30) * 0xBF58476D1CE4E5B9ull;
    hash = (hash ^ hash >> 27) * 0x94D049BB133111EBull;
    hash ^= hash >> 31;
    const int sum = (hash & 0xFFFF) + (hash >> 16 & 0xFFFF) + (hash >> 32 & 0xFFFF) + (hash >> 48);
    return (sum - 2 * 0xFFFF) * (1.7320508f / 0x10000);
  }
};

}  // namespace mpkc
