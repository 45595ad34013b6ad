// Sums of products a @ b.T on the cube core, from global memory to global memory.
//
// Each term goes through L1 and then L0A and L0B, and each sum through L0C. All are
// double-buffered, so loading, moving, multiplying and storing overlap. The rows of both a and b
// run along the summed axis, which is the cube's own layout: nothing is transposed on the way.
#pragma once

#include "csrc/common/ascend/memory.h"
#include "csrc/common/ascend/sync.h"

namespace tilewright::ascend {

// An operand b [N, K] that is stored as the cube wants it: [K / C, N, C], with C values in
// 32 bytes. A step along K is then one contiguous copy.
template <class T>
struct Fractals {
  Address address;
};

// Sums are [kM, kN].
template <int kM, int kN>
class Cube {
 public:
  // Adds `a[:rows, :k_size] @ b[:kN, :k_size].T` to the sum, in steps of `kK`, which divides
  // `k_size`. The sum's further rows are garbage.
  template <int kK, class T, template <class> class Operand>
  TILEWRIGHT_AICORE void add_product(Matrix<T> a, Operand<T> b, int k_size, int rows = kM) {
    for (int k = 0; k < k_size; k += kK) {
      const int slot = staged_.acquire();
      load_left<kK>(slot, a.from(0, k), rows);
      load_right<kK>(slot, b, k);
      staged_.hand_over();
      move_to_l0<T, kK>(slot, operands_.acquire());
      staged_.release();
      operands_.hand_over();
      multiply<T, kK>(operands_.slot());
      operands_.release();
    }
  }

  // Stores the sum, and starts the next. `T` is int32_t for int8_t operands, and otherwise float.
  template <class T>
  TILEWRIGHT_AICORE void store(Matrix<T> to) {
    pto::TileAcc<T, kM, kN> sum;
    Sums::place(sum, sums_.slot());
    auto destination = global(to, kM, kN);
    sums_.hand_over();
    pto::TSTORE(destination, sum);
    TILEWRIGHT_MONITOR(store(PIPE_FIX, destination, sum));
    sums_.release();
    summing_ = false;
  }

 private:
  using Lefts = Slots<L0A, 0, L0A::kCapacity / 2, 2>;
  using Rights = Slots<L0B, 0, L0B::kCapacity / 2, 2>;
  using Sums = Slots<L0C, 0, kM * kN * sizeof(float), 2>;
  using StagedLefts = Slots<L1, 0, Lefts::kBytes, 2>;
  using StagedRights = Slots<L1, StagedLefts::kEnd, Rights::kBytes, 2>;

  template <class T, int kK, int kValidRows = kM>
  using StagedLeft = pto::Tile<pto::TileType::Mat, T, kM, kK, pto::BLayout::ColMajor, kValidRows,
                               kK, pto::SLayout::RowMajor>;
  template <class T, int kK>
  using StagedRight = pto::Tile<pto::TileType::Mat, T, kK, kN, pto::BLayout::RowMajor, kK, kN,
                                pto::SLayout::ColMajor>;

  template <int kK, class T>
  TILEWRIGHT_AICORE static void load_left(int slot, Matrix<T> a, int rows) {
    TILEWRIGHT_MONITOR(require(a.stride <= UINT16_MAX, "a stride is too long for the cube"));
    StagedLeft<T, kK, pto::DYNAMIC> tile(rows);
    load<StagedLefts>(slot, tile, global(a, rows, kK));
  }

  template <int kK, class T>
  TILEWRIGHT_AICORE static void load_right(int slot, Matrix<T> b, int k) {
    TILEWRIGHT_MONITOR(require(b.stride <= UINT16_MAX, "a stride is too long for the cube"));
    using Stride = pto::Stride<1, 1, 1, 1, pto::DYNAMIC>;
    using Transposed = pto::GlobalTensor<T, pto::Shape<1, 1, 1, kK, kN>, Stride, pto::Layout::DN>;
    StagedRight<T, kK> tile;
    load<StagedRights>(slot, tile, Transposed(b.from(0, k).data(), {}, Stride(b.stride)));
  }

  template <int kK, class T>
  TILEWRIGHT_AICORE static void load_right(int slot, Fractals<T> b, int k) {
    pto::Tile<pto::TileType::Mat, T, kK, kN> bytes;
    load<StagedRights>(slot, bytes, global(Matrix<T>{b.address, kN}.from(k), kK, kN));
  }

  template <class Place, class Tile, class Global>
  TILEWRIGHT_AICORE static void load(int slot, Tile& tile, Global source) {
    Place::place(tile, slot);
    pto::TLOAD(tile, source);
    TILEWRIGHT_MONITOR(load(PIPE_MTE2, tile, source));
  }

  template <class T, int kK>
  TILEWRIGHT_AICORE static void move_to_l0(int from, int to) {
    move<Lefts, pto::TileLeft<T, kM, kK>, StagedLefts, StagedLeft<T, kK>>(from, to);
    move<Rights, pto::TileRight<T, kK, kN>, StagedRights, StagedRight<T, kK>>(from, to);
  }

  template <class Place, class Tile, class StagedPlace, class StagedTile>
  TILEWRIGHT_AICORE static void move(int from, int to) {
    Tile tile;
    StagedTile staged;
    Place::place(tile, to);
    StagedPlace::place(staged, from);
    pto::TMOV(tile, staged);
    TILEWRIGHT_MONITOR(compute(PIPE_MTE1, tile, staged));
  }

  template <class T, int kK>
  TILEWRIGHT_AICORE void multiply(int slot) {
    pto::TileLeft<T, kM, kK> left;
    pto::TileRight<T, kK, kN> right;
    pto::TileAcc<std::conditional_t<std::is_same_v<T, int8_t>, int32_t, float>, kM, kN> sum;
    Lefts::place(left, slot);
    Rights::place(right, slot);
    Sums::place(sum, summing_ ? sums_.slot() : sums_.acquire());
    if (summing_) {
      barrier<PIPE_M>();
      pto::TMATMUL_ACC(sum, sum, left, right);
    } else {
      pto::TMATMUL(sum, left, right);
    }
    TILEWRIGHT_MONITOR(compute(PIPE_M, sum, left, right));
    summing_ = true;
  }

  DoubleBuffer<PIPE_MTE2, PIPE_MTE1> staged_;
  DoubleBuffer<PIPE_MTE1, PIPE_M> operands_;
  DoubleBuffer<PIPE_M, PIPE_FIX> sums_;
  bool summing_ = false;
};

}  // namespace tilewright::ascend
