// What the bindings of the Ascend extensions share.
#pragma once

#include <pybind11/pybind11.h>

#include "csrc/common/ascend/grid.h"

namespace tilewright::ascend {

// A launch's keyword arguments, each of which takes the type of the field that it is given to.
class Arguments {
  struct Value {
    pybind11::object object;

    template <class T>
    operator T() const {
      return object.cast<T>();
    }
  };

 public:
  explicit Arguments(const pybind11::kwargs& values) : values_(values) {}

  Value operator[](const char* name) const { return {values_[name]}; }
  Grid grid() const { return {.blocks = (*this)["blocks"], .stream = (*this)["stream"]}; }

 private:
  const pybind11::kwargs& values_;
};

}  // namespace tilewright::ascend
