#pragma once

// Once the interpreter is finalizing, Python before 3.14 ends a daemon thread that asks for the GIL
// with `pthread_exit`. That unwinds the thread's C++ frames, which either aborts the process or
// frees Python's objects without the GIL. Here such a thread is parked until the process ends
// instead, as Python itself does from 3.14 on.

#include <cxxabi.h>

#include <utility>

#include "bindings.h"

namespace switchglu::python {

[[noreturn]] void park_thread();

/// Parks threads that would abort in a `noexcept` frame, such as `gil_scoped_release`'s destructor.
void park_threads_at_exit();

/// Calls a function that may run Python code, and so give up the GIL and ask for it again.
template <class... Arguments>
nb::object call_python(nb::handle function, Arguments&&... arguments) {
  try {
    return function(std::forward<Arguments>(arguments)...);
  } catch (const abi::__forced_unwind&) {
    park_thread();
  }
}

/// Takes the GIL for a scope, in a callback from code that has released it.
class CallbackScope {
 public:
  CallbackScope() {
    if (Py_IsInitialized() == 0) park_thread();
  }

 private:
  nb::gil_scoped_acquire locked_;
};

}  // namespace switchglu::python
