// Why a device cannot run a kernel. Both are thrown while a signature is prepared, so before
// anything is written.
#pragma once

#include <stdexcept>

namespace tilewright {

// The device, or its MIG slice, cannot hold a launch of this shape. A smaller one may do.
struct DoesNotFit : std::runtime_error {
  using std::runtime_error::runtime_error;
};

// Something that the user can mend is missing. The message says how.
struct Unavailable : std::runtime_error {
  using std::runtime_error::runtime_error;
};

}  // namespace tilewright
