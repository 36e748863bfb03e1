// The layer, the block, the router and the activations for C, and for languages that call C. Link
// with -lswitchglu_c.
//
// Arrays are contiguous, row-major and on the call's device. No call keeps a pointer that it is
// given, and none has state for a thread. A device is "cpu", "cuda" or "cuda:N", and null is "cpu".

#ifndef SWITCHGLU_C_API_H
#define SWITCHGLU_C_API_H

// NOLINTBEGIN(modernize-*, performance-enum-size, readability-identifier-naming): this is C

#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>

#ifdef __cplusplus
extern "C" {
#endif

typedef int32_t switchglu_status;
enum {
  SWITCHGLU_OK = 0,
  SWITCHGLU_INVALID_INPUT = 1,
  SWITCHGLU_FILE_NOT_FOUND = 2,
  SWITCHGLU_DEVICE_ERROR = 3,
  SWITCHGLU_OUT_OF_MEMORY = 4,
  SWITCHGLU_OTHER_ERROR = 5
};

/// Every call that can fail takes one, or null, and writes the cause there if it does.
typedef struct switchglu_error {
  char message[1024];
} switchglu_error;

typedef int32_t switchglu_dtype;
enum {
  SWITCHGLU_FLOAT32 = 0,
  SWITCHGLU_FLOAT16 = 1,
  SWITCHGLU_BFLOAT16 = 2,
  // The rest are only for stored weights.
  SWITCHGLU_FLOAT8_E4M3 = 3,
  SWITCHGLU_FLOAT8_E8M0 = 4,
  SWITCHGLU_UINT8 = 5,
  SWITCHGLU_INT32 = 6,
  SWITCHGLU_UINT32 = 7,
  SWITCHGLU_INT8 = 8,
  SWITCHGLU_INT64 = 9
};

/// The order of the rows of a fused `gate_up`.
typedef int32_t switchglu_gate_up_order;
enum { SWITCHGLU_GATE_FIRST = 1, SWITCHGLU_INTERLEAVED = 2 };

/// A workspace starts on a multiple of this many bytes.
enum { SWITCHGLU_ALIGNMENT = 64 };

/// Zero or null leaves a field to the checkpoint, or else to the tensors' shapes.
typedef struct switchglu_load_options {
  size_t size;  ///< `sizeof(switchglu_load_options)`, so that later releases can add fields
  const char* device;
  const char* mode;  ///< "affine", "mxfp4", "mxfp8", "nvfp4", "fp8" or "none"
  /// "swiglu", "geglu", "clipped_swiglu", "clamped_swiglu", or "relu2" for experts without a gate
  const char* activation;
  int32_t group_size;
  int32_t bits;
  float swiglu_alpha;
  float swiglu_limit;
  int32_t first_expert;  ///< with the next, a share of the experts, which are then numbered from 0
  int32_t expert_count;
  int32_t batch_invariant;          ///< if not zero
  int32_t act_bits;                 ///< 8 quantizes the activations in calls where that is quicker
  const char* quantization_config;  ///< as JSON, in the place of config.json's
  switchglu_gate_up_order gate_up_order;
  int32_t tensors_on_device;  ///< if not zero; all work that writes them must have finished
} switchglu_load_options;

/// Stored weights at any alignment: in host memory, or on `device` with `tensors_on_device`.
typedef struct switchglu_tensor {
  const char* name;
  const void* data;
  switchglu_dtype dtype;
  int32_t rank;
  int64_t shape[4];
} switchglu_tensor;

/// Any number of threads and streams may call it at once.
typedef struct switchglu_layer switchglu_layer;

/// Loads a layer from a checkpoint folder or one .safetensors file. `options` may be null. On
/// failure `*layer` is null.
switchglu_status switchglu_layer_load(const char* path, const char* prefix,
                                      const switchglu_load_options* options,
                                      switchglu_layer** layer, switchglu_error* error);
/// Likewise from tensors with a checkpoint's names, which the layer copies.
switchglu_status switchglu_layer_from_weights(const switchglu_tensor* tensors, size_t count,
                                              const char* prefix,
                                              const switchglu_load_options* options,
                                              switchglu_layer** layer, switchglu_error* error);
/// Returns `SWITCHGLU_OK` if a layer that `options` describes would load and take an `x` of
/// `dtype`. Otherwise `error` says why not. Without a format in `options`, the weights are of
/// `dtype`.
switchglu_status switchglu_layer_supports(int64_t num_experts, int64_t hidden_size,
                                          int64_t intermediate_size, int32_t top_k,
                                          switchglu_dtype dtype,
                                          const switchglu_load_options* options,
                                          switchglu_error* error);
/// Overwrites the weights at their address, so that a captured CUDA graph computes with the new
/// ones. The layer keeps its device, and the settings that `options` leaves out. This waits for the
/// device, and no call may start before it returns. A refusal changes nothing.
switchglu_status switchglu_layer_update(switchglu_layer* layer, const switchglu_tensor* tensors,
                                        size_t count, const char* prefix,
                                        const switchglu_load_options* options,
                                        switchglu_error* error);
/// Once the work of its calls is done. Null is fine.
void switchglu_layer_free(switchglu_layer* layer);

// Each is 0 for a null layer.
int64_t switchglu_layer_num_experts(const switchglu_layer* layer);
int64_t switchglu_layer_hidden_size(const switchglu_layer* layer);
int64_t switchglu_layer_intermediate_size(const switchglu_layer* layer);

/// Gives the workspace that a call needs, and whether it takes the fused path; either result may be
/// null. The largest call's workspace serves all.
switchglu_status switchglu_layer_plan(const switchglu_layer* layer, int64_t tokens, int32_t top_k,
                                      switchglu_dtype dtype, size_t* workspace_bytes,
                                      bool* is_fused, switchglu_error* error);

/// Neither allocates nor waits for the GPU, so a CUDA graph can capture it.
///
/// @param x          [tokens, hidden size] of `dtype`
/// @param indices    [tokens, top_k]; an id that is no expert's contributes zero
/// @param scores     [tokens, top_k], or null
/// @param y          like x, or without scores each expert's row: [tokens, top_k, hidden size]
/// @param workspace  may hold anything; calls that may overlap in time each need their own
/// @param stream     a `cudaStream_t`; the CPU ignores it, and has finished when this returns
switchglu_status switchglu_layer_forward(const switchglu_layer* layer, int64_t tokens,
                                         int32_t top_k, switchglu_dtype dtype, const void* x,
                                         const int32_t* indices, const float* scores, void* y,
                                         void* workspace, size_t workspace_bytes, void* stream,
                                         switchglu_error* error);
/// Does the same for a rank that holds some of a model's experts, with no further launch.
///
/// @param expert_map  [map_size] or null: each id's expert in this layer, or -1 for another rank's.
///                    An id outside the map contributes zero.
switchglu_status switchglu_layer_forward_mapped(const switchglu_layer* layer, int64_t tokens,
                                                int32_t top_k, switchglu_dtype dtype, const void* x,
                                                const int32_t* indices, const float* scores,
                                                const int32_t* expert_map, int64_t map_size,
                                                void* y, void* workspace, size_t workspace_bytes,
                                                void* stream, switchglu_error* error);

/// How a token's logits become its experts and their scores.
typedef struct switchglu_routing_rule {
  size_t size;          ///< `sizeof(switchglu_routing_rule)`
  const char* scoring;  ///< "softmax" (if null), "sigmoid" or "sqrt_softplus"
  int32_t top_k;
  int32_t normalize;   ///< if not zero, the chosen scores are divided by their sum
  int32_t groups;      ///< equal runs of experts; 0 means 1
  int32_t top_groups;  ///< how many of the best groups the experts are chosen from; 0 means 1
  double scale;        ///< multiplies the scores last; 0 means 1
} switchglu_routing_rule;

/// Chooses each token's experts in one kernel, the best first.
///
/// @param logits   [tokens, num_experts] of `dtype`
/// @param bias     [num_experts], added to the scores only to choose, or null; not for softmax
/// @param indices  [tokens, top_k]
/// @param scores   [tokens, top_k]
switchglu_status switchglu_route(const switchglu_routing_rule* rule, int64_t tokens,
                                 int64_t num_experts, switchglu_dtype dtype, const void* logits,
                                 const float* bias, int32_t* indices, float* scores,
                                 const char* device, void* stream, switchglu_error* error);

/// A router, its experts and any shared expert. Its functions work like the layer's.
typedef struct switchglu_block switchglu_block;

/// `prefix` holds both router and experts. With a null `rule`, the model's family gives it.
switchglu_status switchglu_block_load(const char* path, const char* prefix,
                                      const switchglu_routing_rule* rule,
                                      const switchglu_load_options* options,
                                      switchglu_block** block, switchglu_error* error);
switchglu_status switchglu_block_from_weights(const switchglu_tensor* tensors, size_t count,
                                              const char* prefix,
                                              const switchglu_routing_rule* rule,
                                              const switchglu_load_options* options,
                                              switchglu_block** block, switchglu_error* error);
switchglu_status switchglu_block_update(switchglu_block* block, const switchglu_tensor* tensors,
                                        size_t count, const char* prefix,
                                        const switchglu_load_options* options,
                                        switchglu_error* error);
void switchglu_block_free(switchglu_block* block);

int64_t switchglu_block_num_experts(const switchglu_block* block);
int64_t switchglu_block_hidden_size(const switchglu_block* block);
int32_t switchglu_block_top_k(const switchglu_block* block);

/// The workspace serves both of the next two functions.
switchglu_status switchglu_block_plan(const switchglu_block* block, int64_t tokens,
                                      switchglu_dtype dtype, size_t* workspace_bytes,
                                      bool* is_fused, switchglu_error* error);
/// `x` and `y` are [tokens, hidden size] of `dtype`.
switchglu_status switchglu_block_forward(const switchglu_block* block, int64_t tokens,
                                         switchglu_dtype dtype, const void* x, void* y,
                                         void* workspace, size_t workspace_bytes, void* stream,
                                         switchglu_error* error);
/// Runs only the router. `indices` and `scores` are [tokens, top_k].
switchglu_status switchglu_block_route(const switchglu_block* block, int64_t tokens,
                                       switchglu_dtype dtype, const void* x, int32_t* indices,
                                       float* scores, void* workspace, size_t workspace_bytes,
                                       void* stream, switchglu_error* error);

/// Computes `y`, [rows, columns], from `gate_up`, [rows, 2 * columns].
///
/// @param activation    as in `switchglu_load_options`, but not "relu2"
/// @param swiglu_alpha  0 for that activation's own, and likewise the limit
/// @param interleaved   whether gate and up alternate, rather than gate filling the first half
switchglu_status switchglu_gated_activation(const char* activation, float swiglu_alpha,
                                            float swiglu_limit, bool interleaved, int64_t rows,
                                            int64_t columns, switchglu_dtype dtype,
                                            const void* gate_up, void* y, const char* device,
                                            void* stream, switchglu_error* error);

#ifdef __cplusplus
}
#endif

// NOLINTEND(modernize-*, performance-enum-size, readability-identifier-naming)

#endif
