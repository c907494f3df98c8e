// The test that every call with a result buffer pays for. It takes microseconds in Python, so
// flashattn_ext/_core/overlap.py runs only once this has found something, to allow it or name it.
#pragma once

#include <pybind11/pybind11.h>

namespace fae::python {

// Whether one of `results` has a byte in common with itself, another result, or one of `inputs`.
// Items that are not tensors are skipped.
bool overlaps(pybind11::tuple const& results, pybind11::tuple const& inputs);

}  // namespace fae::python
