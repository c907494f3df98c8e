// fae_write_kv: a call is read, validated, described and launched.
#include "api/cache_arguments.h"
#include "api/call.h"
#include "api/describe.h"
#include "api/overlap.h"
#include "common/params/auxiliary.h"
#include "plan/dispatch.h"

namespace fae {
namespace {

constexpr Pointers kCheck = Pointers::check;

void check_dimensions(fae_write_args const& args) {
  for (auto const& [name, tensor] : {std::pair{"k", &args.k}, {"v", &args.v}}) {
    Argument(name, *tensor, kCheck).required();
    if (tensor->ndim != 3) {
      fail(kInvalid, "%s has shape %s. Give it the layout (tokens, heads, head_dim).", name,
           Shape(*tensor).text().c_str());
    }
    check_layout(name, *tensor, Layout::varlen, kMaxRows);
  }
  for (auto const& [name, tensor] :
       {std::pair{"k_cache", &args.k_cache}, {"v_cache", &args.v_cache}}) {
    Argument(name, *tensor, kCheck).required();
    check_layout(name, *tensor, tensor->ndim == 3 ? Layout::varlen : Layout::cache, kMaxRows);
  }
}

void check_tokens(fae_write_args const& args) {
  int const dtype = args.k.dtype;
  if (!is_16_bit(dtype) && dtype != FAE_FLOAT8_E4M3) {
    fail(kInvalid, "k has dtype %s. Convert k and v to float16 or bfloat16.", dtype_name(dtype));
  }
  check_tokens_fit_caches(args.k, args.v, args.k_cache, args.v_cache, kCheck);
  Argument("slots", args.slots, kCheck)
      .required()
      .is(args.slots.dtype == FAE_INT32 ? FAE_INT32 : FAE_INT64, {args.k.sizes[0]},
          "one per token");
}

void check_descale(char const* name, fae_tensor const& descale, int64_t heads) {
  Shape const per_head = descale.ndim == 2 ? Shape{1, heads} : Shape{heads};
  Argument(name, descale, kCheck)
      .is(FAE_FLOAT32, is_one_element(descale) ? Shape(descale) : per_head,
          "one per KV head, or a single element");
}

void check_memory(fae_write_args const& args) {
  Buffer const k_cache = {"k_cache", args.k_cache}, v_cache = {"v_cache", args.v_cache};
  if (!copies_agree(args)) {
    check_overlap({k_cache}, {v_cache});
  }
  for (Buffer const& cache : {k_cache, v_cache}) {
    check_overlap({cache, {"error_word", as_bytes(args.error_word, sizeof(int32_t))}},
                  {{"k", args.k},
                   {"v", args.v},
                   {"slots", args.slots},
                   {"k_descale", args.k_descale},
                   {"v_descale", args.v_descale}});
  }
}

fae_write_args read_write(fae_write_args const* given_args) {
  auto args = read_struct<fae_write_args>(given_args, FAE_WRITE_ARGS_INIT, "args");
  check_dimensions(args);
  check_tokens(args);
  if (args.k.dtype == args.k_cache.dtype) args.k_descale = args.v_descale = FAE_TENSOR_INIT;
  check_descale("k_descale", args.k_descale, Shape(args.k).heads());
  check_descale("v_descale", args.v_descale, Shape(args.k).heads());
  check_memory(args);
  return args;
}

WriteParams describe(fae_write_args const& args, fae_kernels family) {
  uint64_t const page_slots = size_from_end(args.k_cache, 3);
  return {.dtype = dtype_of(args.k),
          .quantizes = args.k.dtype != args.k_cache.dtype,
          .tokens = size_from_end(args.k, 3),
          .heads = size_from_end(args.k, 2),
          .k = {view_of(args.k), view_of(args.k_cache), strided<float const>(args.k_descale)},
          .v = {view_of(args.v), view_of(args.v_cache), strided<float const>(args.v_descale)},
          .slots = args.slots.data,
          .slots_stride = args.slots.strides[0],
          .slots_are_int64 = args.slots.dtype == FAE_INT64,
          .page_slots = page_slots,
          .cache_slots = page_slots * (args.k_cache.ndim == 4 ? args.k_cache.sizes[0] : 1),
          .error_word = args.error_word,
          .use_pdl = uses_pdl(family)};
}

}  // namespace
}  // namespace fae

fae_status fae_write_kv(fae_write_args const* args, fae_stream stream) {
  using namespace fae;
  return guarded([&] {
    fae_write_args const checked = read_write(args);
    fae_kernels const family = choose_family(current_device(), FAE_KERNELS_AUTO);
    check_cuda(launch_write(describe(checked, family), stream), "launch the write kernel");
  });
}
