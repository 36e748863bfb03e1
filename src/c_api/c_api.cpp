#include "switchglu/c_api.h"

#include <algorithm>
#include <array>
#include <new>
#include <span>

#include "checkpoint/config.h"
#include "core/refuse.h"
#include "switchglu/gated.h"
#include "switchglu/switch_glu.h"

struct switchglu_layer : switchglu::SwitchGLU {};

namespace switchglu {
namespace {

static_assert(SWITCHGLU_ALIGNMENT == kAlignment);

switchglu_status fail(switchglu_status status, std::string_view cause, switchglu_error* error) {
  if (error == nullptr) return status;
  std::size_t length = std::min(cause.size(), sizeof error->message - 1);
  // A character of UTF-8 is not cut in two.
  while (length > 0 && length < cause.size() && (cause[length] & 0xC0) == 0x80) --length;
  error->message[cause.copy(error->message, length)] = '\0';
  return status;
}

/// No exception may reach C.
template <class Work>
switchglu_status attempt(switchglu_error* error, const Work& work) {
  try {
    work();
    return SWITCHGLU_OK;
  } catch (const InvalidInput& cause) {
    return fail(SWITCHGLU_INVALID_INPUT, cause.what(), error);
  } catch (const FileNotFound& cause) {
    return fail(SWITCHGLU_FILE_NOT_FOUND, cause.what(), error);
  } catch (const DeviceError& cause) {
    return fail(SWITCHGLU_DEVICE_ERROR, cause.what(), error);
  } catch (const std::bad_alloc&) {
    return fail(SWITCHGLU_OUT_OF_MEMORY, "out of memory", error);
  } catch (const std::exception& cause) {
    return fail(SWITCHGLU_OTHER_ERROR, cause.what(), error);
  }
}

template <class T>
T* required(std::string_view name, T* pointer) {
  if (pointer == nullptr) refuse("{} is null", name);
  return pointer;
}

template <class T>
std::optional<T> unless_zero(T value) {
  return value == T{} ? std::nullopt : std::optional(value);
}

DType dtype_of(switchglu_dtype number) {
  constexpr std::array kTypes{DType::kFloat32, DType::kFloat16, DType::kBFloat16,
                              DType::kE4M3,    DType::kE8M0,    DType::kUInt8,
                              DType::kInt32,   DType::kUInt32,  DType::kInt8};
  if (number < 0 || number >= std::ssize(kTypes)) {
    refuse("dtype is {}: expected a constant such as SWITCHGLU_FLOAT32", number);
  }
  return kTypes[number];
}

Device device_of(const char* name) { return name == nullptr ? Device::cpu() : Device::parse(name); }

LoadOptions options_of(const switchglu_load_options* given) {
  if (given == nullptr) return {};
  if (given->size != sizeof *given) {
    refuse("options.size is {}: expected sizeof(switchglu_load_options), {}", given->size,
           sizeof *given);
  }
  LoadOptions options{.device = device_of(given->device),
                      .mode = unless_zero(given->mode),
                      .group_size = unless_zero(given->group_size),
                      .bits = unless_zero(given->bits),
                      .swiglu_alpha = unless_zero(given->swiglu_alpha),
                      .swiglu_limit = unless_zero(given->swiglu_limit),
                      .batch_invariant = given->batch_invariant != 0,
                      .act_bits = unless_zero(given->act_bits)};
  if (given->activation != nullptr) options.activation = Activation::parse(given->activation);
  if (const std::int64_t first = given->first_expert; first != 0 || given->expert_count != 0) {
    options.experts = {first, first + given->expert_count};
  }
  return options;
}

Weights weights_of(const switchglu_tensor* tensors, std::size_t count) {
  Weights weights;
  for (const switchglu_tensor& tensor : std::span(required("tensors", tensors), count)) {
    const std::string_view name = required("a tensor's name", tensor.name);
    if (tensor.rank < 0 || tensor.rank > std::ssize(tensor.shape)) {
      refuse("{} has rank {}: expected 0 to {}", name, tensor.rank, std::size(tensor.shape));
    }
    TensorView view{required(name, tensor.data), dtype_of(tensor.dtype)};
    for (int axis = 0; axis < tensor.rank; ++axis) view.shape.push_back(tensor.shape[axis]);
    if (!weights.emplace(name, view).second) refuse("{} is given twice", name);
  }
  return weights;
}

template <class Load>
switchglu_status make(switchglu_layer** layer, switchglu_error* error, const Load& load) {
  return attempt(error, [&] {
    *required("layer", layer) = nullptr;
    *layer = new switchglu_layer{load()};
  });
}

}  // namespace
}  // namespace switchglu

using namespace switchglu;  // NOLINT(google-build-using-namespace): C's names are global

switchglu_status switchglu_layer_load(const char* path, const char* prefix,
                                      const switchglu_load_options* options,
                                      switchglu_layer** layer, switchglu_error* error) {
  return make(layer, error, [&] {
    return SwitchGLU::load(required("path", path), required("prefix", prefix), options_of(options));
  });
}

switchglu_status switchglu_layer_from_weights(const switchglu_tensor* tensors, size_t count,
                                              const char* prefix,
                                              const switchglu_load_options* options,
                                              switchglu_layer** layer, switchglu_error* error) {
  return make(layer, error, [&] {
    return SwitchGLU::from_weights(weights_of(tensors, count), required("prefix", prefix),
                                   options_of(options));
  });
}

void switchglu_layer_free(switchglu_layer* layer) { delete layer; }

int64_t switchglu_layer_num_experts(const switchglu_layer* layer) {
  return layer == nullptr ? 0 : layer->num_experts();
}

int64_t switchglu_layer_hidden_size(const switchglu_layer* layer) {
  return layer == nullptr ? 0 : layer->hidden_size();
}

int64_t switchglu_layer_intermediate_size(const switchglu_layer* layer) {
  return layer == nullptr ? 0 : layer->intermediate_size();
}

switchglu_status switchglu_layer_plan(const switchglu_layer* layer, int64_t tokens, int32_t top_k,
                                      switchglu_dtype dtype, size_t* workspace_bytes,
                                      bool* is_fused, switchglu_error* error) {
  return attempt(error, [&] {
    const Plan plan = required("layer", layer)->plan(tokens, top_k, dtype_of(dtype));
    if (workspace_bytes != nullptr) *workspace_bytes = plan.workspace_bytes;
    if (is_fused != nullptr) *is_fused = plan.path == Path::kFused;
  });
}

switchglu_status switchglu_layer_forward(const switchglu_layer* layer, int64_t tokens,
                                         int32_t top_k, switchglu_dtype dtype, const void* x,
                                         const int32_t* indices, const float* scores, void* y,
                                         void* workspace, size_t workspace_bytes, void* stream,
                                         switchglu_error* error) {
  return attempt(error, [&] {
    const Device device = required("layer", layer)->device();
    const std::int64_t hidden_size = layer->hidden_size();
    const DType type = dtype_of(dtype);
    const Shape rows{tokens, hidden_size};
    const Shape slots{tokens, top_k};
    std::optional<TensorView> weights;
    if (scores != nullptr) weights = {scores, DType::kFloat32, slots, device};
    layer->forward({x, type, rows, device}, {indices, DType::kInt32, slots, device}, weights,
                   {y, type, weights ? rows : Shape{tokens, top_k, hidden_size}, device},
                   {workspace, workspace_bytes, stream});
  });
}

switchglu_status switchglu_gated_activation(const char* activation, float swiglu_alpha,
                                            float swiglu_limit, bool interleaved, int64_t rows,
                                            int64_t columns, switchglu_dtype dtype,
                                            const void* gate_up, void* y, const char* device,
                                            void* stream, switchglu_error* error) {
  return attempt(error, [&] {
    const Activation function = ModelConfig().activation(
        {.activation = Activation::parse(required("activation", activation)),
         .swiglu_alpha = unless_zero(swiglu_alpha),
         .swiglu_limit = unless_zero(swiglu_limit)},
        {}, {});
    const MutableTensorView result{y, dtype_of(dtype), {rows, columns}, device_of(device)};
    gated_activation(function, {gate_up, result.dtype, {rows, 2 * columns}, result.device}, result,
                     {.interleaved = interleaved, .stream = stream});
  });
}
