// fae_pack_mask: a call is read, validated, described and launched.
#include "api/call.h"
#include "api/mask_arguments.h"
#include "api/overlap.h"

namespace fae {
namespace {

void check_mask(fae_tensor const& mask) {
  Argument const argument("mask", mask, Pointers::check);
  argument.required();
  Shape const shape(mask);
  auto const is_length = [](int64_t size) { return 0 <= size && size <= kMaxRows; };
  if (mask.ndim != 4 || !std::ranges::all_of(shape.sizes, is_length)) {
    fail(kInvalid,
         "mask has shape %s. Give it the layout (batch, heads, queries, keys), with each size "
         "between 0 and %d.",
         shape.text().c_str(), kMaxRows);
  }
  argument.is(FAE_BOOL, shape, "");
}

void check_results(fae_pack_mask_args const& args) {
  Shape const grid = packed_shape("mask", args.mask);
  Argument("blocks", args.blocks, Pointers::check)
      .required()
      .is(FAE_INT32, grid, "the mask's, with its queries and keys in blocks of 64")
      .is_contiguous();
  auto const [batch, heads, rows, cols] = grid.sizes;
  int64_t const count = grid.empty() ? 0 : batch * heads * rows * cols;
  Argument("patterns", args.patterns, Pointers::check)
      .is(FAE_INT32, {count, FAE_MASK_PATTERN_WORDS}, "a row for each block")
      .is_contiguous();
  check_overlap({{"blocks", args.blocks}, {"patterns", args.patterns}}, {{"mask", args.mask}});
}

PackMaskParams describe(fae_pack_mask_args const& args) {
  PackMaskParams params = pack_params_of(args.mask, args.mask);
  params.blocks = static_cast<int*>(args.blocks.data);
  if (given(args.patterns)) params.patterns = static_cast<MaskPattern*>(args.patterns.data);
  return params;
}

}  // namespace
}  // namespace fae

fae_status fae_pack_mask(fae_pack_mask_args const* given, fae_stream stream) {
  using namespace fae;
  return guarded([&] {
    auto const args = read_struct<fae_pack_mask_args>(given, FAE_PACK_MASK_ARGS_INIT, "args");
    check_mask(args.mask);
    check_results(args);
    check_cuda(launch_pack_mask(describe(args), stream), "launch the kernel that packs a mask");
  });
}
