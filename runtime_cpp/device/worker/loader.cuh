// The loader is one thread that streams weights and cached KV into the ring. In a decode step it waits for no task but
// an MoE router, so the memory bus stays busy while the compute warps wait. A second loader serves just-in-time tasks.
//
// A lone thread waits out the latency of every instruction, and the bus with it, so the path of a stage is kept short.
#pragma once

#include "device/arch/copier.cuh"

namespace mpkc {

// Once a call has returned false or null, the loader has been stopped, and the task's `load` must return.
class Loader {
 public:
  MPKC_DEVICE Loader(const Launch& launch, Shared& shared) : launch(launch), shared_(shared) {}

  // Fills the next stage with what this worker alone reads. Such stages hold about kFill bytes.
  template <int kFill = kStageBytes>
  MPKC_DEVICE bool load_stage(const void* from, uint32_t bytes) {
    if (!await_turn<kFill>()) return false;
    Copies::copy(shared_, next_.stage, from, bytes);
    next_.advance();
    return true;
  }

  // Fills the next stage from up to kMax rows of a matrix.
  template <int kMax, int kFromStride, int kToStride, int kFill = kStageBytes>
  MPKC_DEVICE bool load_rows(const void* from, uint32_t bytes, int rows) {
    if (!await_turn<kFill>()) return false;
    Copies::gather<kMax, true>(shared_, next_.stage,
                               {static_cast<const uint8_t*>(from), bytes, rows, kFromStride, kToStride});
    next_.advance();
    return true;
  }

  // Fills the next stage with up to kMax pieces for a prefill step, however many loads are in flight.
  template <int kMax, bool kStreamed>
  MPKC_DEVICE bool load_pieces(const CopyPieces& pieces) {
    if (!await_empty()) return false;
    Copies::gather<kMax, kStreamed>(shared_, next_.stage, pieces);
    next_.advance();
    return true;
  }

  // Passes over the next stage, so that weights behind it can load while the task's input is not ready.
  MPKC_DEVICE bool reserve_stage() {
    if (!await_empty()) return false;
    reserved_ |= 1u << next_.stage;
    next_.advance();
    return true;
  }
  template <int kMax>
  MPKC_DEVICE void fill_reserved(RingCursor at, const CopyPieces& pieces) {
    Copies::gather<kMax, false>(shared_, at.stage, pieces);
    reserved_ &= ~(1u << at.stage);
  }
  MPKC_DEVICE RingCursor next_stage() const { return next_; }
  // A stage that has never been filled also counts as landed.
  MPKC_DEVICE bool has_landed(RingCursor at) const {
    return ptx::mbarrier_try_wait(&shared_.full[at.stage], at.parity);
  }

  // Returns the plan of the step being loaded, for loads that depend on it. It is published after the previous step's
  // end event, so that step's KV is visible too.
  MPKC_DEVICE const StepPlan* await_plan() {
    if (planned_ <= step_) {
      if (!wait([&] { return is_planned(); })) return nullptr;
      ptx::fence_proxy_async();  // Ordinary stores wrote that KV, and TMA bulk copies will read it.
      planned_ = step_ + 1;
    }
    return &shared_.plan;
  }

  MPKC_DEVICE const StepPlan& plan() const { return shared_.plan; }

  // Says whether the task's event has fired. `await_plan` must come first.
  MPKC_DEVICE bool has_inputs() const {
    const uint32_t event = descriptor_->wait_event;
    return event == kNone || has_fired(launch, event, descriptor_->wait_count, shared_.plan.epoch);
  }
  // Waits for the task's event, before loads of what this step has computed.
  MPKC_DEVICE bool await_inputs() {
    const uint32_t event = descriptor_->wait_event, count = descriptor_->wait_count, epoch = shared_.plan.epoch;
    if (event != kNone && !wait([&] { return has_fired(launch, event, count, epoch); })) return false;
    ptx::fence_proxy_async_global();
    return true;
  }

  // Waits for the list that the running task's compute warps are about to make. Meanwhile the bus would idle, so it
  // brings bytes that are needed later into L2, no faster than the bus delivers them: the first expert must not queue
  // behind them.
  MPKC_DEVICE const Routing* await_routing(const uint8_t* later, uint32_t bytes) {
    constexpr uint32_t kBytes = 4096, kCycles = 300;
    uint32_t* const wanted = &shared_.routing.wanted;
    uint32_t done = 0, last = ptx::cycles() - kCycles;
    ptx::flag_release(wanted, 1);
    const bool listed = wait([&] {
      if (done < bytes && ptx::cycles() - last >= kCycles) {
        last = ptx::cycles();
        Copies::prefetch(later + done, min(bytes - done, +kBytes));
        done += kBytes;
      }
      return !ptx::flag_acquire(wanted);
    });
    if (!listed) ptx::flag_set(wanted, 0);
    return listed ? &shared_.routing : nullptr;
  }
  // The list stays until the loader asks for the next.
  MPKC_DEVICE const Routing& routing() const { return shared_.routing; }

  // Returns the running task's whole descriptor. The copy that `load` gets is fetched a task ahead, and each field used
  // takes registers.
  MPKC_DEVICE const Task& descriptor() const { return *descriptor_; }

  // `Source` is a LoaderSource of jit/policy.cuh, which says what tasks this loader serves.
  template <class Program, class Source>
  MPKC_DEVICE void run(bool is_second) {
    const Source source(is_second);
    Task next = {};
    uint32_t i = 0;
    if (ptx::never()) goto task_ended;
    for (generation_ = 2;
         wait_until(shared_, [&] { return ptx::flag_acquire(&shared_.generation) >= generation_; }) && !halted();
         generation_ += 2) {
      next_ = source.first_cursor(shared_);
      planned_ = step_ = shared_.generation_step;
      reserved_ = 0;
      next = *queued(0);
      for (i = 0; source.await_task(*this, i); ++i) {
        if (!load_task<Program>(source, i, next)) break;
      task_ended:
        source.end_task(shared_);
      }
      drain();
      ptx::flag_release(&shared_.loaders_stopped[source.index()], generation_);
    }
    Copies::close(shared_);
  }

  const Launch& launch;

 private:
  template <bool kHasJit>
  friend class LoaderSource;

  // `next` is the copy of the task's descriptor, and is left as that of the task after it. This returns false if the
  // loader has been stopped before the task began.
  template <class Program, class Source>
  MPKC_DEVICE bool load_task(const Source& source, uint32_t index, Task& next) {
    descriptor_ = source.descriptor(*this, index);
    const bool is_handed = source.is_handed_tasks();
    const Task task = is_handed ? source.handed_task(shared_) : next;
    if (!is_handed) next = *queued(index + 1 < shared_.queue_length ? index + 1 : 0);
    jitter(launch, index);
    task_stages_ = 0;
    if (__builtin_expect(launch.no_run_ahead, 0) && !(await_plan() && await_inputs())) return false;
    if (is_traced(launch, step_)) stamp(launch, descriptor_->index, &TaskTimes::load_begun);
    Program::dispatch(task.variant, [&](auto kind) MPKC_INLINE { decltype(kind)::load(task, *this); });
    if (is_traced(launch, step_)) stamp(launch, descriptor_->index, &TaskTimes::load_ended);
    return true;
  }

  MPKC_DEVICE bool halted() const { return ptx::flag_peek(&shared_.halted); }
  // The controller ends the generation when the next step has another graph, and when it halts.
  MPKC_DEVICE bool stopped() const { return ptx::flag_peek(&shared_.generation) != generation_; }
  MPKC_DEVICE bool is_planned() const { return ptx::flag_acquire(&shared_.steps_planned) > step_; }
  MPKC_DEVICE const Task* queued(uint32_t index) const { return launch.tasks + shared_.queue_first + index; }

  template <class Ready>
  MPKC_DEVICE bool wait(Ready ready) const {
    while (__builtin_expect(!ready(), 0)) {
      if (stopped()) return false;
      ptx::spin();
    }
    return true;
  }

  // At the end of the queue, it goes on as if the next step had the same graph.
  MPKC_DEVICE bool reach(uint32_t& index) {
    for (; index == shared_.queue_length; index = 0) {
      if (stopped() || !wait([&] { return is_planned(); })) return false;
      if (!launch.total_rows) ptx::count_relaxed(&launch.signals->plans_read);
      ptx::flag_release(&shared_.steps_loaded, ++step_);
      if (step_ == launch.max_steps) return false;
    }
    return !stopped();
  }

  // More loads in flight than the bus needs would delay the small activation reads on the critical path.
  // Past a ring's worth of stages the task's own inputs have arrived, and one more keeps the bus full.
  // `loads_in_flight` counts stages that are at least three quarters full, so emptier ones get as many bytes.
  template <int kFill = kStageBytes>
  MPKC_DEVICE bool await_turn() {
    constexpr uint32_t kQuarters = ceil_div(3 * kStageBytes, kFill);
    const uint32_t loads = kQuarters > 4 ? (launch.loads_in_flight * kQuarters + 3) / 4 : launch.loads_in_flight;
    const RingCursor earlier = next_.back(loads + (++task_stages_ > kUsedStages));
    return await_empty() && wait([&] { return has_landed(earlier); });
  }
  MPKC_DEVICE bool await_empty() const {
    return wait([&] { return ptx::mbarrier_try_wait(&shared_.empty[next_.stage], next_.parity ^ 1); });
  }

  // A block must not exit with copies into its shared memory under way. The watchdog may be gone by now.
  MPKC_DEVICE void drain() const {
    const uint64_t start = ptx::now_ns();
    for (uint32_t count = next_.end - next_.first; count && ptx::now_ns() - start < launch.deadline_ns + 1000000000;) {
      if (const RingCursor at = next_.back(count); reserved_ >> at.stage & 1 || has_landed(at)) {
        --count;
      } else {
        ptx::spin();
      }
    }
  }

  Shared& shared_;
  const Task* descriptor_ = nullptr;
  RingCursor next_;
  uint32_t generation_ = 0, task_stages_ = 0, step_ = 0, planned_ = 0;
  uint32_t reserved_ = 0;  // Each reserved stage has a bit until it is filled.
};

// A task that takes no stages derives from this.
struct LoadsNothing {
  static MPKC_DEVICE void load(const Task&, Loader&) {}
};

}  // namespace mpkc
