// The arguments that describe a KV cache and e4m3 tensors, which fae_forward, fae_append_kv and
// fae_write_kv share.
#pragma once

#include "api/argument.h"
#include "api/overlap.h"
#include "common/params/inference.h"

namespace fae {

struct CacheArguments {
  fae_tensor const& k;
  fae_tensor const& v;
  fae_tensor const& block_table;
  fae_tensor const& block_table_v;
  fae_tensor const& batch_idx;
  fae_tensor const& leftpad;

  template <class Args>
  CacheArguments(Args const& args, fae_tensor const& k, fae_tensor const& v)
      : k(k),
        v(v),
        block_table(args.block_table),
        block_table_v(args.block_table_v),
        batch_idx(args.cache_batch_idx),
        leftpad(args.cache_leftpad) {}

  bool has_indices() const {
    return given(block_table) || given(block_table_v) || given(batch_idx) || given(leftpad);
  }

  // Checks the index tensors. The caller checks k and v themselves.
  void check(int64_t batch, Pointers pointers) const;

  // The capacity of one sequence, in tokens.
  int slots() const;

  PageTable k_pages(int batch) const { return pages_in(block_table, batch); }
  PageTable v_pages(int batch) const {
    return pages_in(given(block_table_v) ? block_table_v : block_table, batch);
  }

 private:
  PageTable pages_in(fae_tensor const& table, int batch) const;
};

inline bool is_cache(fae_forward_args const& args) {
  return args.kv_cache || CacheArguments(args, args.k, args.v).has_indices();
}

// Checks the dtypes, shapes and alignment of new keys and values against their caches. The caller
// has checked each tensor's number of dimensions, and that k's dtype is one that it takes.
void check_tokens_fit_caches(fae_tensor const& k, fae_tensor const& v, fae_tensor const& k_cache,
                             fae_tensor const& v_cache, Pointers pointers);

// Whether v and v_cache are the same channels of k and k_cache.
bool are_same_channels(fae_tensor const& k, fae_tensor const& v, fae_tensor const& k_cache,
                       fae_tensor const& v_cache);

// Whether storing k and v in caches that overlap writes the same values twice.
template <class Args>
bool copies_agree(Args const& args) {
  bool const has_no_descales = !given(args.k_descale) && !given(args.v_descale);
  bool const stores_alike = args.k_cache.dtype == args.k.dtype || has_no_descales ||
                            is_same_view(args.k_descale, args.v_descale);
  return stores_alike && are_same_channels(args.k, args.v, args.k_cache, args.v_cache);
}

bool is_one_element(fae_tensor const& tensor);

// The descale of `tensor`, which is ignored unless `tensor` is e4m3.
struct DescaleArgument {
  // How many blocks a per-block descale may have: exactly those of the tensor's length, any number
  // (the device then checks that they suffice), or none at all.
  enum class Blocks { exactly, as_needed, none };

  char const* name;
  fae_tensor const& descale;
  fae_tensor const& tensor;

  void check(int64_t batch, int64_t kv_heads, Blocks blocks, Pointers pointers) const;
  Descale describe() const;

  // For the overlap check. An ignored descale has not been validated, and so counts as absent.
  Buffer buffer() const {
    static constexpr fae_tensor kAbsent = FAE_TENSOR_INIT;
    return {name, tensor.dtype == FAE_FLOAT8_E4M3 ? descale : kAbsent};
  }
};

}  // namespace fae
