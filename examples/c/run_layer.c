// Runs two tokens through one layer of a checkpoint, on the CPU.
//
//     cc run_layer.c -o run_layer -lswitchglu_c
//     ./run_layer tests/data/models/gpt_oss model.layers.0.mlp.experts

#include <stdio.h>
#include <stdlib.h>
#include <switchglu/c_api.h>

enum { kTokens = 2, kTopK = 2 };

static void check(switchglu_status status, const switchglu_error* error) {
  if (status == SWITCHGLU_OK) return;
  fprintf(stderr, "%s\n", error->message);
  exit(1);
}

static void* allocate(size_t bytes) {
  void* memory =
      aligned_alloc(SWITCHGLU_ALIGNMENT, (bytes / SWITCHGLU_ALIGNMENT + 1) * SWITCHGLU_ALIGNMENT);
  if (memory == NULL) abort();
  return memory;
}

int main(int argc, char** argv) {
  if (argc != 3) {
    fprintf(stderr, "usage: run_layer CHECKPOINT PREFIX\n");
    return 2;
  }
  switchglu_error error;
  switchglu_layer* layer = NULL;
  const switchglu_load_options options = {.size = sizeof options, .device = "cpu"};
  check(switchglu_layer_load(argv[1], argv[2], &options, &layer, &error), &error);

  const int64_t hidden = switchglu_layer_hidden_size(layer);
  float* x = allocate(sizeof(float) * kTokens * hidden);
  float* y = allocate(sizeof(float) * kTokens * hidden);
  for (int64_t i = 0; i < kTokens * hidden; ++i) x[i] = (float)(i % 7 - 3) / 4;
  const int32_t indices[kTokens * kTopK] = {0, 1, 1, -1};  // The second token has only one expert.
  const float scores[kTokens * kTopK] = {0.75F, 0.25F, 1.0F, 0.0F};

  size_t bytes = 0;
  bool is_fused = false;
  check(switchglu_layer_plan(layer, kTokens, kTopK, SWITCHGLU_FLOAT32, &bytes, &is_fused, &error),
        &error);
  void* workspace = allocate(bytes);
  check(switchglu_layer_forward(layer, kTokens, kTopK, SWITCHGLU_FLOAT32, x, indices, scores, y,
                                workspace, bytes, /*stream=*/NULL, &error),
        &error);

  printf("path=%s\n", is_fused ? "fused" : "gather_qmm");
  for (int token = 0; token < kTokens; ++token) {
    printf("y[%d] = %g, ...\n", token, y[token * hidden]);
  }
  free(workspace);
  free(y);
  free(x);
  switchglu_layer_free(layer);
  return 0;
}
