// Generated code sees its task through a Frame: the operands as flat tensors, and the row that it works on.
#pragma once

#include "device/element.cuh"
#include "device/functions.cuh"
#include "device/tasks/common/polling.cuh"
#include "device/tasks/common/segments.cuh"
#include "device/worker/loader.cuh"

namespace mpkc {

// These stand for element types that the caller chooses.
struct AnyFloat {};
struct AnyInt {};

// A buffer holds float32 if kFloat is set, and otherwise the operator's type.
template <class Op, bool kFloat>
using BufferType = std::conditional_t<kFloat, float, typename Op::Type>;

// Loads are ordinary ones, which the compiler may merge and reorder among themselves.
template <class T>
struct View {
  static constexpr bool kHalf = std::is_same_v<T, Bf16> || std::is_same_v<T, Fp16>;
  using Stored = std::conditional_t<kHalf, uint16_t, std::conditional_t<std::is_same_v<T, bool>, uint8_t, T>>;
  Stored* data;

  MPKC_DEVICE auto operator[](int at) const {
    if constexpr (kHalf) {
      return ptx::to_float(T{}, ptx::in_global(data)[at]);
    } else {
      return ptx::in_global(data)[at];
    }
  }
  MPKC_DEVICE Words4 piece(int at) const { return *ptx::in_global(reinterpret_cast<const Words4*>(data + at)); }
  template <class Value>
  MPKC_DEVICE void store(int at, Value value) const {
    if constexpr (kHalf) {
      ptx::in_global(data)[at] = ptx::from_float(T{}, value);
    } else {
      ptx::in_global(data)[at] = T(value);
    }
  }
};

template <>
struct View<AnyFloat> {
  Port port;
  MPKC_DEVICE float operator[](int at) const { return read_element(port.data(), port.element(), at); }
  MPKC_DEVICE void store(int at, float value) const { write_element(port.data(), port.element(), at, value); }
};

template <>
struct View<AnyInt> {
  Port port;
  MPKC_DEVICE int64_t operator[](int at) const {
    return is_short() ? static_cast<int32_t*>(port.data())[at] : static_cast<int64_t*>(port.data())[at];
  }
  MPKC_DEVICE void store(int at, int64_t value) const {
    is_short() ? static_cast<int32_t*>(port.data())[at] = value : static_cast<int64_t*>(port.data())[at] = value;
  }
  MPKC_DEVICE bool is_short() const { return port.element() == Element::kInt32; }
};

// This is one token's row of an activation, which other tasks may poll.
template <class T>
struct StepRow : View<T> {
  template <class Value>
  MPKC_DEVICE void store(int at, Value value) const {
    if constexpr (View<T>::kHalf) {
      ptx::store_polled(this->data + at, ptx::from_float(T{}, value));
    } else if constexpr (std::is_same_v<T, float>) {
      store_polled_float(this->data + at, value);
    } else {
      View<T>::store(at, value);
    }
  }
};

// This is the copy of a polled input in shared memory; see polled_rows.cuh.
template <class T>
struct CopiedRow {
  const typename View<T>::Stored* data;

  MPKC_DEVICE float operator[](int at) const {
    if constexpr (View<T>::kHalf) {
      return ptx::to_float(T{}, data[at]);
    } else {
      return data[at];
    }
  }
};

template <class T, int kWidth>
struct PanelRow {
  View<T> whole;
  int row;
  MPKC_DEVICE float operator[](int at) const { return whole[panel_offset(row, at, kWidth)]; }
  MPKC_DEVICE void store(int at, float value) const { whole.store(panel_offset(row, at, kWidth), value); }
};

// A Pending store is deferred until all loads of its batch are issued, because the compiler can't move them past it.
template <class Target, class Value>
struct Pending {
  Target target;
  int at;  // This is negative if a check of the index has failed.
  Value value;
  MPKC_DEVICE void commit() const {
    if (at >= 0) target.store(at, value);
  }
};
template <class Target, class Value>
Pending(Target, int, Value) -> Pending<Target, Value>;

struct Frame {
  const Task& task;
  const Compute& self;
  int row;  // This is the row's index within the step.

  template <class T>
  MPKC_DEVICE View<T> buffer(int slot) const {
    return {operand<typename View<T>::Stored>(task, slot)};
  }
  template <class T, int kWidth>
  MPKC_DEVICE StepRow<T> row_of(int slot) const {
    return {{buffer<T>(slot).data + int64_t(row) * row_stride(kWidth)}};
  }
  template <class T>
  MPKC_DEVICE CopiedRow<T> copy_at(int offset) const {
    return {reinterpret_cast<const typename View<T>::Stored*>(self.shared.warp_scratch[0] + offset)};
  }
  template <class T, int kWidth>
  MPKC_DEVICE PanelRow<T, kWidth> panel_row(int slot) const {
    return {buffer<T>(slot), row};
  }
  // The operand at `slot` holds the port's number.
  template <class T>
  MPKC_DEVICE View<T> port(int slot) const {
    const Port port = self.launch.ports[reinterpret_cast<uintptr_t>(task.operands[slot])];
    if constexpr (std::is_same_v<T, AnyFloat> || std::is_same_v<T, AnyInt>) {
      return {port};
    } else {
      return {static_cast<typename View<T>::Stored*>(port.data())};
    }
  }

  MPKC_DEVICE int token() const { return token_of(segment(), row); }
  MPKC_DEVICE int position() const { return position_of(self.shared.plan, segment(), row); }

  // On a bad value these two go on with a harmless one, and the host reports the task.
  MPKC_DEVICE int checked(int64_t place, int size) const {
    if (__builtin_expect(place >= -size && place < size, 1)) return place < 0 ? place + size : place;
    return report(), 0;
  }
  MPKC_DEVICE int64_t nonzero(int64_t divisor) const {
    return __builtin_expect(divisor != 0, 1) ? divisor : (report(), 1);
  }
  // A result is poisoned, so that a caller who doesn't wait for the report can't take it for right.
  MPKC_DEVICE float poisoned(float value) const {
    return ptx::load_relaxed(reinterpret_cast<const uint32_t*>(&self.launch.signals->bad_value)) ? NAN : value;
  }

 private:
  MPKC_DEVICE const Segment& segment() const { return segment_of_row(self.shared.plan, row); }
  MPKC_DEVICE void report() const {
    ptx::atomic_max(&self.launch.signals->bad_value, ~uint64_t(task.index));
    ptx::host_store(self.launch.failed, 1);
  }
};

// `make(i)` gives a Pending store for each i below kCount, and those that are `wanted` are done.
template <int kCount, class Make, class Wanted>
MPKC_DEVICE void store_in_batches(Make make, Wanted wanted) {
  constexpr int kBatch = ceil_div(kCount, ceil_div(kCount, 16));
  MPKC_NO_UNROLL
  for (int first = 0; first < kCount; first += kBatch) {
    decltype(make(0)) pending[kBatch];
    MPKC_UNROLL
    for (int i = 0; i < kBatch; ++i) pending[i] = make(min(first + i, kCount - 1));
    MPKC_UNROLL
    for (int i = 0; i < kBatch; ++i) {
      if (first + i < kCount && wanted(first + i)) pending[i].commit();
    }
  }
}

}  // namespace mpkc
