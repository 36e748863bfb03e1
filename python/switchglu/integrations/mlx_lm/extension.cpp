// The layer as a primitive of MLX. MLX's C++ ABI changes from one release to the next, so
// extension.py compiles this file against the one that is installed.

#include "extension.h"

#include <mlx/backend/cpu/encoder.h>
#include <mlx/ops.h>
#include <mlx/primitives.h>
#include <mlx/transforms.h>

#include <algorithm>
#include <array>
#include <stdexcept>
#include <utility>
#include <vector>

#if SWITCHGLU_MLX_CUDA
#undef __NVCC__  // It is host code, but with this macro fmt 9 does not compile as C++20.
#include <mlx/backend/cuda/device.h>
#endif

namespace switchglu::mlx_extension {
namespace {

namespace mx = mlx::core;
using Arrays = std::vector<mx::array>;

mx::array& array_at(Array address) { return *static_cast<mx::array*>(address); }

/// Returns the calling thread's stream, which follows `with mx.stream(...)`.
mx::Stream stream_on(Place place) {
  return mx::default_stream(place == kCpu ? mx::Device::cpu : mx::Device(mx::Device::gpu, place));
}

void* address_of(mx::array array, [[maybe_unused]] Place place) {
#if SWITCHGLU_MLX_CUDA
  // `data` would move the array to managed memory.
  if (place != kCpu) return mx::gpu_ptr<void>(array);
#endif
  return array.data<void>();
}

class SwitchGlu : public mx::UnaryPrimitive {
 public:
  SwitchGlu(const mx::Stream& stream, Call call) : UnaryPrimitive(stream), call_(std::move(call)) {}

  [[nodiscard]] const char* name() const override { return "SwitchGLU"; }

  void eval_cpu(const Arrays& inputs, mx::array& y) override {
    allocate_output(y, &Primitive::eval_cpu);
    mx::cpu::get_command_encoder(stream()).dispatch(call_.launch, address_of(inputs[0], kCpu),
                                                    address_of(inputs[1], kCpu),
                                                    address_of(y, kCpu), AddKernel());
  }

  void eval_gpu([[maybe_unused]] const Arrays& inputs, [[maybe_unused]] mx::array& y) override {
#if SWITCHGLU_MLX_CUDA
    allocate_output(y, &Primitive::eval_gpu);
    mx::cu::CommandEncoder& encoder = mx::cu::get_command_encoder(stream());
    // MLX drops a primitive once it is encoded, but the weights have to outlive the kernels.
    encoder.add_completed_handler([layer = call_.launch]{});
    const auto add = [&](void* function, std::array<int, 3> blocks, std::array<int, 3> threads,
                         int shared_bytes, const void* argument) {
      const auto as_dim3 = [](const auto& size) { return dim3(size[0], size[1], size[2]); };
      // MLX orders its nodes by their arrays, and all of a call's write to y's buffer.
      for (const mx::array& input : inputs) encoder.set_input_array(input);
      encoder.set_output_array(y);
      void* arguments = const_cast<void*>(argument);
      encoder.add_kernel_node_raw(static_cast<CUfunction>(function), as_dim3(blocks),
                                  as_dim3(threads), {}, shared_bytes, &arguments);
    };
    call_.launch(address_of(inputs[0], call_.place), address_of(inputs[1], call_.place),
                 address_of(y, call_.place), add);
#else
    throw std::logic_error("this build of MLX has no CUDA");
#endif
  }

  Arrays vjp(const Arrays& /*primals*/, const Arrays& /*cotangents*/,
             const std::vector<int>& /*argnums*/, const Arrays& /*outputs*/) override {
    refuse_derivative();
  }

  Arrays jvp(const Arrays& /*primals*/, const Arrays& /*tangents*/,
             const std::vector<int>& /*argnums*/) override {
    refuse_derivative();
  }

 private:
  /// MLX does not export its allocator of device memory. A concatenation that is given no inputs
  /// allocates, and adds only an empty node to the graph. The buffer is no input of this primitive,
  /// since `mx.compile` would then share one between the layers.
  void allocate_output(mx::array& y, void (Primitive::*evaluate)(const Arrays&, Arrays&)) {
    constexpr int kRowBytes = 256;
    const mx::array half({static_cast<int>(call_.bytes / 2 / kRowBytes + 1), kRowBytes}, mx::uint8,
                         nullptr, {});
    Arrays buffer{mx::concatenate({half, half}, 0, stream())};
    (buffer[0].primitive().*evaluate)({}, buffer);
    const bool is_vector = y.size() <= 1 || std::cmp_equal(y.size(), std::ranges::max(y.shape()));
    y.copy_shared_buffer(buffer[0], y.strides(),
                         {.contiguous = true, .row_contiguous = true, .col_contiguous = is_vector},
                         y.size());
  }

  [[noreturn]] static void refuse_derivative() {
    throw std::runtime_error(
        "switchglu's layer has no derivative: train the model before patching it");
  }

  Call call_;
};

Layout layout(Array address) {
  static constexpr std::array<std::pair<mx::Dtype, std::string_view>, 14> kNames{
      {{mx::bfloat16, "bfloat16"},
       {mx::float16, "float16"},
       {mx::float32, "float32"},
       {mx::float64, "float64"},
       {mx::uint8, "uint8"},
       {mx::uint16, "uint16"},
       {mx::uint32, "uint32"},
       {mx::uint64, "uint64"},
       {mx::int8, "int8"},
       {mx::int16, "int16"},
       {mx::int32, "int32"},
       {mx::int64, "int64"},
       {mx::bool_, "bool"},
       {mx::complex64, "complex64"}}};
  const mx::array& array = array_at(address);
  const auto* found =
      std::ranges::find_if(kNames, [&](const auto& entry) { return entry.first == array.dtype(); });
  return {found == kNames.end() ? "of an unknown type" : found->second,
          {array.shape().data(), array.ndim()}};
}

const void* data(Array array, Place place) { return address_of(array_at(array), place); }

std::shared_ptr<void> allocate(std::size_t bytes, Place place) {
  const mx::Stream stream = stream_on(place);
  const std::size_t words = bytes / sizeof(std::uint64_t) + 2;  // One word would be a scalar.
  const auto buffer =
      std::make_shared<mx::array>(mx::arange(static_cast<double>(words), mx::uint64, stream));
  mx::eval(*buffer);
  mx::synchronize(stream);
  return {buffer, address_of(*buffer, place)};
}

void defer(Call call, Array x, Array indices, Array y) {
  const mx::Stream stream = stream_on(call.place);
  Arrays inputs{mx::contiguous(array_at(x), false, stream),
                mx::contiguous(mx::stop_gradient(array_at(indices), stream), false, stream)};
  mx::Shape shape = inputs[1].shape();
  shape.push_back(inputs[0].shape(-1));
  const mx::Dtype dtype = inputs[0].dtype();
  array_at(y) = mx::array(std::move(shape), dtype,
                          std::make_shared<SwitchGlu>(stream, std::move(call)), std::move(inputs));
}

}  // namespace

extern "C" const Functions switchglu_mlx_functions{layout, data, allocate, defer};

}  // namespace switchglu::mlx_extension
