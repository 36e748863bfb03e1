find_package(Python 3.10 REQUIRED COMPONENTS Interpreter Development.Module)
execute_process(COMMAND ${Python_EXECUTABLE} -m nanobind --cmake_dir
                OUTPUT_VARIABLE nanobind_ROOT OUTPUT_STRIP_TRAILING_WHITESPACE)
find_package(nanobind CONFIG REQUIRED)

nanobind_add_module(_core NB_SUPPRESS_WARNINGS NOMINSIZE
  bindings/arrays.cpp
  bindings/bench.cpp
  bindings/block.cpp
  bindings/checkpoint.cpp
  bindings/gated.cpp
  bindings/gather.cpp
  bindings/inspect.cpp
  bindings/layer.cpp
  bindings/loaded.cpp
  bindings/model.cpp
  bindings/module.cpp
  bindings/pytorch.cpp
  bindings/quantize.cpp
  bindings/shutdown.cpp)
target_link_libraries(_core PRIVATE switchglu_bench)
target_compile_definitions(_core PRIVATE SWITCHGLU_VERSION="${PROJECT_VERSION}")
# PyTorch brings its own CUDA runtime and fmt, so the static copies in here must stay hidden.
target_link_options(_core PRIVATE LINKER:--exclude-libs,ALL)

install(TARGETS _core LIBRARY DESTINATION switchglu COMPONENT python EXCLUDE_FROM_ALL)
