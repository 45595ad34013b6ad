// Rounding of counts, for the host and the device.
#pragma once

namespace tilewright {

constexpr int ceil_div(int value, int step) { return (value + step - 1) / step; }
constexpr int round_up(int value, int step) { return ceil_div(value, step) * step; }

}  // namespace tilewright
