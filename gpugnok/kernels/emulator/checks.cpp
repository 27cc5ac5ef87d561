// Checks every memory access of a kernel.
//
// Kernels are compiled with -fsanitize=thread and -fsanitize=alignment, which make the compiler
// call a hook at each access. The sanitizers' own libraries are not linked: the hooks are here.
// They find an access outside the launch's buffers, a misaligned one, and two accesses to shared
// memory with no barrier between them, whether or not this run's order made that matter.
#include <cstring>

#include "machine.h"

alignas(16) unsigned char shared_bytes[emulator::MAX_SHARED_BYTES];

namespace emulator {
namespace {

// The accesses of one kind to one byte since the last block-wide barrier.
struct Trace {
  unsigned block_barriers, warp_barriers;
  unsigned short thread;
  bool several_lanes, several_warps;

  bool races() const {
    if (block_barriers != position.block_barriers) return false;
    if (several_warps || thread / WARP != position.thread / WARP) return true;
    return warp_barriers == position.warp_barriers && (several_lanes || thread != position.thread);
  }

  void note() {
    if (block_barriers != position.block_barriers) {
      several_lanes = several_warps = false;
    } else if (thread / WARP != position.thread / WARP) {
      several_warps = true;
    } else {
      several_lanes = races();
    }
    block_barriers = position.block_barriers, warp_barriers = position.warp_barriers;
    thread = position.thread;
  }
};

struct Shadow {
  Trace reads, writes, atomics;
};

Shadow shadows[MAX_SHARED_BYTES];

const char* name_of(Access access) {
  return access == Access::read ? "read" : access == Access::write ? "write" : "atomic";
}

// Only the first byte of each word is traced, which is exact for accesses of whole words.
void check_races(Word offset, std::size_t bytes, Access access) {
  for (Word at = offset; at < offset + bytes; at += 4) {
    Shadow& shadow = shadows[at];
    if (shadow.writes.races() || (access != Access::read && shadow.reads.races()) ||
        (access != Access::atomic && shadow.atomics.races())) {
      fail("missing barrier: a %s of shared byte %llu races with another thread", name_of(access),
           at);
    }
    if (access == Access::read) shadow.reads.note();
    if (access == Access::write) shadow.writes.note();
    if (access == Access::atomic) shadow.atomics.note();
  }
}

bool within(Word address, std::size_t bytes, Word start, Word length) {
  return address - start < length && address - start + bytes <= length;
}

template <class T>
T* checked_cell(T* cell, const void* code) {
  if (Word(cell) % sizeof(T)) fail("misaligned atomic");
  check_access(cell, sizeof(T), Access::atomic, code);
  return cell;
}

}  // namespace

void reset_shared_memory() {
  std::memset(shared_bytes, 0xff, launch->shared_bytes);  // NaN as a float, -1 as an integer
  std::memset(shadows, 0, launch->shared_bytes * sizeof(Shadow));
}

void check_access(const void* pointer, std::size_t bytes, Access access, const void* code) {
  const Word address = Word(pointer);
  const Word stack = Word(launch->stacks) + position.thread * launch->stack_bytes;
  if (within(address, bytes, stack, launch->stack_bytes)) return;
  if (within(address, bytes, Word(shared_bytes), launch->shared_bytes)) {
    if (code) note_access(code, address - Word(shared_bytes), bytes, access, true);
    return check_races(address - Word(shared_bytes), bytes, access);
  }
  for (Word i = 0; i < launch->region_count; ++i) {
    Region& region = launch->regions[i];
    if (within(address, bytes, region.start, region.bytes)) {
      if (code) note_access(code, address, bytes, access, false);
      if (access == Access::read) region.bytes_read += bytes;
      return;
    }
  }
  fail("out-of-bounds %s of %zu bytes", name_of(access), bytes);
}

Word atomic_add(Word* cell, Word value) {
  const Word old = *checked_cell(cell, CALLER);
  *cell = old + value;
  return old;
}

unsigned atomic_add(unsigned* cell, unsigned value) {
  const unsigned old = *checked_cell(cell, CALLER);
  *cell = old + value;
  return old;
}

Word atomic_max(Word* cell, Word value) {
  const Word old = *checked_cell(cell, CALLER);
  if (value > old) *cell = value;
  return old;
}

}  // namespace emulator

using emulator::Access;
using emulator::check_access;

#define ACCESS_HOOKS(prefix, bytes)                                                     \
  void prefix##read##bytes(void* at) { check_access(at, bytes, Access::read, CALLER); } \
  void prefix##write##bytes(void* at) { check_access(at, bytes, Access::write, CALLER); }

#define HOOKS_OF_SIZE(bytes) ACCESS_HOOKS(__tsan_, bytes) ACCESS_HOOKS(__tsan_unaligned_, bytes)

extern "C" {

HOOKS_OF_SIZE(1)
HOOKS_OF_SIZE(2)
HOOKS_OF_SIZE(4)
HOOKS_OF_SIZE(8)
HOOKS_OF_SIZE(16)

void __tsan_read_range(void* at, std::size_t bytes) {
  check_access(at, bytes, Access::read, CALLER);
}
void __tsan_write_range(void* at, std::size_t bytes) {
  check_access(at, bytes, Access::write, CALLER);
}

void* __tsan_memset(void* to, int value, std::size_t bytes) {
  check_access(to, bytes, Access::write, CALLER);
  return std::memset(to, value, bytes);
}

void* __tsan_memmove(void* to, const void* from, std::size_t bytes) {
  check_access(from, bytes, Access::read, CALLER);
  check_access(to, bytes, Access::write, CALLER);
  return std::memmove(to, from, bytes);
}

void* __tsan_memcpy(void* to, const void* from, std::size_t bytes) {
  check_access(from, bytes, Access::read, CALLER);
  check_access(to, bytes, Access::write, CALLER);
  return std::memmove(to, from, bytes);
}

void __tsan_init() {}
void __tsan_func_entry(void*) {}
void __tsan_func_exit() {}

void __ubsan_handle_type_mismatch_v1(void*, void* at) {
  emulator::fail("misaligned access at an address that ends in 0x%02x",
                 unsigned(emulator::Word(at) & 0xff));
}

}  // extern "C"
