// The layer and the activations for C, and for languages that call C. Link with -lswitchglu_c.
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
  SWITCHGLU_INT8 = 8
};

/// A workspace starts on a multiple of this many bytes.
enum { SWITCHGLU_ALIGNMENT = 64 };

/// Zero or null leaves a field to the checkpoint, or else to the tensors' shapes.
typedef struct switchglu_load_options {
  size_t size;  ///< `sizeof(switchglu_load_options)`, so that later releases can add fields
  const char* device;
  const char* mode;        ///< "affine", "mxfp4", "mxfp8", "nvfp4", "fp8" or "none"
  const char* activation;  ///< "swiglu", "geglu", "clipped_swiglu" or "clamped_swiglu"
  int32_t group_size;
  int32_t bits;
  float swiglu_alpha;
  float swiglu_limit;
  int32_t first_expert;  ///< with the next, a share of the experts, which are then numbered from 0
  int32_t expert_count;
  int32_t batch_invariant;  ///< if not zero
  int32_t act_bits;         ///< 8 quantizes the activations in calls where that is quicker
} switchglu_load_options;

/// Stored weights in host memory, at any alignment.
typedef struct switchglu_tensor {
  const char* name;
  const void* data;
  switchglu_dtype dtype;
  int32_t rank;
  int64_t shape[4];
} switchglu_tensor;

/// It is immutable: any number of threads and streams may call it at once.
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

/// Computes `y`, [rows, columns], from `gate_up`, [rows, 2 * columns].
///
/// @param activation    as in `switchglu_load_options`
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
