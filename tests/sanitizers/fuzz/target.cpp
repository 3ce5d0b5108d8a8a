#include "target.hpp"

#include <fcntl.h>
#include <unistd.h>

#include <cstdio>
#include <cstdlib>
#include <cstring>
#include <filesystem>
#include <utility>

#include "core/checksum.hpp"

namespace fp8rt::fuzz {

void require(bool holds, std::string_view detail, std::source_location at) {
  if (holds) return;
  std::fprintf(stderr, "%s:%u: this does not hold. %s\n", at.file_name(), at.line(),
               std::string(detail).c_str());
  std::abort();
}

std::string resealed(std::string_view bytes) {
  std::string sealed(bytes);
  if (sealed.size() < sizeof(u64)) return sealed;
  const size_t body = sealed.size() - sizeof(u64);
  const u64 sum = checksum(bytes.substr(0, body));
  std::memcpy(&sealed[body], &sum, sizeof sum);
  return sealed;
}

const std::string& cache_dir() {
  static const struct Folder {
    std::string path = std::filesystem::temp_directory_path() / "fp8rt-fuzz-XXXXXX";
    Folder() { require(mkdtemp(path.data()) != nullptr, path); }
    ~Folder() { std::filesystem::remove_all(path); }
  } kFolder;
  return kFolder.path;
}

PlantedFile::PlantedFile(std::string path, std::string_view bytes) : path_(std::move(path)) {
  const int file = creat(path_.c_str(), 0600);
  require(std::cmp_equal(write(file, bytes.data(), bytes.size()), bytes.size()), path_);
  close(file);
}

PlantedFile::~PlantedFile() { unlink(path_.c_str()); }

}  // namespace fp8rt::fuzz

extern "C" int LLVMFuzzerTestOneInput(const char* data, size_t size) {
  fp8rt::fuzz::test_input({data, size});
  return 0;
}
