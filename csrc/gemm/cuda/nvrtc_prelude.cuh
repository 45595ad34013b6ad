// NVRTC has no host compiler's headers. It reads this first, and finds those of ours empty.
#pragma once

#include <cuda/std/climits>
#include <cuda/std/cstdint>
#include <cuda/std/type_traits>

namespace std {
using namespace cuda::std;
}

using std::int8_t, std::int16_t, std::int32_t, std::int64_t, std::intptr_t;
using std::uint8_t, std::uint16_t, std::uint32_t, std::uint64_t, std::uintptr_t;

struct alignas(128) CUtensorMap {
  uint64_t opaque[16];
};
