// A compiler that is the first copy to work among those that a search finds.
#pragma once

#include <mutex>
#include <optional>
#include <string>
#include <vector>

#include "core/settings.hpp"
#include "jit/compiler.hpp"
#include "jit/rtc_api.hpp"
#include "jit/search.hpp"

namespace fp8rt::jit {

/// One loaded copy of NVRTC or hiprtc, whose calls differ only in their names.
struct RtcLibrary : rtc::Api {
  std::string name;  ///< "NVRTC 13.0".
  std::string identity;
  /// They follow Compiler::options, or replace those of the same name, and are no part of a cache
  /// key.
  std::vector<std::string> own_options;

  Compiled compile(const Program& program, std::vector<std::string> options) const;
  void check(rtc::Result result) const;
};

class FoundCompiler : public Compiler {
 public:
  explicit FoundCompiler(const Settings& settings)
      : compiler_path_(settings.compiler_path), log_(settings.log) {}

  std::string identity() final;
  bool load() final;
  std::string describe() final;
  Compiled compile(const Program& program) const final;

 protected:
  virtual Search search(std::string_view compiler_path) const = 0;

  // Both of these fail, with the reason, for a copy that must be passed over.

  /// The identity that `open` is expected to give, or "" if only loading can tell.
  virtual std::string identify(const FoundFile& file) const = 0;
  virtual RtcLibrary open(const FoundFile& file) const = 0;

  /// Sentences for when no copy works.
  virtual std::string cure(bool forced) const = 0;

 private:
  void choose(bool must_load);
  std::string presence() const;
  std::string absence() const;

  std::string compiler_path_;
  std::shared_ptr<const Log> log_;

  std::mutex mutex_;
  std::optional<Search> search_;
  std::vector<std::string> rejected_;
  std::string identity_;               ///< Of the first file left in the search.
  std::optional<RtcLibrary> library_;  ///< Never changes once it is set.
};

}  // namespace fp8rt::jit
