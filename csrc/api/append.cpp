// fae_append_kv and its workspace query: a call is read, validated, described and launched.
#include "api/cache_arguments.h"
#include "api/call.h"
#include "api/describe.h"
#include "api/mla_arguments.h"
#include "api/overlap.h"
#include "common/params/auxiliary.h"
#include "plan/dispatch.h"

namespace fae {
namespace {

// Keys and queries have no channels in MLA without a rotary part.
void check_key_layout(char const* name, fae_tensor const& tensor, Layout layout,
                      fae_tensor const& v) {
  check_axes(name, tensor, layout);
  if (Shape(tensor).cols() > 0) check_head_dim(name, tensor, max_head_dim_qk(tensor, v));
}

// Returns the number of sequences.
int64_t check_new_tokens(fae_append_args const& args, Pointers pointers) {
  bool const is_packed = given(args.cu_seqlens_k_new);
  if (given(args.k) && args.k.ndim != (is_packed ? 3 : 4)) {
    fail(kInvalid,
         "k has shape %s. Give it the layout (batch, seqlen, heads, head_dim), or with "
         "cu_seqlens_k_new (tokens, heads, head_dim).",
         Shape(args.k).text().c_str());
  }
  Layout const layout = is_packed ? Layout::varlen : Layout::dense;
  for (auto const& [name, tensor] : {std::pair{"k", &args.k},
                                     {"v", &args.v},
                                     {"k_cache", &args.k_cache},
                                     {"v_cache", &args.v_cache}}) {
    Argument(name, *tensor, pointers).required();
  }
  check_key_layout("k", args.k, layout, args.v);
  check_layout("v", args.v, layout);
  check_key_layout("k_cache", args.k_cache, Layout::cache, args.v_cache);
  check_layout("v_cache", args.v_cache, Layout::cache);
  int const dtype = args.k.dtype;
  if (!is_16_bit(dtype)) {
    fail(kInvalid, "k has dtype %s. Convert k and v to float16 or bfloat16.", dtype_name(dtype));
  }
  check_tokens_fit_caches(args.k, args.v, args.k_cache, args.v_cache, pointers);
  return is_packed ? check_offsets("cu_seqlens_k_new", args.cu_seqlens_k_new, pointers)
                   : args.k.sizes[0];
}

void check_rotary(fae_append_args const& args, Pointers pointers) {
  if (given(args.rotary_cos) != given(args.rotary_sin)) {
    fail(kInvalid, "Only one of rotary_cos and rotary_sin is given. Give both or neither.");
  }
  Shape const k(args.k);
  if (given(args.rotary_cos)) {
    Shape const table(args.rotary_cos);
    if (args.rotary_cos.ndim != 2 || table.sizes[0] < 0 || table.sizes[1] < 0 ||
        2 * table.sizes[1] > k.cols()) {
      fail(kInvalid,
           "rotary_cos has shape %s. Give it shape (positions, r / 2), where r is at most the "
           "head size, %" PRId64 ".",
           table.text().c_str(), k.cols());
    }
    int const dtype = args.rotary_cos.dtype == FAE_FLOAT32 ? FAE_FLOAT32 : args.k.dtype;
    Argument("rotary_cos", args.rotary_cos, pointers).is(dtype, table, "");
    Argument("rotary_sin", args.rotary_sin, pointers).is(dtype, table, "that of rotary_cos");
  }
}

void check_queries(fae_append_args const& args, int64_t batch, Pointers pointers) {
  Argument("seqused_q", args.seqused_q, pointers).is(FAE_INT32, {batch}, "one per sequence");
  Argument const queries("q", args.q, pointers);
  if (given(args.q_rotated) || given(args.cu_seqlens_q)) queries.required();
  if (!given(args.q)) return;
  Argument("cu_seqlens_q", args.cu_seqlens_q, pointers)
      .is(FAE_INT32, {batch + 1}, "the batch + 1 offsets of the sequences");
  check_key_layout("q", args.q, given(args.cu_seqlens_q) ? Layout::varlen : Layout::dense, args.v);
  Shape q = Shape(args.q).with_cols(Shape(args.k).cols());
  if (!given(args.cu_seqlens_q)) q.sizes[0] = batch;
  bool const keeps_dtype =
      !given(args.q_rotated) && (is_16_bit(args.q.dtype) || args.q.dtype == FAE_FLOAT8_E4M3);
  queries.is(keeps_dtype ? args.q.dtype : args.k.dtype, q, "k's batch and head size")
      .has_aligned_rows();
  Argument("q_rotated", args.q_rotated, pointers)
      .is(args.k.dtype, q, "that of q")
      .has_aligned_rows()
      .is_writable();
}

// K and V may lie in one pool if each has pages of its own, or if both would write the same values.
bool caches_may_overlap(fae_append_args const& args) {
  return given(args.block_table_v) || (!given(args.rotary_cos) && copies_agree(args));
}

void check_memory(fae_append_args const& args) {
  Buffer const k_cache = {"k_cache", args.k_cache}, v_cache = {"v_cache", args.v_cache};
  if (!caches_may_overlap(args)) check_overlap({k_cache}, {v_cache});
  for (Buffer const& cache : {k_cache, v_cache}) {
    check_overlap({cache,
                   {"seqused_k", args.seqused_k},
                   {"q_rotated", args.q_rotated, {&args.q, 1}},
                   {"error_word", as_bytes(args.error_word, sizeof(int32_t))}},
                  {{"k", args.k},
                   {"v", args.v},
                   {"q", args.q},
                   {"cache_seqlens", args.cache_seqlens},
                   {"seqused_q", args.seqused_q},
                   {"cu_seqlens_k_new", args.cu_seqlens_k_new},
                   {"cu_seqlens_q", args.cu_seqlens_q},
                   {"block_table", args.block_table},
                   {"block_table_v", args.block_table_v},
                   {"cache_batch_idx", args.cache_batch_idx},
                   {"cache_leftpad", args.cache_leftpad},
                   {"rotary_cos", args.rotary_cos},
                   {"rotary_sin", args.rotary_sin},
                   DescaleArgument{"k_descale", args.k_descale, args.k_cache}.buffer(),
                   DescaleArgument{"v_descale", args.v_descale, args.v_cache}.buffer()});
  }
}

fae_append_args read(fae_append_args const* given_args, Pointers pointers) {
  auto const args = read_struct<fae_append_args>(given_args, FAE_APPEND_ARGS_INIT, "args");
  int64_t const batch = check_new_tokens(args, pointers);
  check_rotary(args, pointers);
  check_queries(args, batch, pointers);
  CacheArguments(args, args.k_cache, args.v_cache).check(batch, pointers);
  Argument("cache_seqlens", args.cache_seqlens, pointers)
      .required()
      .is(FAE_INT32, {batch}, "one per sequence");
  Argument("seqused_k", args.seqused_k, pointers)
      .is(FAE_INT32, {batch}, "one per sequence")
      .is_writable();
  using Blocks = DescaleArgument::Blocks;
  Blocks const blocks = given(args.block_table) ? Blocks::none : Blocks::as_needed;
  int64_t const heads = Shape(args.k).heads();
  DescaleArgument{"k_descale", args.k_descale, args.k_cache}.check(batch, heads, blocks, pointers);
  DescaleArgument{"v_descale", args.v_descale, args.v_cache}.check(batch, heads, blocks, pointers);
  if (pointers == Pointers::check) check_memory(args);
  return args;
}

Transfer transfer(fae_tensor const& from, fae_tensor const& to, fae_tensor const& cu_seqlens) {
  if (!given(from)) return {};
  return {view_of(from), view_of(to), seqlen_info_of(from, cu_seqlens, {})};
}

Rotary rotary_of(fae_append_args const& args) {
  if (!given(args.rotary_cos)) return {};
  bool const is_fp32 = args.rotary_cos.dtype == FAE_FLOAT32;
  auto const in_bytes = [&](fae_tensor const& table) {
    StridedView<char const> view = strided<char const>(table, 2);
    for (int64_t& stride : view.strides) stride *= is_fp32 ? 4 : 2;
    return view;
  };
  return {.cos = in_bytes(args.rotary_cos),
          .sin = in_bytes(args.rotary_sin),
          .is_fp32 = is_fp32,
          .interleaved = args.rotary_interleaved != 0,
          .channels = 2 * int(args.rotary_cos.sizes[1]),
          .positions = int(std::min<int64_t>(args.rotary_cos.sizes[0], INT_MAX))};
}

AppendParams describe(fae_append_args const& args, fae_kernels family) {
  CacheArguments const cache(args, args.k_cache, args.v_cache);
  int const batch = args.cache_seqlens.sizes[0];
  return {.dtype = dtype_of(args.k),
          .cache_is_e4m3 = args.k_cache.dtype == FAE_FLOAT8_E4M3,
          .batch = batch,
          .slots = cache.slots(),
          .k = transfer(args.k, args.k_cache, args.cu_seqlens_k_new),
          .v = transfer(args.v, args.v_cache, args.cu_seqlens_k_new),
          .q = transfer(args.q, args.q_rotated, args.cu_seqlens_q),
          .k_pages = cache.k_pages(batch),
          .v_pages = cache.v_pages(batch),
          .k_descale = DescaleArgument{"", args.k_descale, args.k_cache}.describe(),
          .v_descale = DescaleArgument{"", args.v_descale, args.v_cache}.describe(),
          .lengths = strided<int const>(args.cache_seqlens),
          .counts = strided<int const>(args.seqused_q),
          .first_slot = strided<int const>(args.cache_leftpad),
          .new_lengths = strided<int>(args.seqused_k),
          .rotary = rotary_of(args),
          .has_q = given(args.q),
          .rotates_q = given(args.q_rotated),
          .q_advances = args.q_advances != 0,
          .error_word = args.error_word,
          .use_pdl = uses_pdl(family)};
}

}  // namespace
}  // namespace fae

fae_status fae_append_kv(fae_append_args const* args, void*, size_t, fae_stream stream) {
  using namespace fae;
  return guarded([&] {
    fae_append_args const checked = read(args, Pointers::check);
    fae_kernels const family = choose_family(current_device(), FAE_KERNELS_AUTO);
    check_cuda(launch_append(describe(checked, family), stream), "launch the append kernel");
  });
}

fae_status fae_append_kv_workspace(fae_append_args const* args, size_t* bytes) {
  using namespace fae;
  return guarded([&] {
    read(args, Pointers::ignore);
    not_null(bytes, "bytes") = 0;
  });
}
