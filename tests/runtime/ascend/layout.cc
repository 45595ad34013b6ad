// Compiles, unless one of the macros below is given a value that a 910B would not take.
#include "csrc/common/ascend/cube.h"
#include "csrc/common/ascend/port.h"

#ifndef START
#define START 64
#endif
#ifndef COLUMNS
#define COLUMNS 64
#endif
#ifndef TILES
#define TILES 45
#endif
#ifndef ADDED
#define ADDED float
#endif
#ifndef NARROWED
#define NARROWED half
#endif
#ifndef DEPTH
#define DEPTH 128
#endif
#ifndef SUM_ROWS
#define SUM_ROWS 128
#endif
#ifndef MEMORY
#define MEMORY L0A
#endif
#ifndef EVENT
#define EVENT 6
#endif

namespace tilewright::ascend {

struct Start {
  static constexpr int kEnd = START;
};

void on_vector() {
  using Floats = Vecs<Start, float, 16, COLUMNS, TILES>;
  convert(Vec<NARROWED, 16, COLUMNS>{0}, Floats::at());
  const Vec<ADDED, 16, 64> values{0};
  add(values, values, values);
  DoubleBuffer<PIPE_MTE2, PIPE_V, EVENT> buffer;
}

void on_cube(Matrix<half> operand) {
  Cube<SUM_ROWS, 128> cube;
  cube.add_product<DEPTH>(operand, operand, DEPTH);
  pto::TileLeft<half, 16, 16> left;
  Slots<MEMORY, 0, 512, 1>::place(left, 0);
}

}  // namespace tilewright::ascend
