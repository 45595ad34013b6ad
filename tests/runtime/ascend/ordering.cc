// A small kernel that is right, unless the program's argument names a fault to plant in it.
//
// In each of two blocks the cube squares a matrix, and each vector core copies half of the result,
// row by row through one pair of tiles, doubling it twice on the way.
#include <iostream>
#include <string_view>
#include <vector>

#include "csrc/common/ascend/cube.h"
#include "csrc/common/ascend/port.h"

namespace tilewright::ascend {
namespace {

constexpr int kSide = 16, kBlocks = 2;

std::string_view fault;
std::vector<float> ones(kSide* kSide, 1), squares(kBlocks * kSide * kSide), results(squares.size());

Matrix<float> of_block(std::vector<float>& values, int block) {
  return Matrix<float>{reinterpret_cast<Address>(values.data()), kSide}.from(block * kSide);
}

template <pipe_t kFrom, pipe_t kTo>
void order(std::string_view unless) {
  if (fault == unless) return;
  set<kFrom, kTo>(0);
  wait<kFrom, kTo>(0);
}

void on_cube(int block) {
  Cube<kSide, kSide> cube;
  Matrix<float> a = of_block(ones, 0);
  if (fault == "long_stride") a.stride = 1 << 16;
  cube.add_product<kSide>(a, of_block(ones, 0), kSide, fault == "long_stride" ? 1 : kSide);
  if (fault == "early_signal") FromCube<0>::send();
  cube.store(of_block(squares, block));
  if (fault != "early_signal" && fault != "no_signal") FromCube<0>::send();
  const int extra = fault == "extra_signal" ? 1 : fault == "many_signals" ? 16 : 0;
  for (int i = 0; i < extra; ++i) FromCube<1>::send();
}

using Loaded = Vecs<Slots<Unified, 0, 0, 0>, float, 1, kSide>;
using Doubled = Vecs<Loaded, float, 1, kSide>;

void copy_row(Matrix<float> to, Matrix<float> from) {
  if (fault != "no_load") load(Loaded::at(), from);
  order<PIPE_MTE2, PIPE_V>("load_to_vector");
  auto loaded = Loaded::at().tile(), doubled = Doubled::at().tile();
  pto::TADD(doubled, loaded, loaded);
  TILEWRIGHT_MONITOR(compute(PIPE_V, doubled, loaded));
  if (fault != "no_barrier") barrier<PIPE_V>();
  scale(Doubled::at(), 2);
  order<PIPE_V, PIPE_MTE2>("early_refill");
  order<PIPE_V, PIPE_MTE3>("vector_to_store");
  store(to, Doubled::at());
  order<PIPE_MTE3, PIPE_V>("early_reuse");
}

void on_vector(int block, int half) {
  if (fault != "no_receive") FromCube<0>::receive();
  const auto to = of_block(results, fault == "shared_output" ? 0 : block);
  for (int row = half; row < kSide; row += kVectorCores) {
    copy_row(to.from(row), of_block(squares, block).from(row));
  }
  if (fault == "no_set") wait<PIPE_V, PIPE_MTE2>(1);
  if (fault == "no_wait" || fault == "two_sets") set<PIPE_V, PIPE_MTE2>(1);
  if (fault == "two_sets") set<PIPE_V, PIPE_MTE2>(1);
  if (fault == "ninth_event") set<PIPE_V, PIPE_MTE2>(8);
  if (fault == "third_slot") Loaded::at(2);
  if (fault == "long_tile") Loaded::at().first(1, kSide + 1).tile();
  if (fault == "long_column") Loaded::at().first(1, kSide + 1).as_column();
  if (fault == "second_row") Loaded::at().row(1);
  if (fault == "odd_offset") Vec<float, 1, kSide>{4}.tile();
  if (fault == "in_scratch") Vec<float, 1, kSide>{Unified::kCapacity}.tile();
}

}  // namespace
}  // namespace tilewright::ascend

int main(int, char** arguments) {
  using namespace tilewright::ascend;
  fault = arguments[1];
  try {
    simulator::run("kernel", kBlocks, on_cube, on_vector);
  } catch (const std::runtime_error& error) {
    std::cout << error.what() << '\n';
  }
  std::cout << (std::ranges::count(results, 4 * kSide) == std::ssize(results) ? "right" : "wrong");
}
