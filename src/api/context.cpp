#include "api/handles.hpp"

using namespace fp8rt;
using namespace fp8rt::api;

namespace {

int count_from(const char* name, int value) {
  if (value < 0) invalid(name, " is ", value, ", but cannot be negative");
  return value;
}

Settings settings_from(const fp8rt_context_options* given) {
  const fp8rt_context_options options = read_struct("options", given);
  check_enum("log_level", options.log_level, FP8RT_LOG_DEBUG, "fp8rt_log_level");
  return {.log = std::make_shared<Log>(options.log, options.log_user, options.log_level),
          .device = std::string(text_or_empty(options.device)),
          .offline_architecture = std::string(text_or_empty(options.offline_architecture)),
          .cache_dir = std::string(text_or_empty(options.cache_dir)),
          .compiler_path = std::string(text_or_empty(options.compiler_path)),
          .cache_limit_bytes = options.cache_limit_bytes,
          .bake_cache = options.bake_cache != 0,
          .cpu_threads = count_from("cpu_threads", options.cpu_threads),
          .max_multiprocessors = count_from("max_multiprocessors", options.max_multiprocessors),
          .ignore_tuning = options.ignore_tuning != 0,
          .check_addresses = options.check_addresses != 0,
          .batch_invariant = options.batch_invariant != 0,
          .exclusive_device = options.exclusive_device != 0};
}

}  // namespace

FP8RT_EXPORT fp8rt_status fp8rt_context_create(const fp8rt_context_options* options,
                                               fp8rt_context** context, fp8rt_error* error) {
  return guard(__func__, error, [&] {
    create("context", context,
           [&] { return fp8rt_context{ops::open_context(settings_from(options))}; });
    // Last, so that a failure leaves `log_user` with the caller.
    context_of(*context)->settings().log->release_with(read_struct("options", options).log_release);
  });
}

FP8RT_EXPORT void fp8rt_context_destroy(fp8rt_context* context) { delete context; }

FP8RT_EXPORT fp8rt_status fp8rt_context_describe(const fp8rt_context* context,
                                                 fp8rt_context_info* info, fp8rt_error* error) {
  return guard(__func__, error, [&] {
    const DeviceInfo device = context_of(context)->backend().info();
    fp8rt_context_info value{.processors = device.processors,
                             .memory_bytes = device.memory_bytes,
                             .kernels_compiled = device.kernels_compiled,
                             .kernels_from_cache = device.kernels_from_cache};
    write_field(value.device, sizeof value.device, device.device);
    write_field(value.architecture, sizeof value.architecture, device.architecture);
    write_field(value.name, sizeof value.name, device.name);
    write_struct("info", info, value);
  });
}

FP8RT_EXPORT fp8rt_status fp8rt_context_native_formats(const fp8rt_context* context,
                                                       fp8rt_formats* formats, fp8rt_error* error) {
  return guard(__func__, error, [&] {
    const NativeFormats native = context_of(context)->backend().native_formats();
    write_struct("formats", formats,
                 {.e4m3 = native.fnuz ? FP8RT_E4M3FNUZ : FP8RT_E4M3FN,
                  .e5m2 = native.fnuz ? FP8RT_E5M2FNUZ : FP8RT_E5M2,
                  .in_hardware = native.in_hardware ? 1 : 0});
  });
}

FP8RT_EXPORT fp8rt_status fp8rt_system_describe(const fp8rt_context_options* options, char* buffer,
                                                uint64_t capacity, uint64_t* size,
                                                fp8rt_error* error) {
  return guard(__func__, error, [&] {
    write_text(ops::describe_system(settings_from(options)), buffer, capacity, size);
  });
}

FP8RT_EXPORT fp8rt_status fp8rt_kernels_list(const fp8rt_context* context, fp8rt_space space,
                                             char* buffer, uint64_t capacity, uint64_t* size,
                                             fp8rt_error* error) {
  return guard(__func__, error, [&] {
    write_lines(context_of(context)->backend().list_kernels(space_from(space)), buffer, capacity,
                size);
  });
}

FP8RT_EXPORT fp8rt_status fp8rt_kernels_compile(fp8rt_context* context, const char* lines,
                                                fp8rt_error* error) {
  return guard(__func__, error, [&] {
    context_of(context)->backend().compile_kernels(split(&required("lines", lines), '\n'));
  });
}
