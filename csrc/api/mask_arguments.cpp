#include "api/mask_arguments.h"

#include "api/cache_arguments.h"
#include "api/describe.h"

namespace fae {
namespace {

constexpr int64_t kMaxPatterns = 1 << 30;
constexpr int64_t kMaxTmaStrideBytes = (int64_t(1) << 40) - 16;

int64_t blocks_along(int64_t length, int64_t block) { return (length + block - 1) / block; }

// The tensor must have the shape `full`, except that its first `axes` axes may have size 1.
void check_broadcasts(char const* name, fae_tensor const& tensor, Shape const& full, int axes,
                      char const* meaning) {
  Shape expected = full;
  for (int axis = 0; axis < axes; ++axis) {
    if (tensor.sizes[axis] == 1) expected.sizes[axis] = 1;
  }
  if (tensor.ndim == full.ndim && Shape(tensor) == expected) return;
  fail(kInvalid, "%s has shape %s. Give it shape %s: %s.", name, Shape(tensor).text().c_str(),
       full.text().c_str(), meaning);
}

// For a tensor with a value for each score.
void check_per_score(char const* name, fae_tensor const& tensor, Shape const& scores,
                     Pointers pointers) {
  check_broadcasts(name, tensor, scores, 4,
                   "batch, query heads, queries and keys, each of which may be 1 to broadcast");
  Argument(name, tensor, pointers).is(tensor.dtype, tensor, "");
}

void check_block_size(char const* name, int size) {
  if (size > 0 && size % kMaskBlock == 0) return;
  fail(kInvalid, "%s is %d. Give a positive multiple of %d.", name, size, kMaskBlock);
}

bool varies_along(fae_tensor const& tensor, int axis) {
  return tensor.sizes[axis] > 1 && tensor.strides[axis] != 0;
}

Shape without_broadcasts(fae_tensor const& tensor) {
  Shape shape(tensor);
  for (int axis = 0; axis < shape.ndim; ++axis) {
    if (tensor.strides[axis] == 0) shape.sizes[axis] = std::min<int64_t>(shape.sizes[axis], 1);
  }
  return shape;
}

// A view of the first byte of each element.
template <class Byte>
StridedView<Byte, 4> bytes_of(fae_tensor const& tensor) {
  auto view = strided<Byte, 4>(tensor, 4);
  for (int64_t& stride : view.strides) stride *= element_bytes(tensor.dtype);
  return view;
}

// A block that is longer than the tensor covers as much as one that just holds it.
FastDivmod block_size_of(int size, int length) {
  return FastDivmod::of(std::min(size, ceil_div(length, kMaskBlock) * kMaskBlock));
}

}  // namespace

char const* MaskArguments::mask_name() const {
  return given(args_.attn_mask)     ? "attn_mask"
         : given(args_.mask_blocks) ? "mask_blocks"
         : given(args_.mask_ranges) ? "mask_ranges"
                                    : nullptr;
}

void MaskArguments::check(Pointers pointers) const {
  check_combination();
  if (given(args_.attn_mask)) check_bool_mask(pointers);
  if (given(args_.mask_blocks)) check_blocks(pointers);
  if (given(args_.mask_ranges)) check_ranges(pointers);
  if (given(args_.attn_bias)) check_bias(pointers);
}

void MaskArguments::check_combination() const {
  if (given(args_.attn_mask) + given(args_.mask_blocks) + given(args_.mask_ranges) > 1) {
    fail(kInvalid, "%s is given with %s. Give the mask in only one form.", mask_name(),
         given(args_.mask_ranges) ? "mask_ranges" : "mask_blocks");
  }
  if (given(args_.mask_patterns) && !given(args_.mask_blocks)) {
    fail(kInvalid, "mask_patterns is given without mask_blocks. Give the blocks that name them.");
  }
  // Python calls every form of mask attn_mask.
  char const* const name = given(args_.attn_mask)     ? "attn_mask"
                           : given(args_.mask_blocks) ? "attn_mask (as mask_blocks)"
                           : given(args_.mask_ranges) ? "attn_mask (as mask_ranges)"
                           : given(args_.attn_bias)   ? "attn_bias"
                                                      : nullptr;
  auto const refuse_if = [&](bool condition, char const* feature, char const* remedy) {
    if (name && condition) fail(kInvalid, "%s is given with %s. %s.", name, feature, remedy);
  };
  refuse_if(is_cache(args_), "a KV cache", "Gather the keys and values into dense tensors");
  refuse_if(given(args_.cu_seqlens_q), "cu_seqlens_q",
            "Pass the packed tokens as a batch of one, with a mask that keeps the sequences apart");
  refuse_if(args_.k.dtype == FAE_FLOAT8_E4M3, "float8_e4m3fn inputs",
            "Keep q, k and v in float16 or bfloat16");
  refuse_if(args_.batch_invariant, "batch_invariant", "Leave one of them out");
}

void MaskArguments::check_bool_mask(Pointers pointers) const {
  fae_tensor const& mask = args_.attn_mask;
  if (mask.dtype != FAE_BOOL) {
    fail(kInvalid,
         "attn_mask has dtype %s. Convert it to bool, with true for the keys to keep, or give "
         "values to add to the scores as attn_bias.",
         dtype_name(mask.dtype));
  }
  check_per_score("attn_mask", mask, scores(), pointers);
  if (has_scores()) packed_shape("attn_mask", without_broadcasts(mask));
}

void MaskArguments::check_blocks(Pointers pointers) const {
  check_block_size("mask_block_q", args_.mask_block_q);
  check_block_size("mask_block_k", args_.mask_block_k);
  Shape grid = scores();
  grid.sizes[2] = blocks_along(grid.sizes[2], args_.mask_block_q);
  grid.sizes[3] = blocks_along(grid.sizes[3], args_.mask_block_k);
  check_broadcasts("mask_blocks", args_.mask_blocks, grid, 2,
                   "batch or 1, query heads or 1, and the blocks of mask_block_q queries and of "
                   "mask_block_k keys");
  Argument("mask_blocks", args_.mask_blocks, pointers).is(FAE_INT32, args_.mask_blocks, "");
  int64_t const count = std::clamp<int64_t>(args_.mask_patterns.sizes[0], 0, kMaxPatterns);
  Argument("mask_patterns", args_.mask_patterns, pointers)
      .is(FAE_INT32, {count, FAE_MASK_PATTERN_WORDS}, "a row for each pattern of fae_pack_mask")
      .is_contiguous();
}

// Kernels load a range as one 8-byte value.
void MaskArguments::check_ranges(Pointers pointers) const {
  fae_tensor const& ranges = args_.mask_ranges;
  check_broadcasts("mask_ranges", ranges, {args_.q.sizes[0], args_.q.sizes[1], 2}, 1,
                   "batch or 1, queries, and the begin and end of each range");
  Argument("mask_ranges", ranges, pointers)
      .is(FAE_INT32, ranges, "")
      .is_contiguous(1)
      .aligned_to(sizeof(Range));
  if (!Shape(ranges).empty() && stride_from_end(ranges, 3) % 2 != 0) {
    fail(kInvalid, "mask_ranges has stride %" PRId64 " on axis 0. Copy it so that this is even.",
         ranges.strides[0]);
  }
}

void MaskArguments::check_bias(Pointers pointers) const {
  fae_tensor const& bias = args_.attn_bias;
  if (bias.dtype != args_.q.dtype && bias.dtype != FAE_FLOAT32) {
    fail(kInvalid, "attn_bias has dtype %s. Convert it to %s, which q has, or to float32%s.",
         dtype_name(bias.dtype), dtype_name(args_.q.dtype),
         bias.dtype == FAE_BOOL ? ", or give it as attn_mask" : "");
  }
  check_per_score("attn_bias", bias, scores(), pointers);
}

void MaskArguments::check_dbias(fae_tensor const& dbias, Pointers pointers) const {
  if (given(dbias) && !given(args_.attn_bias)) {
    fail(kInvalid, "dbias is given, but the forward call has no attn_bias. Leave dbias absent.");
  }
  Argument("dbias", dbias, pointers)
      .is(args_.attn_bias.dtype, args_.attn_bias, "that of attn_bias")
      .is_writable();
}

// The null pointer of a query counts as aligned.
bool MaskArguments::has_strided_bias() const {
  if (!has_bias()) return false;
  auto const [bytes, is_fp32] = bias();
  auto const [batch_stride, head_stride, row_stride, key_stride] = bytes.strides;
  auto const is_aligned = [](int64_t stride) { return stride >= 0 && stride % 16 == 0; };
  bool const has_contiguous_rows = key_stride == sizeof(uint16_t) || args_.k.sizes[1] == 1;
  return is_fp32 || !has_contiguous_rows || reinterpret_cast<uintptr_t>(bytes.data) % 16 != 0 ||
         !is_aligned(batch_stride) || !is_aligned(head_stride) || !is_aligned(row_stride) ||
         row_stride > kMaxTmaStrideBytes;
}

BlockMask MaskArguments::block_mask() const {
  BlockMask mask = {.queries = std::max(size_from_end(args_.q, 3), 1),
                    .keys = std::max(size_from_end(args_.k, 3), 1)};
  if (!has_mask()) return mask;
  if (has_ranges()) {
    mask.ranges = static_cast<Range const*>(args_.mask_ranges.data);
    mask.ranges_per_batch = stride_from_end(args_.mask_ranges, 3) / 2;
    mask.varies_by_batch = varies_along(args_.mask_ranges, 0);
    return mask;
  }
  fae_tensor const& per_head = given(args_.attn_mask) ? args_.attn_mask : args_.mask_blocks;
  mask.varies_by_batch = varies_along(per_head, 0);
  mask.varies_by_head = varies_along(per_head, 1);
  if (given(args_.mask_blocks)) {
    mask.blocks = strided<int const, 4>(args_.mask_blocks, 4);
    mask.block_rows = block_size_of(args_.mask_block_q, mask.queries);
    mask.block_cols = block_size_of(args_.mask_block_k, mask.keys);
  }
  if (given(args_.mask_patterns)) {
    mask.patterns = static_cast<MaskPattern const*>(args_.mask_patterns.data);
    mask.pattern_count = args_.mask_patterns.sizes[0];
  }
  return mask;
}

PackMaskParams MaskArguments::bool_mask() const {
  if (!has_scores() || !given(args_.attn_mask)) return {};
  return pack_params_of(args_.attn_mask, without_broadcasts(args_.attn_mask));
}

// A call without scores still needs the dtype, to fill dbias with zeros.
Bias MaskArguments::bias() const {
  Bias bias = {.is_fp32 = args_.attn_bias.dtype == FAE_FLOAT32};
  if (has_bias()) bias.bytes = bytes_of<char const>(args_.attn_bias);
  return bias;
}

BiasGradient bias_gradient_of(fae_tensor const& dbias) {
  BiasGradient gradient = {.bytes = bytes_of<char>(dbias)};
  if (given(dbias)) std::copy_n(dbias.sizes, 4, gradient.sizes);
  return gradient;
}

Shape packed_shape(char const* name, Shape const& mask) {
  auto const [batch, heads, queries, keys] = mask.sizes;
  int64_t const rows = blocks_along(queries, kMaskBlock), cols = blocks_along(keys, kMaskBlock);
  if (double const count = double(batch) * heads * rows * cols; count > kMaxPatterns) {
    fail(kInvalid,
         "%s has shape %s, which is %.0f blocks of %d x %d. Give at most %" PRId64
         " blocks, or give the mask as ranges or as larger blocks.",
         name, mask.text().c_str(), count, kMaskBlock, kMaskBlock, kMaxPatterns);
  }
  return {batch, heads, rows, cols};
}

PackMaskParams pack_params_of(fae_tensor const& mask, Shape const& shape) {
  PackMaskParams params = {.mask = bytes_of<uint8_t const>(mask)};
  std::copy_n(shape.sizes, 4, params.sizes);
  return params;
}

}  // namespace fae
