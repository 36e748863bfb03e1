#include "shutdown.h"

#include <unistd.h>

#include <cstdlib>
#include <exception>
#include <thread>

namespace switchglu::python {

void park_thread() {
  for (;;) pause();
}

// The handler also serves PyTorch's frames, which release the GIL while they free a result. It is
// set only when the interpreter begins to exit, and leaves all other failures to the one before.
void park_threads_at_exit() {
  nb::module_::import_("atexit").attr("register")(nb::cpp_function([] {
    static const std::thread::id finalizing_thread = std::this_thread::get_id();
    [[maybe_unused]] static const std::terminate_handler previous = std::set_terminate([] {
      if (Py_IsInitialized() == 0 && std::this_thread::get_id() != finalizing_thread &&
          !std::current_exception()) {
        park_thread();
      }
      previous();
    });
  }));
}

}  // namespace switchglu::python
