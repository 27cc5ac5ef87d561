// Random bits from a key and a number. See gpugnok/draws.py.
#pragma once

#include "common/common.cuh"

DEVICE u64 mix(u64 key, u64 number) {
  u64 z = key + number * 0x9e3779b97f4a7c15ull;
  z = (z ^ z >> 30) * 0xbf58476d1ce4e5b9ull;
  z = (z ^ z >> 27) * 0x94d049bb133111ebull;
  return z ^ z >> 31;
}
