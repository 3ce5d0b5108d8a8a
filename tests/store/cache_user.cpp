#include "cache_user.hpp"

#include <malloc.h>

#include <algorithm>
#include <array>
#include <cstdlib>

#include "tuning_support.hpp"

// NOLINTNEXTLINE(bugprone-reserved-identifier): a sanitizer's allocator offers it.
extern "C" [[gnu::weak]] size_t __sanitizer_get_current_allocated_bytes();

namespace fp8rt::test {
namespace {

constexpr std::string_view kLabelStart = "kernel ";
constexpr std::string_view kBand = "band=";

class OptionalCompiler final : public StubCompiler {
 public:
  explicit OptionalCompiler(bool is_present) : is_present_(is_present) {}

  std::string identity() override { return is_present_ ? StubCompiler::identity() : ""; }
  bool load() override { return is_present_; }

 private:
  bool is_present_;
};

std::string label_of(int kernel) { return concat(kLabelStart, kernel / 10, kernel % 10); }
Matmul step_of(int problem) { return matmul_of(128, 4096, 128 * i64{problem + 1}); }

std::vector<fs::path> foreign_files() {
  std::vector<fs::path> paths;
  for (const auto& [part, own, other] :
       {std::array{"kernels", ".kernel", ".tuning"}, std::array{"tuning", ".tuning", ".kernel"}}) {
    const std::string stem = cache_folder() / part / "0123456789abcdef-0123456789abcdef";
    paths.insert(paths.end(), {stem + other, stem + own + ".tmp"});
  }
  return paths;
}

}  // namespace

struct CacheUser::Parts {
  Parts(const Role& role, const std::shared_ptr<Log>& log)
      : builder(std::make_unique<OptionalCompiler>(role.has_compiler), "sm_90",
                {.log = log, .cache_limit_bytes = role.limit_bytes, .bake_cache = role.bakes}) {}

  jit::Builder builder;
  gpu::KernelLibrary kernels{builder, nullptr};
  gpu::TuningStore store{builder.cache(), kernels, traits()};
};

CacheUser::CacheUser(const Role& role) {
  const auto hear = [](void* user, fp8rt_log_level level, const char* message) {
    auto& self = *static_cast<CacheUser*>(user);
    if (level == FP8RT_LOG_WARNING) self.warnings_.emplace_back(message);
    if (std::string_view(message).starts_with("ignoring")) ++self.ignored_;
  };
  parts_ = std::make_unique<Parts>(role, std::make_shared<Log>(hear, this, FP8RT_LOG_INFO));
}

CacheUser::~CacheUser() = default;

bool CacheUser::builds(int kernel) {
  const std::string source(4096, 's');
  const std::string label = label_of(kernel);
  return parts_->builder.build({label, {{"kernel.cu", source}}}) ==
         concat(StubCompiler::kMagic, label);
}

uint64_t CacheUser::compiled() const { return parts_->builder.compiled(); }

void CacheUser::tune(int problem, int version) {
  parts_->store.store(step_of(problem), gpu::matmul::Choice::parse(
                                            concat("tile=128x256x128 ", kBand, version), traits()));
}

std::vector<int> CacheUser::winners(int problem) {
  std::vector<int> versions;
  for (const gpu::matmul::Choice& winner : parts_->store.stored(step_of(problem))) {
    const std::string line = concat(winner);
    versions.push_back(std::stoi(line.substr(line.find(kBand) + kBand.size())));
  }
  return versions;
}

std::string CacheUser::describe() const { return parts_->builder.cache().describe(); }

std::set<int> kernel_numbers() {
  std::set<int> numbers;
  for (const std::string& label : cached_kernels()) {
    if (!label.empty()) numbers.insert(std::stoi(label.substr(kLabelStart.size())));
  }
  return numbers;
}

fs::path kernel_file(int kernel) {
  for (const Entry& entry : cache_entries()) {
    if (entry.contents == label_of(kernel)) return entry.path;
  }
  return {};
}

int stored_version(int problem) {
  const std::vector<int> versions = CacheUser().winners(problem);
  return versions.size() == 2 && versions[0] == versions[1] ? versions[0] : 0;
}

unsigned mode_of(const fs::path& path) {
  return static_cast<unsigned>(fs::status(path).permissions());
}

uint64_t capped_bytes() {
  uint64_t total = 0;
  for (const Entry& entry : cache_entries()) {
    if (!entry.is_tuning && mode_of(entry.path) == 0600) total += entry.bytes;
  }
  return total;
}

std::set<fs::path> temporary_files() {
  std::set<fs::path> paths;
  std::error_code missing;
  for (const char* part : {"kernels", "tuning"}) {
    for (const auto& file : fs::directory_iterator(cache_folder() / part, missing)) {
      const fs::path& path = file.path();
      if (path.extension() == ".tmp" && path.stem().extension().native().size() == 17) {
        paths.insert(path);
      }
    }
  }
  return paths;
}

bool has_damage() {
  return std::ranges::any_of(cache_entries(),
                             [](const Entry& entry) { return !entry.damage.empty(); });
}

void add_foreign_files() {
  for (const fs::path& path : foreign_files()) {
    write_file(path, "mine");
    fs::last_write_time(path, fs::last_write_time(path) - std::chrono::hours(100));
  }
}

bool foreign_files_are_intact() {
  return std::ranges::all_of(foreign_files(), [](const fs::path& path) {
    return fs::exists(path) && read_file(path) == "mine";
  });
}

size_t heap_bytes() {
  if (__sanitizer_get_current_allocated_bytes != nullptr) {
    return __sanitizer_get_current_allocated_bytes();
  }
  // glibc counts a thread's cache of freed blocks as in use. Once full, that is a constant.
  for (size_t size = 24; size <= 1032; size += 16) {
    std::array<void*, 32> blocks{};
    for (void*& block : blocks) block = std::malloc(size);
    for (void* block : blocks) std::free(block);
  }
  const struct mallinfo2 heap = mallinfo2();
  return heap.uordblks + heap.hblkhd;
}

}  // namespace fp8rt::test
