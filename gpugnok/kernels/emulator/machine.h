// The state of a launch, shared by the scheduler and the memory checks.
#pragma once

#include <cstddef>
#include <cstdint>

namespace emulator {

using Word = unsigned long long;

constexpr int WARP = 32;
constexpr int MAX_THREADS = 1024;
constexpr std::size_t MAX_SHARED_BYTES = 64 << 10;

// Memory that the kernel may touch. `bytes_read` is counted for the caller.
struct Region {
  Word start, bytes, bytes_read;
};

// Mirrored by execution.py.
struct Launch {
  void (*entry)();
  const Word* arguments;
  Region* regions;
  char* stacks;
  Word region_count, stack_bytes, first_block, blocks, threads, shared_bytes, order;
  char error[256];
};

// Where the running CUDA thread is. Two accesses are ordered when a barrier that both threads
// passed lies between them, and these counts of barriers are how that is told.
struct Position {
  unsigned thread, block_barriers, warp_barriers;
};

extern Launch* launch;
extern Position position;

// End the launch with an error. The access or barrier at fault does not happen.
[[noreturn]] __attribute__((format(printf, 1, 2))) void fail(const char* format, ...);

enum class Access { read, write, atomic };

// `code` is the place in the kernel that makes the access, or null for one that is not counted.
void check_access(const void* address, std::size_t bytes, Access access, const void* code);
void reset_shared_memory();

// See requests.cpp, which only builds that count are linked with.
#ifdef COUNTING
#define CALLER __builtin_return_address(0)
void note_access(const void* code, Word address, Word bytes, Access access, bool shared);
void close_requests();
#else
#define CALLER nullptr
inline void note_access(const void*, Word, Word, Access, bool) {}
inline void close_requests() {}
#endif

}  // namespace emulator
