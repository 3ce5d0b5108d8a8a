/* Linear layers in FP8 with delayed scaling. The same code runs on a GPU and on the CPU. */
#include <stdlib.h>

#include "layers.h"

/* A layer's tensors. The two saved ones are FP8, and take the forward pass to the backward one. */
enum { X, W, BIAS, Y, GRAD_Y, GRAD_X, GRAD_W, GRAD_BIAS, SAVED_X, SAVED_W, TENSORS };

typedef struct {
  fp8rt_linear_options options;
  fp8rt_tensor* tensors[TENSORS];
} Layer;

typedef struct {
  Layer layers[LAYERS];
  fp8rt_scaler* scalers[3 * LAYERS];
  fp8rt_group* group;
} Network;

static fp8rt_tensor* create_floats(fp8rt_context* context, int height, int width) {
  const fp8rt_tensor_desc desc = {sizeof desc, FP8RT_FLOAT32, .rows = height, .cols = width};
  fp8rt_tensor* tensor = NULL;
  check(fp8rt_tensor_create(context, &desc, &tensor, &error));
  return tensor;
}

/* Its scale comes from earlier steps. Each tensor's amax is recorded for the later ones. */
static fp8rt_scaler* create_scaler(fp8rt_context* context, fp8rt_dtype format) {
  const fp8rt_scaler_desc desc = {sizeof desc, FP8RT_SCALING_DELAYED, format, .history = 16};
  fp8rt_scaler* scaler = NULL;
  check(fp8rt_scaler_create(context, &desc, &scaler, &error));
  return scaler;
}

static Layer create_layer(fp8rt_context* context, int inputs, int outputs) {
  /* The forward pass needs e4m3's precision, and gradients need e5m2's range. */
  fp8rt_formats native = {.struct_size = sizeof native};
  check(fp8rt_context_native_formats(context, &native, &error));
  Layer layer = {{sizeof layer.options, .input_scaler = create_scaler(context, native.e4m3),
                  .weight_scaler = create_scaler(context, native.e4m3),
                  .gradient_scaler = create_scaler(context, native.e5m2)}};
  fp8rt_tensor** t = layer.tensors;
  t[X] = create_floats(context, BATCH, inputs);
  t[W] = create_floats(context, outputs, inputs);
  t[BIAS] = create_floats(context, 1, outputs);
  t[Y] = create_floats(context, BATCH, outputs);
  t[GRAD_X] = create_floats(context, BATCH, inputs);
  t[GRAD_W] = create_floats(context, outputs, inputs);
  t[GRAD_BIAS] = create_floats(context, 1, outputs);
  t[GRAD_Y] = create_floats(context, BATCH, outputs);

  fp8rt_tensor_desc saved_x = {sizeof saved_x};
  fp8rt_tensor_desc saved_w = {sizeof saved_w};
  check(fp8rt_linear_describe_saved(t[X], t[W], &saved_x, &saved_w, &layer.options, &error));
  check(fp8rt_tensor_create(context, &saved_x, &t[SAVED_X], &error));
  check(fp8rt_tensor_create(context, &saved_w, &t[SAVED_W], &error));
  return layer;
}

static uint64_t bytes_of(const fp8rt_tensor* floats) {
  fp8rt_tensor_desc desc = {sizeof desc};
  check(fp8rt_tensor_describe(floats, &desc, &error));
  return (uint64_t)(desc.rows * desc.cols) * sizeof(float);
}

static void upload(fp8rt_tensor* floats, const float* host) {
  check(fp8rt_tensor_upload(floats, host, bytes_of(floats), NULL, &error));
}

static void download(const fp8rt_tensor* floats, float* host) {
  check(fp8rt_tensor_download(floats, host, bytes_of(floats), NULL, &error));
}

static void forward(void* self, int index, const float* x, const float* w, const float* bias,
                    float* y) {
  const Layer* layer = &((Network*)self)->layers[index];
  fp8rt_tensor* const* t = layer->tensors;
  upload(t[X], x);
  upload(t[W], w);
  upload(t[BIAS], bias);
  check(fp8rt_linear_forward(t[X], t[W], t[BIAS], t[Y], t[SAVED_X], t[SAVED_W], &layer->options,
                             NULL, &error));
  download(t[Y], y);
}

static void backward(void* self, int index, const float* g, float* dx, float* dw, float* dbias) {
  const Layer* layer = &((Network*)self)->layers[index];
  fp8rt_tensor* const* t = layer->tensors;
  upload(t[GRAD_Y], g);
  check(fp8rt_linear_backward(t[GRAD_Y], t[SAVED_X], t[SAVED_W], dx != NULL ? t[GRAD_X] : NULL,
                              t[GRAD_W], t[GRAD_BIAS], &layer->options, NULL, &error));
  if (dx != NULL) download(t[GRAD_X], dx);
  download(t[GRAD_W], dw);
  download(t[GRAD_BIAS], dbias);
}

/* One launch moves every recorded amax into its history, and every scale follows. */
static void end_step(void* self) {
  check(fp8rt_group_update(((Network*)self)->group, NULL, NULL, &error));
}

static void destroy(void* self) {
  Network* network = self;
  for (int i = 0; i < LAYERS; ++i) {
    for (int j = 0; j < TENSORS; ++j) fp8rt_tensor_destroy(network->layers[i].tensors[j]);
  }
  for (int i = 0; i < 3 * LAYERS; ++i) fp8rt_scaler_destroy(network->scalers[i]);
  fp8rt_group_destroy(network->group);
  free(network);
}

Layers fp8_layers(fp8rt_context* context) {
  Network* network = allocate_or_exit(sizeof *network);
  int count = 0;
  for (int i = 0; i < LAYERS; ++i) {
    const Layer layer = create_layer(context, WIDTHS[i], WIDTHS[i + 1]);
    network->layers[i] = layer;
    network->scalers[count++] = layer.options.input_scaler;
    network->scalers[count++] = layer.options.weight_scaler;
    network->scalers[count++] = layer.options.gradient_scaler;
  }
  check(fp8rt_group_create(context, network->scalers, count, &network->group, &error));
  return (Layers){network, forward, backward, end_step, destroy};
}
