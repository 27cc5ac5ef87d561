// Fibers: stacks that hand the processor to one another. Each CUDA thread runs on one.
#pragma once

#include <cstddef>

#if defined(__x86_64__) && defined(__ELF__) && !defined(PORTABLE_FIBERS)

// A direct switch of stacks, which is many times quicker than swapcontext and its system call.
struct Fiber {
  void* stack_pointer;
};

extern "C" void switch_fiber(Fiber* from, Fiber* to);
asm(R"(
  .pushsection .text
  .hidden switch_fiber
  .globl switch_fiber
switch_fiber:
  .irp register, rbp, rbx, r12, r13, r14, r15
  pushq %\register
  .endr
  movq %rsp, (%rdi)
  movq (%rsi), %rsp
  .irp register, r15, r14, r13, r12, rbx, rbp
  popq %\register
  .endr
  ret
  .popsection
)");

// `stack` and `bytes` are multiples of 16. `entry` must never return.
inline void prepare_fiber(Fiber* fiber, char* stack, std::size_t bytes, void (*entry)()) {
  void** top = reinterpret_cast<void**>(stack + bytes);
  top[-2] = reinterpret_cast<void*>(entry);  // leaves the stack aligned as a call would
  fiber->stack_pointer = top - 8;
}

#else

#define _XOPEN_SOURCE 700
#include <ucontext.h>

using Fiber = ucontext_t;

inline void switch_fiber(Fiber* from, Fiber* to) { swapcontext(from, to); }

inline void prepare_fiber(Fiber* fiber, char* stack, std::size_t bytes, void (*entry)()) {
  getcontext(fiber);
  fiber->uc_stack.ss_sp = stack;
  fiber->uc_stack.ss_size = bytes;
  makecontext(fiber, entry, 0);
}

#endif
