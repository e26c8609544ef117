// This file releases the GIL in a way that lets Python exit while daemon threads are inside a call.
//
// Before 3.14, a finalizing interpreter ends each thread that asks for the GIL with pthread_exit. That unwinds the
// thread's stack, which aborts the process at the first noexcept frame. Here such a thread sleeps until the process
// ends, as it does in Python 3.14.
#pragma once

#include <pthread.h>
#include <pybind11/pybind11.h>
#include <unistd.h>

#include <atomic>
#include <chrono>
#include <exception>
#include <thread>

namespace mpkc {

[[noreturn]] inline void sleep_forever() {
  for (;;) pause();
}

inline void acquire_gil(PyThreadState* state) {
  try {
    PyEval_RestoreThread(state);
  } catch (...) {  // Only pthread_exit unwinds out of it.
    sleep_forever();
  }
}

class WithoutGil {
 public:
  WithoutGil() = default;
  WithoutGil(const WithoutGil&) = delete;
  ~WithoutGil() { acquire_gil(state_); }

 private:
  PyThreadState* const state_ = PyEval_SaveThread();
};

// This guards a call into a model's library, which runs without the GIL.
class LibraryCall {
 public:
  LibraryCall() { leave_python(); }
  LibraryCall(const LibraryCall&) = delete;
  ~LibraryCall() { enter_python(); }

  // This is mpkc_options.interrupted. It runs Python's signal handlers, and says whether one has raised.
  static int check_signals(void*) {
    enter_python();
    const int raised = PyErr_CheckSignals();
    leave_python();
    return raised;
  }

  // The CUDA runtime in each library shuts down at exit, and no thread should be inside it then. Waits come back for
  // the GIL every 20 ms; only loading a model or a long run can take longer.
  static void wait_for_all() {
    const auto deadline = std::chrono::steady_clock::now() + std::chrono::seconds(5);
    while (running_ > 0 && std::chrono::steady_clock::now() < deadline) {
      std::this_thread::sleep_for(std::chrono::milliseconds(1));
    }
  }

  // A forked child has none of the parent's other threads.
  static void forget_all() { running_ = 0; }

 private:
  static void leave_python() {
    ++running_;
    state_ = PyEval_SaveThread();
  }
  static void enter_python() {
    --running_;
    acquire_gil(state_);
  }

  static inline std::atomic<int> running_ = 0;
  static inline thread_local PyThreadState* state_ = nullptr;
};

// mpkc also calls PyTorch, which retakes the GIL in noexcept destructors. A daemon thread that is ended there reaches
// std::terminate with no exception. Every other cause still goes to the handler that was installed before.
inline void keep_ended_threads_from_aborting() {
  static const std::thread::id finalizing_thread = std::this_thread::get_id();
  static const std::terminate_handler previous = std::set_terminate([] {
    const bool was_ended = !Py_IsInitialized() && !std::current_exception();
    if (was_ended && std::this_thread::get_id() != finalizing_thread) sleep_forever();
    previous();
  });
}

inline void install_exit_handlers() {
  pybind11::module_::import("atexit").attr("register")(pybind11::cpp_function(keep_ended_threads_from_aborting));
  Py_AtExit(LibraryCall::wait_for_all);
  pthread_atfork(nullptr, nullptr, LibraryCall::forget_all);
}

}  // namespace mpkc
