#include "jit/shared_library.hpp"

#include <dlfcn.h>
#include <link.h>

#include "core/error.hpp"
#include "jit/files.hpp"

namespace fp8rt::jit {

SharedLibrary::SharedLibrary(const std::string& name)
    : handle_(dlopen(name.c_str(), RTLD_NOW | RTLD_LOCAL)) {
  if (handle_ != nullptr) return;
  const char* reason = dlerror();
  failure_ = reason != nullptr ? reason : name + ": cannot be loaded";
}

bool SharedLibrary::is_loaded(const std::string& name) {
  return dlopen(name.c_str(), RTLD_LAZY | RTLD_NOLOAD) != nullptr;
}

std::string SharedLibrary::path() const {
  link_map* object = nullptr;
  const bool known = dlinfo(handle_, RTLD_DI_LINKMAP, static_cast<void*>(&object)) == 0;
  return known ? real_path(object->l_name) : "";
}

void SharedLibrary::report_missing(const char* symbol) const {
  fail(FP8RT_UNAVAILABLE, is_open() ? concat("it has no ", symbol) : failure_);
}

void* SharedLibrary::find(const char* symbol) const { return dlsym(handle_, symbol); }

std::string own_file() {
  struct Wanted {
    ElfW(Addr) address;
    const char* file;
  };
  Wanted search{reinterpret_cast<ElfW(Addr)>(&own_file), ""};
  // dladdr would name the program by argv[0], which need not be its path.
  dl_iterate_phdr(
      [](dl_phdr_info* object, size_t /*size*/, void* data) {
        auto& wanted = *static_cast<Wanted*>(data);
        for (size_t i = 0; i < object->dlpi_phnum; ++i) {
          const auto& segment = object->dlpi_phdr[i];
          const auto offset = wanted.address - object->dlpi_addr - segment.p_vaddr;
          if (segment.p_type == PT_LOAD && offset < segment.p_memsz) {
            wanted.file = object->dlpi_name;
            return 1;
          }
        }
        return 0;
      },
      &search);
  return real_path(*search.file != '\0' ? search.file : "/proc/self/exe");
}

}  // namespace fp8rt::jit
