#pragma once

#include <memory>
#include <string>

#include "common/types.h"
#include "core/log.hpp"

namespace fp8rt {

/// fp8rt_context_options, checked and owning its strings. Empty and zero mean the default.
struct Settings {
  std::shared_ptr<Log> log = std::make_shared<Log>();
  std::string device;
  std::string offline_architecture;
  std::string cache_dir;
  std::string compiler_path;
  u64 cache_limit_bytes = 0;
  bool bake_cache = false;
  int cpu_threads = 0;
  int max_multiprocessors = 0;
  bool ignore_tuning = false;
  bool check_addresses = false;
  bool batch_invariant = false;
  bool exclusive_device = false;
};

}  // namespace fp8rt
