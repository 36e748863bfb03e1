find_package(Python 3.10 REQUIRED COMPONENTS Interpreter Development.Module)
execute_process(COMMAND ${Python_EXECUTABLE} -m nanobind --cmake_dir
                OUTPUT_VARIABLE nanobind_ROOT OUTPUT_STRIP_TRAILING_WHITESPACE)
find_package(nanobind CONFIG REQUIRED)

nanobind_add_module(_core NB_SUPPRESS_WARNINGS NOMINSIZE
  bindings/arrays.cpp
  bindings/bench.cpp
  bindings/checkpoint.cpp
  bindings/families.cpp
  bindings/layers.cpp
  bindings/mlx.cpp
  bindings/model.cpp
  bindings/module.cpp
  bindings/ops.cpp
  bindings/pytorch.cpp)
target_link_libraries(_core PRIVATE switchglu_bench)
target_compile_definitions(_core PRIVATE SWITCHGLU_VERSION="${PROJECT_VERSION}")
# PyTorch brings its own CUDA runtime and fmt, so the static copies in here must stay hidden.
target_link_options(_core PRIVATE LINKER:--exclude-libs,ALL)

nanobind_add_stub(_core_stub MODULE _core OUTPUT _core.pyi DEPENDS _core
                  PYTHON_PATH $<TARGET_FILE_DIR:_core>)

install(TARGETS _core LIBRARY DESTINATION switchglu COMPONENT python EXCLUDE_FROM_ALL)
install(FILES ${CMAKE_CURRENT_BINARY_DIR}/_core.pyi DESTINATION switchglu COMPONENT python
        EXCLUDE_FROM_ALL)
