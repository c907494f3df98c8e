// A checked call of fae_append_kv, as its kernel receives it.
#pragma once

#include "common/inference_params.h"

namespace fae {

// New rows, and the tensor that they go to.
struct Transfer {
  Rows from, to;
  int tokens;
  int heads;
};

struct Rotary {
  Strided<char const> cos, sin;  // (position, pair), with strides in bytes
  bool is_fp32;
  bool interleaved;
  int channels;  // 0: no rotary
  int positions;
};

struct AppendParams {
  DType dtype;
  bool cache_is_e4m3;
  int batch;
  int slots;  // that each sequence has
  Transfer k, v, q;
  PageTable k_pages, v_pages;
  Descale k_descale, v_descale;
  Strided<int const> lengths;  // cache_seqlens
  Strided<int const> counts;   // seqused_q
  Strided<int const> first_slot;
  Strided<int> new_lengths;
  Rotary rotary;
  bool q_advances;
  int* error_word;
  bool overlap_launches;
};

}  // namespace fae
