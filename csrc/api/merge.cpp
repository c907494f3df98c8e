// fae_merge and its workspace query: a call is read, validated, described and launched.
#include "common/params/auxiliary.h"

#include <string>

#include "api/call.h"
#include "api/describe.h"
#include "api/overlap.h"

namespace fae {
namespace {

// Checks a tensor whose dtype and layout other arguments must match.
void check_dtype_and_layout(char const* name, fae_tensor const& tensor, Pointers pointers) {
  Argument(name, tensor, pointers).required();
  if (!is_16_bit(tensor.dtype) && tensor.dtype != FAE_FLOAT32) {
    fail(kInvalid, "%s has dtype %s. Convert it to float16, bfloat16 or float32.", name,
         dtype_name(tensor.dtype));
  }
  if (tensor.ndim != 3 && tensor.ndim != 4) {
    fail(kInvalid,
         "%s has %d dimensions. Give it the layout (batch, seqlen, heads, head_dim), or "
         "(tokens, heads, head_dim).",
         name, tensor.ndim);
  }
  check_layout(name, tensor, tensor.ndim == 3 ? Layout::varlen : Layout::dense, kMaxRows);
}

std::string part_name(char const* list, int index) {
  return std::string(list) + "[" + std::to_string(index) + "]";
}

void check_part(fae_merge_args const& args, int index, Pointers pointers) {
  Argument(part_name("outs", index).c_str(), args.outs[index], pointers)
      .required()
      .is(args.outs[0].dtype, args.out, "that of out")
      .has_aligned_rows();
  Argument(part_name("lses", index).c_str(), args.lses[index], pointers)
      .required()
      .is(FAE_FLOAT32, lse_shape(args.out), "one value per head and query");
}

// The kernel counts rows in an int, after it has rounded the tokens up to a multiple of 8.
void check_row_count(fae_tensor const& out) {
  Shape const shape(out);
  double const tokens = double(out.ndim == 4 ? shape.sizes[0] : 1) * shape.rows();
  if ((tokens + 7) * shape.heads() > 2. * kMaxRows) {
    fail(FAE_UNSUPPORTED, "out has shape %s, with about 2^31 rows or more. Merge it in slices.",
         shape.text().c_str());
  }
}

void check_memory(fae_merge_args const& args) {
  for (int index = 0; index < int(args.count); ++index) {
    check_overlap(
        {{"out", args.out, {args.outs, args.count}}, {"lse", args.lse, {args.lses, args.count}}},
        {{part_name("outs", index).c_str(), args.outs[index]},
         {part_name("lses", index).c_str(), args.lses[index]}});
  }
}

fae_merge_args read_merge(fae_merge_args const* given, Pointers pointers) {
  auto const args = read_struct<fae_merge_args>(given, FAE_MERGE_ARGS_INIT, "args");
  if (args.count < 1 || args.count > FAE_MAX_MERGE_PARTS) {
    fail(kInvalid, "count is %zu. Give from 1 to %d parts, and merge more in several calls.",
         args.count, FAE_MAX_MERGE_PARTS);
  }
  check_dtype_and_layout("outs[0]", not_null(args.outs, "outs"), pointers);
  not_null(args.lses, "lses");
  check_dtype_and_layout("out", args.out, pointers);
  for (int index = 0; index < int(args.count); ++index) check_part(args, index, pointers);
  Argument("out", args.out, pointers)
      .is(args.out.dtype, args.out, "")
      .has_aligned_rows()
      .is_writable();
  Argument("lse", args.lse, pointers)
      .is(FAE_FLOAT32, lse_shape(args.out), "one value per head and query")
      .is_writable();
  check_row_count(args.out);
  if (pointers == Pointers::check) check_memory(args);
  return args;
}

Result result_of(fae_tensor const& out, fae_tensor const& lse) {
  auto const stride_bytes = [&](int nth) {
    return stride_from_end(out, nth) * element_bytes(out.dtype);
  };
  return {
      .out = {static_cast<char*>(out.data), {stride_bytes(4), stride_bytes(3), stride_bytes(2)}},
      .lse = strided<float>(lse, 3)};
}

MergeParams describe(fae_merge_args const& args) {
  MergeParams params = {.batch = args.out.ndim == 4 ? size_from_end(args.out, 4) : 1,
                        .rows = size_from_end(args.out, 3),
                        .heads = size_from_end(args.out, 2),
                        .cols = size_from_end(args.out, 1),
                        .count = int(args.count),
                        .part_dtype = args.outs[0].dtype,
                        .merged_dtype = args.out.dtype,
                        .merged = result_of(args.out, args.lse)};
  for (int index = 0; index < params.count; ++index) {
    params.parts[index] = result_of(args.outs[index], args.lses[index]);
  }
  return params;
}

}  // namespace
}  // namespace fae

fae_status fae_merge(fae_merge_args const* args, void*, size_t, fae_stream stream) {
  using namespace fae;
  return guarded([&] {
    MergeParams const params = describe(read_merge(args, Pointers::check));
    check_cuda(launch_merge(params, stream), "launch the merge kernel");
  });
}

fae_status fae_merge_workspace(fae_merge_args const* args, size_t* bytes) {
  using namespace fae;
  return guarded([&] {
    read_merge(args, Pointers::ignore);
    not_null(bytes, "bytes") = 0;
  });
}
