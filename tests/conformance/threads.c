// Handles that are shared among threads. The other threads call the library alone, and the
// test's own thread looks at what they did.
#include <dlfcn.h>
#include <pthread.h>
#include <stdio.h>
#include <string.h>

#include "support/cmocka_headers.h"
#include "support/product.h"
#include "support/scaler.h"

enum { kThreads = 8 };

typedef struct {
  Scaler* scaler;
  Quantizing call;
  Product product;
  const fp8rt_run* run;
  fp8rt_graph* graph;
  fp8rt_error error;
} Job;

static void run_on_threads(void* (*work)(void*), Job* jobs, int count) {
  pthread_t threads[kThreads];
  for (int i = 0; i < count; ++i) {
    jobs[i].error = SIZED(fp8rt_error);
    EXPECT(pthread_create(&threads[i], NULL, work, &jobs[i]) == 0);
  }
  for (int i = 0; i < count; ++i) {
    pthread_join(threads[i], NULL);
    if (jobs[i].error.status != FP8RT_OK) mismatch("thread %d: %s", i, jobs[i].error.message);
  }
}

static Job new_job(Scaler* scaler, const Product* product, float magnitude) {
  const Problem* problem = &product->problem;
  Matrix* x = new_matrix("x", FP8RT_BFLOAT16, problem->m, problem->k, (Layout){kAligned});
  fill_normal(x, magnitude);
  Job job = {scaler, {x, new_output(scaler, x->rows, x->cols, FP8RT_BLOCK_TENSOR)}, *product};
  job.product.a = job.call.out;
  job.product.out = new_matrix("out", FP8RT_FLOAT32, problem->m, problem->n, (Layout){kAligned});
  job.run = new_stream();
  return job;
}

static void expect_job(const Job* job) {
  expect_quantized(job->scaler, job->call);
  expect_product(&job->product);
}

static void* quantize_and_multiply(void* argument) {
  Job* job = argument;
  const Product* product = &job->product;
  fp8rt_quantize(job->scaler->handle, job->call.x->tensor, product->a->tensor, NULL, NULL, job->run,
                 &job->error);
  fp8rt_matmul(product->a->tensor, product->b->tensor, product->out->tensor, NULL, job->run,
               &job->error);
  return NULL;
}

static void* repeat_and_wait(void* argument) {
  Job* job = argument;
  for (int repeat = 0; repeat < 6; ++repeat) quantize_and_multiply(job);
  fp8rt_synchronize(context, job->run->stream, &job->error);
  return NULL;
}

// In a new context, so that they also race to load its kernels.
TEST(threads, many_share_a_context_a_scaler_and_a_weight) {
  context = new_context(SIZED(fp8rt_context_options));
  Scaler* scaler = new_scaler(delayed_desc(FP8RT_E4M3FN, 2));
  const Product* product = new_product((Problem){200, 264, 300, .weight_layout = {kOddPitch}});
  Job jobs[kThreads];
  for (int i = 0; i < kThreads; ++i) jobs[i] = new_job(scaler, product, (float)(1 + i));
  run_on_threads(repeat_and_wait, jobs, kThreads);
  for (int i = 0; i < kThreads; ++i) expect_job(&jobs[i]);
  expect_state(scaler);
}

static void* begin_recording(void* argument) {
  Job* job = argument;
  fp8rt_graph_begin(context, job->run->stream, &job->graph, &job->error);
  return NULL;
}

static void* end_recording(void* argument) {
  Job* job = argument;
  fp8rt_graph_end(job->graph, &job->error);
  return NULL;
}

static void* launch_and_destroy(void* argument) {
  Job* job = argument;
  fp8rt_graph_launch(job->graph, job->run->stream, &job->error);
  fp8rt_synchronize(context, job->run->stream, &job->error);
  fp8rt_graph_destroy(job->graph);
  return NULL;
}

// As happens to a goroutine.
TEST(threads, each_step_of_a_graph_may_be_on_another_thread) {
  Job job =
      new_job(new_scaler(dynamic_desc(FP8RT_E4M3FN)), new_product((Problem){200, 264, 300}), 1);
  run_on_threads(repeat_and_wait, &job, 1);
  fill_poison(job.call.out->codes);
  fill_poison(job.product.out);
  run_on_threads(begin_recording, &job, 1);
  run_on_threads(quantize_and_multiply, &job, 1);
  run_on_threads(end_recording, &job, 1);
  run_on_threads(launch_and_destroy, &job, 1);
  expect_job(&job);
}

// The little of the CUDA driver that it takes to see which context is current.
static struct {
  int (*get_current)(void** current);
  int (*create)(void** created, unsigned flags, int device);
  int (*destroy)(void* destroyed);
} cuda;

static bool on_cuda(void) { return strncmp(context_info().device, "cuda", 4) == 0; }

static void open_cuda(void) {
  void* driver = dlopen("libcuda.so.1", RTLD_NOW);
  *(void**)&cuda.get_current = dlsym(driver, "cuCtxGetCurrent");
  *(void**)&cuda.create = dlsym(driver, "cuCtxCreate_v2");
  *(void**)&cuda.destroy = dlsym(driver, "cuCtxDestroy_v2");
}

static void* current_cuda_context(void) {
  void* current = NULL;
  if (cuda.get_current) cuda.get_current(&current);
  return current;
}

static void* context_left_current;

static void* use_and_destroy(void* argument) {
  Job* job = argument;
  quantize_and_multiply(job);
  fp8rt_scaler_destroy(job->scaler->handle);
  context_left_current = current_cuda_context();
  return NULL;
}

TEST(threads, handles_outlive_their_context_and_move_to_a_new_thread) {
  if (on_cuda()) open_cuda();
  context = new_context(SIZED(fp8rt_context_options));
  Scaler* scaler = new_scaler(static_desc(FP8RT_E4M3FN, 0.02F));
  OK(fp8rt_scaler_create, context, &scaler->model.desc, &scaler->handle);
  Job job = new_job(scaler, new_product((Problem){200, 264, 300}), 1);
  job.run = NULL;
  destroy_now(context);
  context = new_context(SIZED(fp8rt_context_options));
  run_on_threads(use_and_destroy, &job, 1);
  EXPECT(context_left_current == NULL);
  expect_job(&job);
}

TEST(threads, the_callers_cuda_context_stays_current) {
  if (!on_cuda()) {
    printf("This test needs an NVIDIA GPU.\n");
    skip();
  }
  open_cuda();
  void* callers = NULL;
  EXPECT(cuda.create(&callers, 0, 0) == 0);
  context = new_context(SIZED(fp8rt_context_options));
  Job job =
      new_job(new_scaler(dynamic_desc(FP8RT_E4M3FN)), new_product((Problem){200, 264, 300}), 1);
  job.error = SIZED(fp8rt_error);
  repeat_and_wait(&job);
  EXPECT(job.error.status == FP8RT_OK);
  expect_job(&job);
  EXPECT(callers != NULL && current_cuda_context() == callers);
  end_case();
  EXPECT(current_cuda_context() == callers);
  EXPECT(cuda.destroy(callers) == 0);
}
