// Counts what a kernel asks of memory, as a card's warps would ask it.
//
// Lanes run one after another here, so their accesses are put back together: between two barriers
// or shuffles, the n-th time that each lane passes one place in the code is one request.
#include <dlfcn.h>

#include <algorithm>
#include <map>
#include <tuple>
#include <vector>

#include "machine.h"

namespace emulator {
namespace {

constexpr Word SECTOR_BYTES = 32, BANKS = 32, BANK_BYTES = 4, WIDEST_ACCESS = 16;

// Mirrored by `AccessSite` in requests.py. The cost is in sectors, or in wavefronts for shared
// memory.
struct Counts {
  Word offset, shared, access, bytes, requests, lanes, cost, least, collisions;
};

struct Request {
  unsigned lanes;
  Word addresses[WARP];

  bool has(int lane) const { return lanes >> lane & 1; }

  // Whether each lane asks for the same address as the lane `flip` away, if both ask.
  bool paired(int flip) const {
    for (int lane = 0; lane < WARP; ++lane) {
      if (has(lane) && has(lane ^ flip) && addresses[lane] != addresses[lane ^ flip]) return false;
    }
    return true;
  }

  // Lists the different units of memory in which some lanes' accesses begin, and counts them.
  Word distinct(Word* units, Word unit_bytes, int first = 0, int count = WARP) const {
    Word* end = units;
    for (int lane = first; lane < first + count; ++lane) {
      if (has(lane)) *end++ = addresses[lane] / unit_bytes;
    }
    std::sort(units, end);
    return std::unique(units, end) - units;
  }
};

struct OpenRequests {
  Counts counts;
  unsigned passes[WARP];
  std::vector<Request> open;
};

// The place in the code, the offset in a long access, the memory, the kind and the bytes.
std::map<std::tuple<const void*, Word, bool, Access, Word>, OpenRequests> sites;
std::vector<OpenRequests*> busy;
std::vector<Counts> results;

void count_sectors(Counts& counts, const Request& request) {
  Word units[WARP];
  counts.cost += request.distinct(units, SECTOR_BYTES);
  counts.least += (request.distinct(units, 1) * counts.bytes + SECTOR_BYTES - 1) / SECTOR_BYTES;
}

// Accesses of 8 bytes are served by half warps and those of 16 by quarters, or twice as many lanes
// at once for a load whose lanes agree in pairs. Only lanes that are served together can conflict.
void count_wavefronts(Counts& counts, const Request& request) {
  const Word unit_bytes = std::max(counts.bytes, BANK_BYTES);
  const Word slots = BANKS * BANK_BYTES / unit_bytes;
  int together = slots;
  if (together < WARP && Access(counts.access) == Access::read &&
      (request.paired(1) || request.paired(2))) {
    together *= 2;
  }
  for (int first = 0; first < WARP; first += together) {
    Word units[WARP], depths[BANKS] = {};
    const Word count = request.distinct(units, unit_bytes, first, together);
    for (Word i = 0; i < count; ++i) ++depths[units[i] % slots];
    counts.cost += *std::max_element(depths, depths + slots);
    counts.least += count > 0;
  }
}

}  // namespace

void note_access(const void* code, Word address, Word bytes, Access access, bool shared) {
  // A copy of a whole struct is as many instructions as its size and alignment call for.
  const Word bits = bytes | address | WIDEST_ACCESS, piece = bits & -bits;
  const int lane = position.thread % WARP;
  for (Word at = 0; at < bytes; at += piece) {
    OpenRequests& site = sites[{code, at, shared, access, piece}];
    if (site.open.empty()) {
      busy.push_back(&site);
      site.counts.shared = shared, site.counts.access = Word(access), site.counts.bytes = piece;
    }
    const unsigned pass = site.passes[lane]++;
    if (pass == site.open.size()) site.open.emplace_back();
    site.open[pass].lanes |= 1u << lane;
    site.open[pass].addresses[lane] = address + at;
  }
}

void close_requests() {
  for (OpenRequests* site : busy) {
    Counts& counts = site->counts;
    for (const Request& request : site->open) {
      const Word lanes = __builtin_popcount(request.lanes);
      ++counts.requests, counts.lanes += lanes;
      (counts.shared ? count_wavefronts : count_sectors)(counts, request);
      Word units[WARP];
      if (Access(counts.access) == Access::atomic) {
        counts.collisions += lanes - request.distinct(units, 1);
      }
    }
    site->open.clear();
    std::fill_n(site->passes, WARP, 0u);
  }
  busy.clear();
}

// Gives the counts since the last call, which stay valid until the next.
extern "C" Word take_counts(const void** counts) {
  close_requests();
  results.clear();
  for (auto& [key, site] : sites) {
    Dl_info library;
    dladdr(std::get<0>(key), &library);
    site.counts.offset = Word(std::get<0>(key)) - Word(library.dli_fbase);
    results.push_back(site.counts);
  }
  sites.clear();
  *counts = results.data();
  return results.size();
}

}  // namespace emulator
