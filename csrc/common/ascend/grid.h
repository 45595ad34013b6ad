// What the host and the kernels both know of a launch.
#pragma once

#include <cstdint>

namespace tilewright::ascend {

// Of global memory. An integer, since the host and the cores have different kinds of pointer.
using Address = uint64_t;

// A block is one cube core and this many vector cores. They share nothing but global memory.
constexpr int kVectorCores = 2;

struct Grid {
  int32_t blocks;
  Address stream;
};

}  // namespace tilewright::ascend
