// PTO, for one of three builds of the same sources:
//   __CPU_SIM     g++ runs them on Huawei's CPU simulator, watched by simulator/
//   __COSTMODEL   g++ only type-checks them, against the 910B's own templates
//   neither       CANN's bisheng compiles them for a 910B. That has never been tried.
#pragma once

// PTO's headers rely on this order.
// clang-format off
#include <cstdint>
#include <type_traits>

#if defined(__COSTMODEL)
#include "csrc/common/ascend/type_check.h"
#endif

#include <pto/pto-inst.hpp>
// clang-format on

#define TILEWRIGHT_AICORE AICORE inline __attribute__((always_inline))

// A statement that tells the simulator's monitor what an instruction does.
#if defined(__CPU_SIM)
#include "csrc/common/ascend/simulator/block.h"
#define TILEWRIGHT_MONITOR(call) ::tilewright::ascend::simulator::Core::current().call
#else
#define TILEWRIGHT_MONITOR(call)
#endif
