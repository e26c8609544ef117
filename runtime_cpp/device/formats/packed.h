// The packed format stores bf16 matrices losslessly in 12 bits a weight.
//
// A unit is 8 rows by 128 columns, which are four blocks of layout.h. A weight keeps its low byte and its sign. Its
// other seven bits are nearly always one of eight neighbouring values, the unit's window, so three bits tell which. Any
// other weight is an escape: the three bits are its lowest, and the other four are in a list at the unit's end. A unit
// with too many for the list spills: all its weights are escapes, whose four bits lie in a pool.
#pragma once

#include "abi/layout.h"

namespace mpkc {

constexpr int kUnitBlocks = 4, kUnitColumns = kUnitBlocks * kBlockColumns;

// Two nibbles share a byte. Those of a block's last four weights are rotated by four bits.
struct alignas(16) Spill {
  Words4 lanes[32];  // These are bits 3 to 6 of the high bytes, with a word for each block.
};
struct alignas(16) PackedUnit {
  static constexpr int kMaxEscapes = 7, kSpilled = 8;

  Words4 lows[2][32];
  Words4 nibbles[32];  // Each block has one word.
  uint16_t head;       // The low byte is the window's first value. The high byte is the number of escapes, or kSpilled.
  // From bit 0, an entry holds the weight's index among its lane's 32, the lane, and the weight's four bits. A unit
  // that spills has the two halves of its spill's index here instead.
  uint16_t escapes[kMaxEscapes];
};
static_assert(sizeof(PackedUnit) == 1552);

struct Spills {
  Spill* pool;
  uint32_t last;  // This is the last index that may be read.
};

MPKC_ANYWHERE constexpr uint64_t group_bytes(int depth, bool packed) {
  return packed ? ceil_div(depth, kUnitColumns) * sizeof(PackedUnit)
                : uint64_t(ceil_div(depth, kBlockColumns)) * kBlockBytes;
}

// Joins bytes 2 kPair and 2 kPair + 1 of `lows` and `highs` into two weights.
template <int kPair>
MPKC_ANYWHERE uint32_t join_bytes(uint32_t lows, uint32_t highs) {
#ifdef __CUDA_ARCH__
  return __byte_perm(lows, highs, kPair ? 0x7362 : 0x5140);
#else
  lows >>= 16 * kPair, highs >>= 16 * kPair;
  return (lows & 0xFF) | (highs & 0xFF) << 8 | (lows & 0xFF00) << 8 | (highs & 0xFF00) << 16;
#endif
}

// Decodes a lane's fragments of a unit. It is safe on any bytes, which a worker that has halted may find.
MPKC_ANYWHERE void unpack_unit(const PackedUnit& unit, int lane, const Spills& spills, Words4 (&blocks)[kUnitBlocks]) {
  const uint32_t head = unit.head, first = head & 0xFF;
  const Words4 front = unit.lows[0][lane], back = unit.lows[1][lane];
  const uint32_t lows[] = {front.x, front.y, front.z, front.w, back.x, back.y, back.z, back.w};
  uint32_t highs[8];
  const auto add = [&](Words4 nibbles, uint32_t mask) {
    const uint32_t words[] = {nibbles.x, nibbles.y, nibbles.z, nibbles.w};
    MPKC_UNROLL
    for (int i = 0; i < 8; ++i) highs[i] += (i % 2 ? words[i / 2] >> 4 | words[i / 2] << 28 : words[i / 2]) & mask;
  };
  MPKC_UNROLL
  for (uint32_t& high : highs) high = first * 0x01010101u;
  add(unit.nibbles[lane], 0x87878787u);

  if (head > 0xFF) {
    if (head >> 8 >= PackedUnit::kSpilled) {
      const uint32_t index = unit.escapes[1] | uint32_t(unit.escapes[2]) << 16;
      add(spills.pool[index < spills.last ? index : spills.last].lanes[lane], 0x78787878u);
    }
    MPKC_NO_UNROLL
    for (uint32_t left = head >> 8 & PackedUnit::kMaxEscapes; left; --left) {
      const uint32_t escape = unit.escapes[left - 1], word = (escape >> 2 & 0xFF) - lane * 8;
      const uint32_t change = ((escape >> 10 << 3) - first) << escape % 4 * 8;
      MPKC_UNROLL
      for (uint32_t i = 0; i < 8; ++i) highs[i] += word == i ? change : 0;
    }
  }
  MPKC_UNROLL
  for (int b = 0; b < kUnitBlocks; ++b) {
    blocks[b] = {join_bytes<0>(lows[2 * b], highs[2 * b]), join_bytes<1>(lows[2 * b], highs[2 * b]),
                 join_bytes<0>(lows[2 * b + 1], highs[2 * b + 1]), join_bytes<1>(lows[2 * b + 1], highs[2 * b + 1])};
  }
}

// Packs one unit of a matrix in fragment order. Columns past K become anything finite.
class UnitPacker {
 public:
  MPKC_ANYWHERE UnitPacker(const uint16_t* matrix, uint32_t depth, uint64_t number) {
    const uint32_t units = ceil_div(depth, kUnitColumns), column = number % units * kUnitColumns;
    weights_ = matrix + fragment_offset(number / units * kGroupRows, column, depth);
    columns_ = depth - column;
    uint16_t counts[128] = {};
    for (int lane = 0; lane < 32; ++lane) {
      for (int place = 0; place < 32; ++place) {
        if (exists(lane, place)) {
          ++counts[at(lane, place) >> 8 & 0x7F];
          ++escapes;
        }
      }
    }
    int best = 0;
    for (int last = 0, inside = 0; last < 128; ++last) {
      inside += counts[last] - (last >= 8 ? counts[last - 8] : 0);
      if (inside > best) {
        best = inside;
        first_ = last < 7 ? 0 : last - 7;
      }
    }
    escapes -= best;
    if (spills()) first_ = 0;
  }

  MPKC_ANYWHERE bool spills() const { return escapes > PackedUnit::kMaxEscapes; }

  // If the unit spills, `spill` is entry `index` of the pool.
  MPKC_ANYWHERE void write(PackedUnit& unit, Spill* spill, uint32_t index) const {
    uint16_t list[PackedUnit::kMaxEscapes] = {};
    int listed = 0;
    for (int lane = 0; lane < 32; ++lane) {
      uint32_t lows[8] = {}, nibbles[4] = {}, uppers[4] = {};
      MPKC_UNROLL
      for (int place = 0; place < 32; ++place) {
        if (!exists(lane, place)) continue;
        const uint32_t bits = at(lane, place), high = bits >> 8 & 0x7F, shift = place % 4 * 8;
        const bool inside = high - first_ < 8;
        const auto placed = [&](uint32_t byte) {
          return place % 8 < 4 ? byte << shift : byte << shift << 4 | byte << shift >> 28;
        };
        lows[place / 4] |= (bits & 0xFF) << shift;
        nibbles[place / 8] |= placed((bits >> 8 & 0x80) | (inside ? high - first_ : high % 8));
        uppers[place / 8] |= placed(high & 0x78);
        if (!inside && !spills()) list[listed++] = place | lane << 5 | high >> 3 << 10;
      }
      unit.lows[0][lane] = {lows[0], lows[1], lows[2], lows[3]};
      unit.lows[1][lane] = {lows[4], lows[5], lows[6], lows[7]};
      unit.nibbles[lane] = {nibbles[0], nibbles[1], nibbles[2], nibbles[3]};
      if (spills()) spill->lanes[lane] = {uppers[0], uppers[1], uppers[2], uppers[3]};
    }
    if (spills()) {
      list[1] = index;
      list[2] = index >> 16;
    }
    unit.head = first_ | (spills() ? PackedUnit::kSpilled : escapes) << 8;
    for (int i = 0; i < PackedUnit::kMaxEscapes; ++i) unit.escapes[i] = list[i];
  }

  int escapes = 0;

 private:
  MPKC_ANYWHERE bool exists(int lane, int place) const {
    return uint32_t(place / 2 * 8 + lane % 4 * 2 + place % 2) < columns_;
  }
  MPKC_ANYWHERE uint16_t at(int lane, int place) const { return weights_[place / 8 * 256 + lane * 8 + place % 8]; }

  const uint16_t* weights_;
  uint32_t columns_, first_ = 0;
};

}  // namespace mpkc
