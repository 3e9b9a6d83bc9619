#pragma once

#include <Python.h>
#include <unistd.h>

namespace bucketline::bindings {

// While Python exits, it ends a daemon thread that asks for the GIL by unwinding its stack. That
// aborts the process in a destructor, so the thread stays here instead.
template <typename Take>
void take_gil_or_park(Take take) noexcept {
  try {
    take();
  } catch (...) {
    while (true) pause();
  }
}

class WithoutGil {
 public:
  WithoutGil() = default;
  WithoutGil(const WithoutGil&) = delete;
  WithoutGil& operator=(const WithoutGil&) = delete;
  ~WithoutGil() {
    take_gil_or_park([this] { PyEval_RestoreThread(state_); });
  }

 private:
  PyThreadState* state_ = PyEval_SaveThread();
};

class WithGil {
 public:
  WithGil() {
    take_gil_or_park([this] { state_ = PyGILState_Ensure(); });
  }
  WithGil(const WithGil&) = delete;
  WithGil& operator=(const WithGil&) = delete;
  ~WithGil() { PyGILState_Release(state_); }

 private:
  PyGILState_STATE state_{};
};

}  // namespace bucketline::bindings
