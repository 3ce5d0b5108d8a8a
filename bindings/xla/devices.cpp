#include "devices.hpp"

#include <mutex>
#include <sstream>

namespace fp8rt::ffi {
namespace {

struct Registry {
  std::shared_mutex mutex;
  std::string compiler_path;
  std::map<fp8rt_context*, Device> by_context;
  std::map<std::string, Device*> by_name;

  Device& serve(const std::string& name, fp8rt_context* context) {
    return *(by_name[name] = &by_context.try_emplace(context, context).first->second);
  }
};

Registry& registry() {
  static Registry& never_destroyed = *new Registry;
  return never_destroyed;
}

/// An explanation has an indented line for each launch, which begins with its kernel.
std::string kernels_of(const fp8rt_plan* plan) {
  uint64_t size = 0;
  checked(fp8rt_plan_explain, plan, nullptr, 0, &size);
  std::string explanation(size, '\0');
  checked(fp8rt_plan_explain, plan, explanation.data(), size, &size);

  std::istringstream lines(explanation);
  std::string kernels;
  for (std::string line; std::getline(lines, line);) {
    const size_t first = line.find_first_not_of(' ');
    const size_t end = line.find(" | grid ");
    if (end != std::string::npos) kernels += line.substr(first, end - first) + '\n';
  }
  return kernels;
}

}  // namespace

Device& Device::named(const std::string& name) {
  Registry& all = registry();
  {
    const std::shared_lock lock(all.mutex);
    if (const auto found = all.by_name.find(name); found != all.by_name.end()) {
      return *found->second;
    }
  }
  const std::scoped_lock lock(all.mutex);
  if (all.by_name.contains(name)) return *all.by_name.at(name);
  const fp8rt_context_options options{
      .struct_size = sizeof options,
      .device = name.c_str(),
      .compiler_path = all.compiler_path.empty() ? nullptr : all.compiler_path.c_str()};
  fp8rt_context* context = nullptr;
  checked(fp8rt_context_create, &options, &context);
  return all.serve(name, context);
}

void Device::lend(fp8rt_context* context) {
  fp8rt_context_info info{.struct_size = sizeof info};
  checked(fp8rt_context_describe, context, &info);
  const std::scoped_lock lock(registry().mutex);
  registry().serve(info.device, context);
}

void Device::set_compiler_path(const std::string& path) {
  const std::scoped_lock lock(registry().mutex);
  registry().compiler_path = path;
}

const Device::Prepared& Device::prepare(std::string_view description) {
  {
    const std::shared_lock lock(mutex_);
    if (const auto found = prepared_.find(description); found != prepared_.end()) {
      return found->second;
    }
  }
  Prepared prepared{Call(context_, description), 0};
  const auto plan = create<fp8rt_plan>(fp8rt_plan_create, context_);
  prepared.call.submit(nullptr, {.struct_size = sizeof(fp8rt_run), .plan = plan.get()});
  // fp8rt_plan_prepare would compile for every smaller M too, and XLA's shapes never change.
  if (const std::string kernels = kernels_of(plan.get()); !kernels.empty()) {
    checked(fp8rt_kernels_compile, context_, kernels.c_str());
  }
  checked(fp8rt_plan_workspace, plan.get(), &prepared.workspace_bytes);
  const std::scoped_lock lock(mutex_);
  return prepared_.try_emplace(std::string(description), std::move(prepared)).first->second;
}

void Device::execute(std::string_view description, const Buffers& buffers, Buffer workspace,
                     uint64_t stream) {
  const auto& [call, workspace_bytes] = prepare(description);
  // The CPU's need grows with its threads, so an executable from another machine or context may
  // bring too little. The library then takes scratch of its own.
  if (workspace.bytes < workspace_bytes || workspace.bytes == 0) workspace = {};
  call.submit(&buffers, {.struct_size = sizeof(fp8rt_run),
                         .stream = stream,
                         .workspace = workspace.address,
                         .workspace_bytes = workspace.bytes});
}

}  // namespace fp8rt::ffi
