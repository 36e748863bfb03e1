#include "switchglu/c_api.h"

#include <algorithm>
#include <new>

#include "c_api/arguments.h"
#include "checkpoint/config.h"
#include "core/refuse.h"
#include "switchglu/gated.h"
#include "switchglu/moe_block.h"

struct switchglu_layer : switchglu::SwitchGLU {};
struct switchglu_block : switchglu::MoeBlock {};

namespace switchglu::c {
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

template <class Handle, class Load>
switchglu_status make(std::string_view name, Handle** handle, switchglu_error* error,
                      const Load& load) {
  return attempt(error, [&] {
    *required(name, handle) = nullptr;
    *handle = new Handle{load()};
  });
}

template <class Handle>
void update(Handle& handle, const switchglu_tensor* tensors, std::size_t count, const char* prefix,
            const switchglu_load_options* options) {
  handle.update(weights_of(tensors, count, options, handle.device()), required("prefix", prefix),
                options_of(options));
}

void report(const Plan& plan, std::size_t* workspace_bytes, bool* is_fused) {
  if (workspace_bytes != nullptr) *workspace_bytes = plan.workspace_bytes;
  if (is_fused != nullptr) *is_fused = plan.path == Path::kFused;
}

}  // namespace
}  // namespace switchglu::c

// NOLINTBEGIN(google-build-using-namespace): C's names are global
using namespace switchglu;
using namespace switchglu::c;
// NOLINTEND(google-build-using-namespace)

switchglu_status switchglu_layer_load(const char* path, const char* prefix,
                                      const switchglu_load_options* options,
                                      switchglu_layer** layer, switchglu_error* error) {
  return make("layer", layer, error, [&] {
    return SwitchGLU::load(required("path", path), required("prefix", prefix), options_of(options));
  });
}

switchglu_status switchglu_layer_from_weights(const switchglu_tensor* tensors, size_t count,
                                              const char* prefix,
                                              const switchglu_load_options* options,
                                              switchglu_layer** layer, switchglu_error* error) {
  return make("layer", layer, error, [&] {
    const LoadOptions own = options_of(options);
    return SwitchGLU::from_weights(weights_of(tensors, count, options, own.device),
                                   required("prefix", prefix), own);
  });
}

switchglu_status switchglu_layer_supports(int64_t num_experts, int64_t hidden_size,
                                          int64_t intermediate_size, int32_t top_k,
                                          switchglu_dtype dtype,
                                          const switchglu_load_options* options,
                                          switchglu_error* error) {
  return attempt(error, [&] {
    const Verdict verdict = SwitchGLU::supports(
        {num_experts, hidden_size, intermediate_size, top_k}, dtype_of(dtype), options_of(options));
    if (!verdict) refuse("{}", verdict.reason);
  });
}

switchglu_status switchglu_layer_update(switchglu_layer* layer, const switchglu_tensor* tensors,
                                        size_t count, const char* prefix,
                                        const switchglu_load_options* options,
                                        switchglu_error* error) {
  return attempt(error,
                 [&] { update(*required("layer", layer), tensors, count, prefix, options); });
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
    report(required("layer", layer)->plan(tokens, top_k, dtype_of(dtype)), workspace_bytes,
           is_fused);
  });
}

switchglu_status switchglu_layer_forward(const switchglu_layer* layer, int64_t tokens,
                                         int32_t top_k, switchglu_dtype dtype, const void* x,
                                         const int32_t* indices, const float* scores, void* y,
                                         void* workspace, size_t workspace_bytes, void* stream,
                                         switchglu_error* error) {
  return switchglu_layer_forward_mapped(layer, tokens, top_k, dtype, x, indices, scores, nullptr, 0,
                                        y, workspace, workspace_bytes, stream, error);
}

switchglu_status switchglu_layer_forward_mapped(const switchglu_layer* layer, int64_t tokens,
                                                int32_t top_k, switchglu_dtype dtype, const void* x,
                                                const int32_t* indices, const float* scores,
                                                const int32_t* expert_map, int64_t map_size,
                                                void* y, void* workspace, size_t workspace_bytes,
                                                void* stream, switchglu_error* error) {
  return attempt(error, [&] {
    const Device device = required("layer", layer)->device();
    const std::int64_t hidden_size = layer->hidden_size();
    const DType type = dtype_of(dtype);
    const Shape rows{tokens, hidden_size};
    const Shape slots{tokens, top_k};
    std::optional<TensorView> weights;
    if (scores != nullptr) weights = {scores, DType::kFloat32, slots, device};
    std::optional<TensorView> map;
    if (expert_map != nullptr) map = {expert_map, DType::kInt32, {map_size}, device};
    layer->forward({x, type, rows, device}, {indices, DType::kInt32, slots, device}, weights,
                   {y, type, weights ? rows : Shape{tokens, top_k, hidden_size}, device},
                   {workspace, workspace_bytes, stream}, Options::from_environment(), map);
  });
}

switchglu_status switchglu_route(const switchglu_routing_rule* rule, int64_t tokens,
                                 int64_t num_experts, switchglu_dtype dtype, const void* logits,
                                 const float* bias, int32_t* indices, float* scores,
                                 const char* device, void* stream, switchglu_error* error) {
  return attempt(error, [&] {
    const RoutingRule own = rule_of(rule);
    const Device home = device_of(device);
    std::optional<TensorView> offsets;
    if (bias != nullptr) offsets = {bias, DType::kFloat32, {num_experts}, home};
    route({logits, dtype_of(dtype), {tokens, num_experts}, home}, own, offsets,
          routes_of(indices, scores, {tokens, own.top_k}, home), stream);
  });
}

switchglu_status switchglu_block_load(const char* path, const char* prefix,
                                      const switchglu_routing_rule* rule,
                                      const switchglu_load_options* options,
                                      switchglu_block** block, switchglu_error* error) {
  return make("block", block, error, [&] {
    return MoeBlock::load(required("path", path), required("prefix", prefix), options_of(options),
                          rule == nullptr ? std::nullopt : std::optional(rule_of(rule)));
  });
}

switchglu_status switchglu_block_from_weights(const switchglu_tensor* tensors, size_t count,
                                              const char* prefix,
                                              const switchglu_routing_rule* rule,
                                              const switchglu_load_options* options,
                                              switchglu_block** block, switchglu_error* error) {
  return make("block", block, error, [&] {
    const LoadOptions own = options_of(options);
    return MoeBlock::from_weights(weights_of(tensors, count, options, own.device),
                                  required("prefix", prefix), rule_of(rule), own);
  });
}

switchglu_status switchglu_block_update(switchglu_block* block, const switchglu_tensor* tensors,
                                        size_t count, const char* prefix,
                                        const switchglu_load_options* options,
                                        switchglu_error* error) {
  return attempt(error,
                 [&] { update(*required("block", block), tensors, count, prefix, options); });
}

void switchglu_block_free(switchglu_block* block) { delete block; }

int64_t switchglu_block_num_experts(const switchglu_block* block) {
  return block == nullptr ? 0 : block->num_experts();
}

int64_t switchglu_block_hidden_size(const switchglu_block* block) {
  return block == nullptr ? 0 : block->hidden_size();
}

int32_t switchglu_block_top_k(const switchglu_block* block) {
  return block == nullptr ? 0 : block->rule().top_k;
}

switchglu_status switchglu_block_plan(const switchglu_block* block, int64_t tokens,
                                      switchglu_dtype dtype, size_t* workspace_bytes,
                                      bool* is_fused, switchglu_error* error) {
  return attempt(error, [&] {
    report(required("block", block)->plan(tokens, dtype_of(dtype)), workspace_bytes, is_fused);
  });
}

switchglu_status switchglu_block_forward(const switchglu_block* block, int64_t tokens,
                                         switchglu_dtype dtype, const void* x, void* y,
                                         void* workspace, size_t workspace_bytes, void* stream,
                                         switchglu_error* error) {
  return attempt(error, [&] {
    const Device device = required("block", block)->device();
    const Shape rows{tokens, block->hidden_size()};
    block->forward({x, dtype_of(dtype), rows, device}, {y, dtype_of(dtype), rows, device},
                   {workspace, workspace_bytes, stream});
  });
}

switchglu_status switchglu_block_route(const switchglu_block* block, int64_t tokens,
                                       switchglu_dtype dtype, const void* x, int32_t* indices,
                                       float* scores, void* workspace, size_t workspace_bytes,
                                       void* stream, switchglu_error* error) {
  return attempt(error, [&] {
    const Device device = required("block", block)->device();
    block->route({x, dtype_of(dtype), {tokens, block->hidden_size()}, device},
                 routes_of(indices, scores, {tokens, block->rule().top_k}, device),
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
