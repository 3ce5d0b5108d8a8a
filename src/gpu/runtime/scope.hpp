// The state of the calling thread that a vendor's call depends on, set and then restored.
#pragma once

#include "gpu/runtime/library.hpp"

namespace fp8rt::gpu::runtime {

class CurrentContext {
 public:
  CurrentContext(const Library& library, Context context) : library_(library) {
    check_not_forked();
    previous_ = library.enter(context);
  }
  CurrentContext(const CurrentContext&) = delete;
  CurrentContext& operator=(const CurrentContext&) = delete;

  ~CurrentContext() {
    if (previous_) library_.leave(*previous_);
  }

 private:
  const Library& library_;
  std::optional<Context> previous_;
};

/// While any thread captures in global mode, as PyTorch does, a call that allocates, frees, loads
/// or waits ruins that capture unless its own thread is in relaxed mode.
class RelaxedCapture {
 public:
  explicit RelaxedCapture(const Library& library) : library_(library) {
    library.check(library.exchange_capture_mode(&mode_), "relax the capture mode");
  }
  RelaxedCapture(const RelaxedCapture&) = delete;
  RelaxedCapture& operator=(const RelaxedCapture&) = delete;

  ~RelaxedCapture() { library_.exchange_capture_mode(&mode_); }

 private:
  const Library& library_;
  int mode_ = kRelaxedCapture;
};

class RelaxedContext {
 public:
  RelaxedContext(const Library& library, Context context)
      : current_(library, context), relaxed_(library) {}

 private:
  CurrentContext current_;
  RelaxedCapture relaxed_;
};

}  // namespace fp8rt::gpu::runtime
