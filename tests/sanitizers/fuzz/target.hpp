// What the fuzz targets share. A broken promise aborts, which is how libFuzzer hears of it.
#pragma once

#include <source_location>
#include <string>
#include <string_view>

namespace fp8rt::fuzz {

/// Each target defines its own.
void test_input(std::string_view bytes);

void require(bool holds, std::string_view detail = "",
             std::source_location at = std::source_location::current());

/// With the checksum at its end put right, since a fuzzer would never get past it.
std::string resealed(std::string_view bytes);

/// This process's own, and empty between inputs.
const std::string& cache_dir();

/// A file that lasts for one input.
class PlantedFile {
 public:
  PlantedFile(std::string path, std::string_view bytes);
  PlantedFile(const PlantedFile&) = delete;
  PlantedFile& operator=(const PlantedFile&) = delete;
  ~PlantedFile();

 private:
  std::string path_;
};

}  // namespace fp8rt::fuzz
