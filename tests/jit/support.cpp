#include "support.hpp"

#include <fcntl.h>
#include <spawn.h>
#include <sys/wait.h>
#include <unistd.h>

#include <array>
#include <cstdlib>

#include "core/text.hpp"
#include "jit/files.hpp"
#include "jit/nvrtc.hpp"

namespace fp8rt::test {
namespace {

fs::path current_folder;

bool succeeds(pid_t process) {
  int status = 0;
  return waitpid(process, &status, 0) == process && WIFEXITED(status) && WEXITSTATUS(status) == 0;
}

}  // namespace

fp8rt_error error{sizeof error};

const fs::path& folder() { return current_folder; }
fs::path cache_folder() { return folder() / "cache"; }

const fs::path& nvrtc_file() {
  static const fs::path kFile = [] {
    const jit::Search search = jit::search_for_nvrtc("");
    return search.files.empty() ? "" : search.files.front().path;
  }();
  return kFile;
}

int set_up(void** /*state*/) {
  if (nvrtc_file().empty()) {
    print_error("these tests need NVRTC: set FP8RT_NVRTC, or run `make test`\n");
    return 1;
  }
  std::string name = fs::canonical(fs::temp_directory_path()) / "fp8rt-jit-XXXXXX";
  if (mkdtemp(name.data()) == nullptr) return 1;
  current_folder = name;
  for (const char* variable : {"FP8RT_DEVICE", "XDG_CACHE_HOME", "LD_LIBRARY_PATH", "CUDA_HOME",
                               "CUDA_PATH", "VIRTUAL_ENV", "CONDA_PREFIX"}) {
    unsetenv(variable);
  }
  setenv("FP8RT_CUBLASLT", "none", 1);  // A real one cannot work with a stand-in driver.
  setenv("FP8RT_NVRTC", nvrtc_file().c_str(), 1);
  setenv("FP8RT_CACHE_DIR", cache_folder().c_str(), 1);
  umask(022);
  return 0;
}

int tear_down(void** /*state*/) {
  fs::remove_all(folder());
  return 0;
}

void check_contains(const std::string& text, const std::string& part, const char* file, int line) {
  if (text.find(part) != std::string::npos) return;
  print_error("\"%s\" is not in:\n%s\n", part.c_str(), text.c_str());
  _fail(file, line);
}

void check_status(fp8rt_status status, fp8rt_status expected, const char* file, int line) {
  if (status == expected) return;
  print_error("expected %s, got %s: %s\n", fp8rt_status_name(expected), fp8rt_status_name(status),
              status == FP8RT_OK ? "" : error.message);
  _fail(file, line);
}

std::string read_file(const fs::path& path) {
  return jit::File::open(path).read(0, fs::file_size(path)).value();
}

void write_file(const fs::path& path, const std::string& bytes) {
  fs::create_directories(path.parent_path());
  const jit::File file(open(path.c_str(), O_WRONLY | O_CREAT | O_TRUNC, 0600));
  assert_true(file && file.write(bytes));
}

Session::Session(fp8rt_context_options options) {
  options.struct_size = sizeof options;
  if (options.device == nullptr && options.offline_architecture == nullptr) {
    options.offline_architecture = "sm_90";
  }
  options.log_level = FP8RT_LOG_DEBUG;
  options.log_user = this;
  options.log = [](void* user, fp8rt_log_level level, const char* message) {
    static_cast<Session*>(user)->log_.at(level).emplace_back(message);
  };
  assert_ok(fp8rt_context_create(&options, &context_, &error));
}

void Session::close() { fp8rt_context_destroy(std::exchange(context_, nullptr)); }

fp8rt_context_info Session::info() const {
  fp8rt_context_info info{sizeof info};
  assert_ok(fp8rt_context_describe(context_, &info, &error));
  return info;
}

fp8rt_status Session::compile(const std::string& lines) const {
  return fp8rt_kernels_compile(context_, lines.c_str(), &error);
}

std::vector<std::string> Session::kernels(fp8rt_space space) const {
  uint64_t size = 0;
  assert_ok(fp8rt_kernels_list(context_, space, nullptr, 0, &size, &error));
  std::string text(size, '\0');
  assert_ok(fp8rt_kernels_list(context_, space, text.data(), size, &size, &error));
  text.pop_back();
  const std::vector<std::string_view> lines = split(text, '\n');
  return {lines.begin(), lines.end()};
}

std::vector<Entry> cache_entries() {
  std::vector<Entry> entries;
  const auto collect = [](void* user, const fp8rt_cache_entry* entry) {
    static_cast<std::vector<Entry>*>(user)->push_back({entry->path, entry->contents, entry->target,
                                                       entry->compiler, entry->damage, entry->bytes,
                                                       entry->is_tuning != 0});
  };
  assert_ok(fp8rt_cache_visit(nullptr, collect, &entries, &error));
  return entries;
}

bool in_child(const std::function<bool()>& body) {
  const pid_t child = fork();
  if (child == 0) _exit(body() ? 0 : 1);
  return succeeds(child);
}

Client::Client(const std::string& argument, const fs::path& program) {
  static int runs = 0;
  output_ = folder() / concat("output-", ++runs);
  posix_spawn_file_actions_t actions;
  posix_spawn_file_actions_init(&actions);
  posix_spawn_file_actions_addopen(&actions, STDOUT_FILENO, output_.c_str(), O_WRONLY | O_CREAT,
                                   0600);
  const std::array arguments{const_cast<char*>(program.c_str()),
                             const_cast<char*>(argument.c_str()), static_cast<char*>(nullptr)};
  const int failure =
      posix_spawn(&process_, program.c_str(), &actions, nullptr, arguments.data(), environ);
  posix_spawn_file_actions_destroy(&actions);
  assert_int_equal(failure, 0);
}

std::string Client::finish() const {
  assert_true(succeeds(process_));
  return read_file(output_);
}

}  // namespace fp8rt::test
