// A function that can stop in the middle and go on later. swapcontext would make a system call for
// each switch.
#pragma once

namespace lanes {

class Fiber {
 public:
  Fiber() = default;
  Fiber(const Fiber&) = delete;
  Fiber& operator=(const Fiber&) = delete;
  ~Fiber() { stop(); }

  bool is_started() const { return stack_ != nullptr; }
  /// `body` must end by suspending itself.
  void start(void (*body)());
  /// Frees the stack for the next fiber, which then finds it in the processor's cache.
  void stop();

  /// Returns when the fiber suspends itself.
  void resume();
  void suspend();

 private:
  char* stack_ = nullptr;
  void* own_ = nullptr;  ///< Stack pointers, each of the side that is not running.
  void* caller_ = nullptr;
};

}  // namespace lanes
