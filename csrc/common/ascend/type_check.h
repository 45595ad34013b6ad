// What the 910B's templates need, and PTO's stand-ins for the intrinsics leave out.
#pragma once

#include <cstdint>

int64_t get_block_idx();
void pto_create_cbuf_matrix(auto...);

// clang-format off
#include <pto/common/type.hpp>
#include <pto/costmodel/runtime_stub.hpp>
#include <pto/common/memory.hpp>
#include <pto/common/arch_macro.hpp>
#include <pto/common/pto_tile.hpp>
#include <pto/npu/a2a3/TColExpandAdd.hpp>
#include <pto/npu/a2a3/TColExpandMul.hpp>
#include <pto/npu/a2a3/TExpandS.hpp>
#include <pto/npu/a2a3/TRowExpandDiv.hpp>
#include <pto/npu/a2a3/TRowExpandMul.hpp>
#include <pto/npu/a2a3/TRowExpandSub.hpp>
// clang-format on
