// This KV cache has a row for each position, and serves float32 and the heads that don't fit a stage of the ring.
//
// It is [page][KV head][position][key, value]. In 16 bits, both are padded with zeros to 32 dimensions. With
// Op::kIsLatent a row has only the key, whose front is the value. RowCacheSettings in mpkc/ops/row_attention.py
// describes the settings of Op.
#pragma once

#include "device/tasks/attention/kv_cache.cuh"
#include "device/tasks/generic/frame.cuh"

namespace mpkc {

template <class Op>
struct RowCache {
  using T = typename Op::Type;
  using Stored = typename View<T>::Stored;
  static constexpr int kPadding = View<T>::kHalf ? 32 : 1, kHeads = Op::kKvHeads * Op::kGqaRatio;
  static constexpr int kKeyElements = round_up(Op::kHeadDim, kPadding);
  static constexpr int kValueOffset = Op::kIsLatent ? 0 : kKeyElements;
  static constexpr int kRowElements = kKeyElements + (Op::kIsLatent ? 0 : round_up(Op::kValueDim, kPadding));

  // Returns the row of a position, within the page that holds it.
  static MPKC_DEVICE Stored* row_at(const Task& task, int page, int kv_head, int position) {
    const uint64_t head = uint64_t(page) * Op::kKvHeads + kv_head;
    return operand<Stored>(task, Op::kCache) + (head * kKvPagePositions + position % kKvPagePositions) * kRowElements;
  }

  // Returns one element of an activation that is `width` wide.
  static MPKC_DEVICE View<T> element(const Task& task, int operand_index, int width, int row, int column) {
    return {operand<Stored>(task, operand_index) + activation_offset<Op::kInPanels>(row, column, width)};
  }

  // Waits for the task's inputs, then deals `items` work items for each of the task's tokens to the warps in turn.
  template <class Visit>
  static MPKC_DEVICE void for_each_item(const Task& task, Compute& self, int items, Visit visit) {
    self.await_inputs();
    MPKC_NO_UNROLL
    for (int item = self.warp; item < (self.row_end(task) - int(task.row)) * items; item += kComputeWarps) {
      const int row = task.row + item / items;
      visit(segment_of_row(self.shared.plan, row), row, item % items);
    }
  }
};

// This normalises and rotates queries and keys, and appends keys and values. Its output is the queries. A task is some
// tokens and some queries of one KV head, and a warp takes one vector at a time. The key and the value go with the last
// query.
template <class Op>
struct RowAppend : LoadsNothing {
  using Rows = RowCache<Op>;
  using T = typename Op::Type;
  static constexpr int kDim = Op::kHeadDim, kKey = Op::kGqaRatio, kValue = kKey + 1;

  static MPKC_DEVICE void run(const Task& task, Compute& self) {
    const int kv_head = task.column / (Op::kGqaRatio * kDim);
    const int first_query = task.column / kDim % Op::kGqaRatio, end_query = first_query + task.columns / kDim;
    const int vectors = (end_query == kKey ? kValue + !Op::kIsLatent : end_query) - first_query;
    Rows::for_each_item(task, self, vectors, [&](const Segment& segment, int row, int vector) {
      const int index = first_query + vector;
      const int kv_index = kv_index_of(segment, row), page = KvCache<Op>::page_of(self.launch, segment.slot, kv_index);
      const View<T> cached = {Rows::row_at(task, page, kv_head, kv_index)};
      const auto input = [&](int dim) { return input_at(task, row, kv_head, index, dim); };
      if (index == kValue) {
        copy<Op::kValueDim>(self, input, [&](int dim, float value) { cached.store(Rows::kValueOffset + dim, value); });
        return;
      }
      const View<T> norm_weight = {
          operand<typename Rows::Stored>(task, index < kKey ? Op::kQueryNormWeight : Op::kKeyNormWeight)};
      const float scale = Op::kNorm ? 1 / sqrtf(sum_of_squares(self, input) / kDim + Op::kEpsilon) : 1;
      const auto normalised = [&](int dim) { return Op::kNorm ? input(dim) * scale * norm_weight[dim] : input(dim); };
      const uint64_t table_row = uint64_t(position_of(self.shared.plan, segment, row)) * 2 * Op::kRotaryDims;
      const auto rotated = [&](int dim) {
        if (dim >= Op::kRotaryDims) return normalised(dim);
        const float* angles = operand<float>(task, Op::kRotaryTable) + table_row + dim;
        return normalised(dim) * angles[0] + normalised(KvCache<Op>::partner_of(dim)) * angles[Op::kRotaryDims];
      };
      copy<kDim>(self, rotated, [&](int dim, float value) {
        const int column = (kv_head * Op::kGqaRatio + index) * kDim + dim;
        if (index == kKey) {
          cached.store(dim, value);
        } else if (dim < kDim) {
          Rows::element(task, Op::kOutput, Rows::kHeads * kDim, row, column).store(0, value);
        }
      });
    });
  }

 private:
  // `index` counts the KV head's queries, and then its key and its value.
  static MPKC_DEVICE float input_at(const Task& task, int row, int kv_head, int index, int dim) {
    if constexpr (Op::kIsPacked) {
      constexpr int kSegment = KvCache<Op>::kSegment;
      return Rows::element(task, Op::kInput, Op::kKvHeads * kSegment, row, kv_head * kSegment + index * kDim + dim)[0];
    }
    const bool is_back = Op::kIsLatent && dim >= Op::kValueDim;
    const int size = is_back ? kDim - Op::kValueDim : Op::kIsLatent || index == kValue ? Op::kValueDim : kDim;
    const int heads = index < kKey ? Rows::kHeads : Op::kKvHeads;
    const int head = index < kKey ? kv_head * Op::kGqaRatio + index : kv_head;
    const int part = max(index - kKey + 1, 0) + 2 * is_back;
    return Rows::element(task, Op::kInput + part, heads * size, row, head * size + dim - is_back * Op::kValueDim)[0];
  }

  template <class Input>
  static MPKC_DEVICE float sum_of_squares(const Compute& self, Input input) {
    float squares = 0;
    MPKC_UNROLL
    for (int first = 0; first < kDim; first += 32) {
      const float value = input(min(first + self.lane, kDim - 1));
      squares += first + self.lane < kDim ? value * value : 0;
    }
    return warp_sum(squares);
  }

  // Stores a vector and the zeros that pad it. All loads are issued before the first store.
  template <int kCount, class Load, class Store>
  static MPKC_DEVICE void copy(const Compute& self, Load load, Store store) {
    float values[ceil_div(kCount, 32)];
    MPKC_UNROLL
    for (int i = 0; i < ceil_div(kCount, 32); ++i) values[i] = load(min(i * 32 + self.lane, kCount - 1));
    MPKC_UNROLL
    for (int i = 0; i < ceil_div(kCount, 32); ++i) {
      const int dim = i * 32 + self.lane;
      if (dim < round_up(kCount, Rows::kPadding)) store(dim, dim < kCount ? values[i] : 0);
    }
    ptx::sync_warp();
  }
};

}  // namespace mpkc
