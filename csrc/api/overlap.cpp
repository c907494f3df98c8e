#include "api/overlap.h"

#include "api/argument.h"
#include "api/footprint.h"

namespace fae {
namespace {

std::optional<Footprint> footprint_of(fae_tensor const& tensor) {
  if (!given(tensor)) return std::nullopt;
  return Footprint::of(tensor.data, element_bytes(tensor.dtype),
                       {tensor.sizes, size_t(tensor.ndim)}, tensor.strides);
}

bool is_in_place(Buffer const& result, Buffer const& input) {
  auto const is_input = [&](fae_tensor const& tensor) { return &tensor == &input.tensor; };
  return std::ranges::any_of(result.in_place_of, is_input) &&
         is_same_view(result.tensor, input.tensor);
}

[[noreturn]] void refuse_strides(Buffer const& result) {
  Shape strides(result.tensor);
  std::copy_n(result.tensor.strides, strides.ndim, strides.sizes);
  fail(kInvalid,
       "%s has strides %s for its shape %s, so results would overwrite each other. Give every "
       "element its own memory.",
       result.name, strides.text().c_str(), Shape(result.tensor).text().c_str());
}

void check_apart(Buffer const& result, Footprint const& written, Buffer const& other) {
  auto const bytes = footprint_of(other.tensor);
  if (!bytes || !written.overlaps(*bytes) || is_in_place(result, other)) return;
  fail(kInvalid,
       "%s at %p overlaps %s at %p, and this call writes to %s. Give each its own memory.",
       result.name, result.tensor.data, other.name, other.tensor.data, result.name);
}

}  // namespace

void check_overlap(std::initializer_list<Buffer> results, std::initializer_list<Buffer> inputs) {
  for (Buffer const& result : results) {
    auto const written = footprint_of(result.tensor);
    if (!written) continue;
    if (written->overlaps_itself()) refuse_strides(result);
    for (Buffer const& later : std::span(&result + 1, results.end())) {
      check_apart(result, *written, later);
    }
    for (Buffer const& input : inputs) check_apart(result, *written, input);
  }
}

bool is_same_view(fae_tensor const& a, fae_tensor const& b) {
  if (a.data != b.data || a.dtype != b.dtype || Shape(a) != Shape(b)) return false;
  for (int axis = 0; axis < a.ndim; ++axis) {
    if (a.sizes[axis] > 1 && a.strides[axis] != b.strides[axis]) return false;
  }
  return true;
}

fae_tensor as_bytes(void* data, size_t bytes) {
  constexpr fae_dtype kOneByte = FAE_BOOL;
  return {data, data ? kOneByte : FAE_ABSENT, 1, {int64_t(bytes)}, {1}};
}

}  // namespace fae
