#include "fiber.hpp"

#include <sys/mman.h>

#include <new>
#include <vector>

// Pushes the registers that a callee must keep, and pops the other side's from its stack. It ends
// in a jump, because a return would always be predicted to go back to this side.
extern "C" void lanes_switch(void** save, void* load);
asm(R"(
  .pushsection .text
  .globl lanes_switch
  .hidden lanes_switch
lanes_switch:
  push %rbp; push %rbx; push %r12; push %r13; push %r14; push %r15
  mov %rsp, (%rdi)
  mov %rsi, %rsp
  pop %r15; pop %r14; pop %r13; pop %r12; pop %rbx; pop %rbp
  pop %rax
  jmp *%rax
  .popsection
)");

namespace lanes {
namespace {

constexpr size_t kPageBytes = 4096;
constexpr size_t kStackBytes = 128 << 10;
constexpr int kSavedRegisters = 6;

std::vector<char*> free_stacks;

/// Gives its top. Tops differ within a page, or they would all compete for a few lines of the
/// cache.
char* new_stack() {
  static size_t count = 0;
  void* bottom =
      mmap(nullptr, kStackBytes, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
  if (bottom == MAP_FAILED) throw std::bad_alloc();
  mprotect(bottom, kPageBytes, PROT_NONE);
  return static_cast<char*>(bottom) + kStackBytes - ++count * 5 * 64 % kPageBytes;
}

}  // namespace

void Fiber::start(void (*body)()) {
  if (free_stacks.empty()) free_stacks.push_back(new_stack());
  stack_ = free_stacks.back();
  free_stacks.pop_back();
  auto* top = reinterpret_cast<void**>(stack_);
  top[-1] = nullptr;  // Where a call would have put its return address.
  top[-2] = reinterpret_cast<void*>(body);
  own_ = static_cast<void*>(top - 2 - kSavedRegisters);
}

void Fiber::stop() {
  if (stack_ != nullptr) free_stacks.push_back(stack_);
  stack_ = nullptr;
}

void Fiber::resume() { lanes_switch(&caller_, own_); }
void Fiber::suspend() { lanes_switch(&own_, caller_); }

}  // namespace lanes
