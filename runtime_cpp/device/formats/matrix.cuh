// This file defines the weight formats. A task reaches a matrix [N, K] only through `WeightMatrix<Op, K>`.
//
// A group is 8 rows of the matrix, and a unit is 128 columns of a group. In a decode step, a stage of the ring holds a
// chunk, which is one unit for each compute warp. Every format provides what a decode linear needs:
//   kInterleavedRows  how many rows of one matrix come before those of the other, in a gated linear;
//   groups_of         the number of groups in a tile;
//   load_tile         has the loader fill the stages of a tile;
//   decode_chunk      turns the warp's unit of a stage into mma fragments, unless the format is quantised;
//   store_input       stores a lane's four columns of the input in the order that those fragments need.
// The formats in fragment order (see abi/layout.h) also serve prefill steps, MoE tasks and embeddings. They provide:
//   kUnitBytes        the size of a unit;
//   UnitPair          reads two units in shared memory, and then gives the fragments of any block;
//   decode_global     gives the fragments of a unit in global memory, without reading past the end of its group;
//   decode_blocks     does that for the warp's kCount blocks of a stage, where kCount is at least kMinBlocks.
#pragma once

#include "device/worker/compute.cuh"
#include "device/worker/loader.cuh"

namespace mpkc {

enum class WeightFormat { kPlain, kPacked, kRowMajor, kQuantised };

// quantised_matrix.cuh has the last of the formats.
template <class Op, int kK, WeightFormat kFormat = Op::kWeightFormat>
struct WeightMatrix;

constexpr int kChunkBlocks = kComputeWarps * kUnitBlocks, kChunkColumns = kChunkBlocks * kBlockColumns;
static_assert(kChunkBlocks * kBlockBytes == kStageBytes);

template <int kK>
struct MatrixShape {
  static constexpr int kBlocks = ceil_div(kK, kBlockColumns), kUnits = ceil_div(kK, kUnitColumns);
  static constexpr int kChunks = ceil_div(kBlocks, kChunkBlocks);

  // Says whether a block of the warp's unit of a chunk begins before K.
  static MPKC_DEVICE bool has_block(Compute& self, int chunk, int block) {
    return kBlocks % kChunkBlocks == 0 || chunk * kChunkBlocks + self.warp * kUnitBlocks + block < kBlocks;
  }
};

// In fragment order, any run of a group's units is one contiguous copy.
template <int kK, int kBytesOfUnit, int kBytesOfGroup, bool kSharesStages = false>
struct FragmentOrder : MatrixShape<kK> {
  static constexpr int kUnitBytes = kBytesOfUnit, kGroupBytes = kBytesOfGroup, kInterleavedRows = 1;
  static constexpr bool kFillsAllStages = kSharesStages;
  // A cell is a chunk of one group.
  static constexpr int kCellBytes = kGroupBytes < kComputeWarps * kUnitBytes ? kGroupBytes : kComputeWarps * kUnitBytes;

  // Returns how many cells of a chunk share a stage, in a pass of `groups`.
  static MPKC_ANYWHERE constexpr int stage_groups(int groups) {
    return kSharesStages ? ceil_div(groups, ceil_div(groups, kStageBytes / kCellBytes)) : 1;
  }

  // Returns the size of up to kMaxUnits units of a group, from `unit` on. A group may end within a unit.
  template <int kMaxUnits>
  static MPKC_DEVICE uint32_t bytes_from(int unit) {
    return kGroupBytes % (kMaxUnits * kUnitBytes) ? min(kGroupBytes - unit * kUnitBytes, kMaxUnits * kUnitBytes)
                                                  : kMaxUnits * kUnitBytes;
  }

  template <int kProducts>
  static MPKC_DEVICE int groups_of(const Task& task) {
    return ceil_div(task.columns * kProducts, kGroupRows);
  }

  // Loads up to kGroups groups, chunk by chunk. It returns false once the loader has been stopped. Where groups share
  // stages, those past the last group are filled with nothing, which spares the compute warps a branch for each.
  template <int kGroups>
  static MPKC_DEVICE bool load_pass(Loader& loader, const uint8_t* weights, int groups) {
    constexpr int kStageGroups = stage_groups(kGroups);
    MPKC_NO_UNROLL
    for (int chunk = 0; chunk < MatrixShape<kK>::kChunks; ++chunk) {
      const uint32_t bytes = bytes_from<kComputeWarps>(chunk * kComputeWarps);
      MPKC_NO_UNROLL
      for (int group = 0; group < (kSharesStages ? kGroups : min(groups, +kGroups)); group += kStageGroups) {
        const uint8_t* from = weights + group * uint64_t(kGroupBytes) + chunk * kComputeWarps * kUnitBytes;
        if constexpr (kSharesStages) {
          if (!loader.load_rows<kStageGroups, kGroupBytes, kCellBytes, kStageGroups * kCellBytes>(
                  from, bytes, min(groups, +kGroups) - group))
            return false;
        } else if (!loader.load_stage<kCellBytes>(from, bytes)) {
          return false;
        }
      }
    }
    return true;
  }

  template <class Op, int kGroups>
  static MPKC_DEVICE void load_tile(const Task& task, Loader& loader) {
    constexpr uint64_t kStride = kGroupBytes;
    const uint8_t* pass = operand<uint8_t>(task, Op::kWeights) + task.column * Op::kProducts / kGroupRows * kStride;
    MPKC_NO_UNROLL
    for (int left = groups_of<Op::kProducts>(task); left > 0; left -= kGroups, pass += kGroups * kStride) {
      if (!load_pass<kGroups>(loader, pass, left)) return;
    }
  }

  static MPKC_DEVICE void store_input(uint8_t* to, int lane, Words2 words) {
    reinterpret_cast<Words2*>(to)[lane] = words;
  }
};

// Plain weights have 16 bits each. In a stage, the blocks past K may hold anything.
template <class Op, int kK>
struct WeightMatrix<Op, kK, WeightFormat::kPlain>
    : FragmentOrder<kK, group_bytes(kUnitColumns, false), group_bytes(kK, false)> {
  static constexpr int kMinBlocks = 1;

  static MPKC_DEVICE void decode(const uint8_t* unit, int lane, const Launch&, Words4 (&blocks)[kUnitBlocks]) {
    MPKC_UNROLL
    for (int b = 0; b < kUnitBlocks; ++b) blocks[b] = reinterpret_cast<const Words4*>(unit)[b * 32 + lane];
  }

  // A block is read only when it is needed. If it were a mere copy of registers that `read` fills, ptxas 13.0 would
  // merge the two, and the next round's read would overwrite the operand of a wgmma that is still running.
  struct UnitPair {
    const Words4* blocks[2];

    MPKC_DEVICE void read(const uint8_t* const (&units)[2], int lane, const Launch&) {
      blocks[0] = reinterpret_cast<const Words4*>(units[0]) + lane;
      blocks[1] = reinterpret_cast<const Words4*>(units[1]) + lane;
    }
    MPKC_DEVICE Words4 block(int unit, int index) const { return blocks[unit][index * 32]; }
  };

  static MPKC_DEVICE void decode_chunk(Compute& self, RingStage stage, int, Words4 (&blocks)[kUnitBlocks]) {
    decode(stage.data + self.warp * WeightMatrix::kUnitBytes, self.lane, self.launch, blocks);
  }

  static MPKC_DEVICE void decode_global(const uint8_t* from, int unit, int lane, const Launch&,
                                        Words4 (&blocks)[kUnitBlocks]) {
    MPKC_UNROLL
    for (int b = 0; b < kUnitBlocks; ++b) {
      if (unit * kUnitBlocks + b < WeightMatrix::kBlocks)
        blocks[b] = reinterpret_cast<const Words4*>(from)[b * 32 + lane];
    }
  }

  template <int kCount>
  static MPKC_DEVICE void decode_blocks(Compute& self, RingStage stage, int, Words4 (&blocks)[kCount]) {
    MPKC_UNROLL
    for (int b = 0; b < kCount; ++b)
      blocks[b] = reinterpret_cast<const Words4*>(stage.data)[(self.warp * kCount + b) * 32 + self.lane];
  }
};

// Packed weights are bf16 in 12 bits each; see packed.h. A group has whole units, and a warp decodes a whole unit.
template <class Op, int kK>
struct WeightMatrix<Op, kK, WeightFormat::kPacked>
    : FragmentOrder<kK, group_bytes(kUnitColumns, true), group_bytes(kK, true)> {
  static constexpr int kMinBlocks = kUnitBlocks;

  static MPKC_DEVICE void decode(const uint8_t* unit, int lane, const Launch& launch, Words4 (&blocks)[kUnitBlocks]) {
    unpack_unit(*reinterpret_cast<const PackedUnit*>(unit), lane, launch.spills, blocks);
  }

  struct UnitPair {
    UnitUnpacker unpackers[2];

    MPKC_DEVICE void read(const uint8_t* const (&units)[2], int lane, const Launch& launch) {
      const auto unit = [&](int i) -> const PackedUnit& { return *reinterpret_cast<const PackedUnit*>(units[i]); };
      unpackers[0].read(unit(0), lane);
      unpackers[1].read(unit(1), lane);
      unpackers[0].add_escapes(unit(0), lane, launch.spills);
      unpackers[1].add_escapes(unit(1), lane, launch.spills);
    }
    MPKC_DEVICE Words4 block(int unit, int index) const { return unpackers[unit].block(index); }
  };

  static MPKC_DEVICE void decode_chunk(Compute& self, RingStage stage, int chunk, Words4 (&blocks)[kUnitBlocks]) {
    if (!WeightMatrix::has_block(self, chunk, 0)) {
      MPKC_UNROLL
      for (int b = 0; b < kUnitBlocks; ++b) blocks[b] = {};
    } else {
      decode(stage.data + self.warp * WeightMatrix::kUnitBytes, self.lane, self.launch, blocks);
    }
  }

  static MPKC_DEVICE void decode_global(const uint8_t* from, int, int lane, const Launch& launch,
                                        Words4 (&blocks)[kUnitBlocks]) {
    decode(from, lane, launch, blocks);
  }

  static MPKC_DEVICE void decode_blocks(Compute& self, RingStage stage, int chunk, Words4 (&blocks)[kUnitBlocks]) {
    if (chunk * kChunkBlocks + self.warp * kUnitBlocks < WeightMatrix::kBlocks)
      decode(stage.data + self.warp * sizeof(PackedUnit), self.lane, self.launch, blocks);
  }
};

// Row-major weights are the caller's own tensors, read in place. A lane takes 8 neighbouring columns, so the input is
// permuted to match. The two matrices of a gated linear are separate operands, and their groups alternate.
template <class Op, int kK>
struct WeightMatrix<Op, kK, WeightFormat::kRowMajor> : MatrixShape<kK> {
  static constexpr int kInterleavedRows = kGroupRows;
  static constexpr int kRowBytes = (MatrixShape<kK>::kChunks > 1 ? kChunkColumns : kK) * 2;  // within a stage

  template <int kProducts>
  static MPKC_DEVICE int groups_of(const Task& task) {
    return ceil_div(task.columns, kGroupRows) * kProducts;
  }

  template <class, int kGroups>
  static MPKC_DEVICE void load_tile(const Task& task, Loader& loader) {
    const uint16_t* first = operand(task, Op::kWeights);
    const uint16_t* second = operand(task, Op::kProducts > 1 ? Op::kSecondWeights : Op::kWeights);
    const int end = task.column + task.columns;
    MPKC_NO_UNROLL
    for (int pass = task.column; pass < end; pass += kGroups * kGroupRows / Op::kProducts) {
      MPKC_NO_UNROLL
      for (int column = 0; column < kK; column += kChunkColumns) {
        MPKC_NO_UNROLL
        for (int group = 0; group < kGroups; ++group) {
          const int row = pass + group / Op::kProducts * kGroupRows;
          if (row >= end) break;
          const uint16_t* from = (group % Op::kProducts ? second : first) + int64_t(row) * kK + column;
          const bool loaded = WeightMatrix::kChunks == 1
                                  ? loader.load_stage(from, min(end - row, +kGroupRows) * kRowBytes)
                                  : loader.load_rows<kGroupRows, kK * 2, kRowBytes>(
                                        from, min(kK - column, +kChunkColumns) * 2, end - row);
          if (!loaded) return;
        }
      }
    }
  }

  static MPKC_DEVICE void decode_chunk(Compute& self, RingStage stage, int chunk, Words4 (&blocks)[kUnitBlocks]) {
    MPKC_UNROLL
    for (int b = 0; b < kUnitBlocks; ++b) blocks[b] = read_block(self, stage, chunk, b);
  }

  // A block's 16 pairs of columns are transposed, as a 4 by 4 matrix.
  static MPKC_DEVICE void store_input(uint8_t* to, int lane, Words2 words) {
    uint32_t* const pairs = reinterpret_cast<uint32_t*>(to) + lane / 8 * 16 + lane % 2 * 8 + lane % 8 / 2;
    pairs[0] = words.x;
    pairs[4] = words.y;
  }

 private:
  static MPKC_DEVICE Words4 read_block(Compute& self, RingStage stage, int chunk, int block) {
    const int column = (self.warp * kUnitBlocks + block) * kBlockColumns + self.lane % 4 * 8;
    if (kK % kChunkColumns && chunk * kChunkColumns + column >= kK) return {};
    return *reinterpret_cast<const Words4*>(stage.data + self.lane / 4 * kRowBytes + column * 2);
  }
};

}  // namespace mpkc
