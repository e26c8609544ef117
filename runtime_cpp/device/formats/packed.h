// The packed format stores bf16 matrices losslessly in 12 bits a weight.
//
// A unit is 8 rows by 128 columns, which are four blocks of layout.h. A weight keeps its low byte and its sign. Its
// other seven bits are nearly always one of eight neighbouring values, the unit's window, so three bits tell which. Any
// other weight is an escape: the three bits are its lowest, and the other four are in a list at the unit's end. A unit
// with too many for the list spills: all its weights are escapes, whose four bits lie in a pool.
#pragma once

#include "abi/layout.h"

namespace mpkc {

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

// The compiler would take three instructions for this.
MPKC_ANYWHERE void add_if_equal(uint32_t& sum, uint32_t term, uint32_t a, uint32_t b) {
#ifdef __CUDA_ARCH__
  asm("{ .reg .pred p; setp.eq.u32 p, %2, %3; @p add.u32 %0, %0, %1; }" : "+r"(sum) : "r"(term), "r"(a), "r"(b));
#else
  if (a == b) sum += term;
#endif
}

// Decodes a lane's fragments of a unit. It is safe on any bytes, which a worker that has halted may find. The steps are
// apart so that the reads of several units can be under way together.
class UnitUnpacker {
 public:
  MPKC_ANYWHERE void read(const PackedUnit& unit, int lane) {
    start_ = *reinterpret_cast<const uint32_t*>(&unit.head);
    lows_[0] = unit.lows[0][lane];
    lows_[1] = unit.lows[1][lane];
    MPKC_UNROLL
    for (uint32_t& word : highs_) word = window() * 0x01010101u;
    add_nibbles(unit.nibbles[lane], 0x87878787u);
  }

  // About one unit in five has an escape, and one in forty has several. The first came with the head. A kernel has this
  // code some hundred times, so each special case in it adds seconds to every compile.
  MPKC_ANYWHERE void add_escapes(const PackedUnit& unit, int lane, const Spills& spills) {
    if (__builtin_expect(!(start_ & 0xFF00), 1)) return;
    uint32_t count = start_ >> 8 & 0xFF;
    if (__builtin_expect(count >= PackedUnit::kSpilled, 0)) {
      const uint32_t index = unit.escapes[1] | uint32_t(unit.escapes[2]) << 16;
      return add_nibbles(spills.pool[index < spills.last ? index : spills.last].lanes[lane], 0x78787878u);
    }
    // The loop ends by a moving bit, because ptxas 13.0 would copy the first turn out of one that ends by its count.
    uint32_t escape = start_ >> 16, bit = 1u << count;
    MPKC_NO_UNROLL
    do {
      add_escape(escape, lane);
      escape = unit.escapes[--count];
      bit >>= 1;
    } while (bit > 1);
  }

  MPKC_ANYWHERE Words4 block(int index) const {
    const Words4 lows = lows_[index / 2];
    const uint32_t first = index % 2 ? lows.z : lows.x, second = index % 2 ? lows.w : lows.y;
    return {join_bytes<0>(first, highs_[2 * index]), join_bytes<1>(first, highs_[2 * index]),
            join_bytes<0>(second, highs_[2 * index + 1]), join_bytes<1>(second, highs_[2 * index + 1])};
  }

 private:
  MPKC_ANYWHERE uint32_t window() const { return start_ & 0xFF; }

  MPKC_ANYWHERE void add_nibbles(Words4 nibbles, uint32_t mask) {
    const uint32_t words[] = {nibbles.x, nibbles.y, nibbles.z, nibbles.w};
    MPKC_UNROLL
    for (int i = 0; i < 2 * kUnitBlocks; ++i) {
      const uint32_t word = words[i / 2];
      highs_[i] += (i % 2 ? word >> 4 | word << 28 : word) & mask;
    }
  }

  MPKC_ANYWHERE void add_escape(uint32_t escape, int lane) {
    const uint32_t word = (escape >> 2 & 0xFF) - lane * 8;
    const uint32_t change = ((escape >> 10 << 3) - window()) << escape % 4 * 8;
    MPKC_UNROLL
    for (uint32_t i = 0; i < 2 * kUnitBlocks; ++i) add_if_equal(highs_[i], change, word, i);
  }

  uint32_t start_;  // This is the unit's head and its first escape.
  Words4 lows_[2];
  uint32_t highs_[2 * kUnitBlocks];
};

MPKC_ANYWHERE void unpack_unit(const PackedUnit& unit, int lane, const Spills& spills, Words4 (&blocks)[kUnitBlocks]) {
  UnitUnpacker unpacker;
  unpacker.read(unit, lane);
  unpacker.add_escapes(unit, lane, spills);
  MPKC_UNROLL
  for (int b = 0; b < kUnitBlocks; ++b) blocks[b] = unpacker.block(b);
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
