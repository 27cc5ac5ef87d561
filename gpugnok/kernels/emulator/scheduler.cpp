// Runs a launch: one thread block after another, each CUDA thread as a fiber that runs until it
// meets a barrier or a shuffle. `Launch::order` chooses the order of blocks and of threads.
#include <algorithm>
#include <cstdarg>
#include <cstdio>
#include <cstring>
#include <numeric>
#include <random>
#include <vector>

#include "fibers.h"
#include "machine.h"

namespace emulator {

Launch* launch;
Position position;

namespace {

enum class State { ready, at_shuffle, at_ballot, at_warp_barrier, at_block_barrier, finished };

struct Copy {
  void* to;
  const void* from;
};

struct Thread {
  Fiber fiber;
  State state;
  unsigned warp_barriers, arguments_taken;
  Word offered, received;
  unsigned source_lane;
  std::vector<Copy> copies;
};

Thread threads[MAX_THREADS];
Fiber scheduler;
unsigned block;

Thread& running() { return threads[position.thread]; }

void pause(State state) {
  running().state = state;
  switch_fiber(&running().fiber, &scheduler);
}

void run_thread() {
  launch->entry();
  pause(State::finished);
}

std::vector<unsigned> arrange(unsigned count) {
  std::vector<unsigned> order(count);
  std::iota(order.begin(), order.end(), 0u);
  if (launch->order % 3 == 1) std::reverse(order.begin(), order.end());
  if (launch->order % 3 == 2) {
    std::shuffle(order.begin(), order.end(), std::minstd_rand(unsigned(launch->order)));
  }
  return order;
}

bool report(const char* what) {
  std::snprintf(launch->error, sizeof launch->error, "%s, in block %u", what, block);
  return false;
}

// Run one warp as far as the next block-wide barrier. Running each that far ahead of the others
// is the schedule that a missing barrier likes least.
bool run_warp(unsigned warp, const std::vector<unsigned>& lane_order) {
  Thread* lanes = threads + warp * WARP;
  for (;;) {
    for (unsigned lane : lane_order) {
      if (lanes[lane].state != State::ready) continue;
      position.thread = warp * WARP + lane;
      position.warp_barriers = lanes[lane].warp_barriers;
      switch_fiber(&scheduler, &lanes[lane].fiber);
      if (launch->error[0]) return false;
    }
    close_requests();
    const State state = lanes[0].state;
    for (int lane = 0; lane < WARP; ++lane) {
      if (lanes[lane].state != state) return report("a warp's lanes wait at different barriers");
    }
    if (state == State::at_block_barrier || state == State::finished) return true;
    Word votes = 0;
    for (int lane = 0; lane < WARP; ++lane) votes |= (lanes[lane].offered & 1) << lane;
    for (int lane = 0; lane < WARP; ++lane) {
      if (state == State::at_ballot) lanes[lane].received = votes;
      if (state == State::at_shuffle) lanes[lane].received = lanes[lanes[lane].source_lane].offered;
      if (state == State::at_warp_barrier) ++lanes[lane].warp_barriers;
      lanes[lane].state = State::ready;
    }
  }
}

bool run_block(const std::vector<unsigned>& warp_order, const std::vector<unsigned>& lane_order) {
  reset_shared_memory();
  position.block_barriers = 1;
  for (unsigned t = 0; t < launch->threads; ++t) {
    Thread& thread = threads[t];
    thread.state = State::ready, thread.warp_barriers = thread.arguments_taken = 0;
    thread.copies.clear();
    prepare_fiber(&thread.fiber, launch->stacks + t * launch->stack_bytes, launch->stack_bytes,
                  run_thread);
  }
  for (;; ++position.block_barriers) {
    for (unsigned warp : warp_order) {
      if (!run_warp(warp, lane_order)) return false;
    }
    const State state = threads[0].state;
    for (unsigned t = 0; t < launch->threads; ++t) {
      if (threads[t].state != state) return report("some threads never reach a __syncthreads()");
      threads[t].state = State::ready;
    }
    if (state == State::finished) return true;
  }
}

}  // namespace

void fail(const char* format, ...) {
  char what[192];
  va_list values;
  va_start(values, format);
  std::vsnprintf(what, sizeof what, format, values);
  va_end(values);
  std::snprintf(launch->error, sizeof launch->error, "%s, by thread %u of block %u", what,
                position.thread, block);
  for (;;) pause(State::finished);
}

struct Index {
  unsigned x;
};

Index thread_index() { return {position.thread}; }
Index block_index() { return {block}; }
Index block_size() { return {unsigned(launch->threads)}; }
Index grid_size() { return {unsigned(launch->blocks)}; }

Word next_argument() { return launch->arguments[running().arguments_taken++]; }

void sync_block() { pause(State::at_block_barrier); }
void sync_warp() { pause(State::at_warp_barrier); }

// A shuffle orders no memory access on a GPU, so it does not count as a barrier here.
Word shuffle(unsigned mask, Word value, unsigned source_lane) {
  if (mask != 0xffffffffu) fail("only shuffles of a whole warp are emulated");
  running().offered = value, running().source_lane = source_lane;
  pause(State::at_shuffle);
  return running().received;
}

unsigned ballot(unsigned mask, bool vote) {
  if (mask != 0xffffffffu) fail("only ballots of a whole warp are emulated");
  running().offered = vote;
  pause(State::at_ballot);
  return unsigned(running().received);
}

// The target counts as written from the start of the copy, and holds poison until it is awaited.
void begin_copy(void* to, const void* from) {
  if ((Word(to) | Word(from)) % 16) fail("misaligned 16-byte copy");
  check_access(from, 16, Access::read, CALLER);
  check_access(to, 16, Access::write, CALLER);
  std::memset(to, 0xff, 16);
  running().copies.push_back({to, from});
}

void await_copies() {
  for (const Copy& copy : running().copies) {
    check_access(copy.to, 16, Access::write, nullptr);
    std::memcpy(copy.to, copy.from, 16);
  }
  running().copies.clear();
}

}  // namespace emulator

// One launch at a time: the caller holds a lock.
extern "C" void run_launch(emulator::Launch* request) {
  using namespace emulator;
  launch = request;
  const auto warp_order = arrange(launch->threads / WARP), lane_order = arrange(WARP);
  for (unsigned next : arrange(launch->blocks - launch->first_block)) {
    block = launch->first_block + next;
    if (!run_block(warp_order, lane_order)) return;
  }
}
