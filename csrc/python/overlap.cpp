#include "overlap.h"

#include <algorithm>
#include <vector>

#include "tensors.h"

namespace py = pybind11;

namespace fae::python {

bool overlaps(py::tuple const& results, py::tuple const& inputs) {
  std::vector<Footprint> written;
  written.reserve(results.size());
  auto const is_written = [&](Footprint const& bytes) {
    return std::ranges::any_of(written, [&](auto const& result) { return result.overlaps(bytes); });
  };
  for (py::handle const result : results) {
    auto const bytes = footprint_of(result);
    if (!bytes) continue;
    if (bytes->overlaps_itself() || is_written(*bytes)) return true;
    written.push_back(*bytes);
  }
  for (py::handle const input : inputs) {
    if (auto const bytes = footprint_of(input); bytes && is_written(*bytes)) return true;
  }
  return false;
}

}  // namespace fae::python
