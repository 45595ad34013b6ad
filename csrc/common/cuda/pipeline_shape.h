// What the host tells a kernel of its pipeline: see pipeline.cuh.
#pragma once

namespace tilewright {

// Stages that the host has fitted to a call, each of so many rows of an smem tile.
struct PipelineShape {
  int stages, stage_rows;

  constexpr int rows() const { return stages * stage_rows; }
};

}  // namespace tilewright
