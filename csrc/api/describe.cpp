#include "api/describe.h"

#include <algorithm>
#include <cmath>
#include <numbers>

#include "api/cache_arguments.h"
#include "api/mask_arguments.h"
#include "api/mla_arguments.h"

namespace fae {
namespace {

BatchLayout batch_layout_of(fae_forward_args const& args) {
  SeqlenInfo const q = seqlen_info_of(args.q, args.cu_seqlens_q, args.seqused_q);
  SeqlenInfo k = seqlen_info_of(args.k, args.cu_seqlens_k, args.seqused_k);
  k.rows = CacheArguments(args, args.k, args.v).slots();
  int const batch = given(args.cu_seqlens_q) ? args.cu_seqlens_q.sizes[0] - 1 : args.q.sizes[0];
  return {.batch = batch,
          .group = k.heads > 0 ? q.heads / k.heads : 0,
          .q = q,
          .k = k,
          .unused_length = is_cache(args) ? kUnusedRow : 0};
}

Window window_of(fae_forward_args const& args) {
  auto const bound = [](int side) {
    return side < 0 ? Window::kUnbounded : std::min(side, Window::kUnbounded);
  };
  return {.left = bound(args.window_left),
          .right = args.causal ? 0 : bound(args.window_right),
          .chunk = std::min(args.attention_chunk, Window::kUnbounded)};
}

ScoreParams score_of(fae_forward_args const& args) {
  // Softmax and ALiBi divide by the postscale, so a scale near or below 0 is applied to the scores.
  constexpr float kMinPostscale = 0x1p-40f;
  int const channels = size_from_end(args.q, 1) + (given(args.qv) ? size_from_end(args.qv, 1) : 0);
  float const scale =
      std::isnan(args.softmax_scale) ? 1 / std::sqrt(double(channels)) : args.softmax_scale;
  bool const capped = args.softcap > 0.f;
  float const postscale = capped ? args.softcap : scale >= kMinPostscale ? scale : 1.f;
  float const exp_scale = MaskArguments(args).has_bias() ? 1.f : postscale;
  return {.scale = scale,
          .prescale = scale / postscale,
          .postscale = postscale,
          .exp_scale = exp_scale,
          .exp_scale_log2 = float(exp_scale * std::numbers::log2e),
          .capped = capped,
          .slopes = strided<float const>(args.alibi_slopes, 2)};
}

DropoutParams dropout_of(fae_forward_args const& args) {
  return {.threshold = uint32_t(std::min(65535l, std::lround(args.dropout_p * 65536.0))),
          .keep_scale = 1.f / (1.f - args.dropout_p),
          .rng_state = strided<int64_t const>(args.rng_state)};
}

Fp8Inputs fp8_inputs_of(fae_forward_args const& args) {
  if (args.q.dtype == FAE_FLOAT8_E4M3) return Fp8Inputs::qkv;
  return args.k.dtype == FAE_FLOAT8_E4M3 ? Fp8Inputs::kv : Fp8Inputs::none;
}

ForwardParams forward_params(fae_forward_args const& args) {
  return {.dtype = dtype_of(args.out),
          .layout = batch_layout_of(args),
          .window = window_of(args),
          .score = score_of(args),
          .dropout = dropout_of(args),
          .q = view_of(args.q),
          .k = view_of(args.k),
          .v = view_of(args.v),
          .out = view_of(args.out),
          .lse = strided<float>(args.lse, 3),
          .sinks = strided<float const>(args.sinks),
          .error_word = args.error_word,
          .block_mask = MaskArguments(args).block_mask(),
          .bias = MaskArguments(args).bias()};
}

// Those of both passes. Only strided_bias depends on a data pointer, which a query may lack.
Features features_of(fae_forward_args const& args, ForwardParams const& params) {
  bool const is_varlen = given(args.cu_seqlens_q) || given(args.seqused_q) ||
                         given(args.seqused_k) || given(args.cache_leftpad) ||
                         (given(args.block_table) && given(args.cache_batch_idx));
  Fp8Inputs const fp8_inputs = fp8_inputs_of(args);
  MaskArguments const masks(args);
  Features features;
  features.add_if(fp8_inputs == Fp8Inputs::none, Feature::qkv_16bit);
  features.add_if(fp8_inputs == Fp8Inputs::kv, Feature::e4m3_kv);
  features.add_if(fp8_inputs == Fp8Inputs::qkv, Feature::e4m3_qkv);
  features.add_if(given(args.score_offsets), Feature::score_offsets);
  features.add_if(params.layout.group > 1, Feature::gqa);
  features.add_if(is_varlen, Feature::varlen);
  features.add_if(args.causal || args.window_left >= 0 || args.window_right >= 0, Feature::window);
  features.add_if(args.attention_chunk > 0, Feature::chunk);
  features.add_if(given(args.sinks), Feature::sinks);
  features.add_if(params.score.capped, Feature::softcap);
  features.add_if(given(args.alibi_slopes), Feature::alibi);
  features.add_if(args.dropout_p > 0.f, Feature::dropout);
  features.add_if(!params.score.capped && params.score.prescale != 1.f, Feature::any_scale);
  features.add_if(masks.has_mask(), Feature::attn_mask);
  features.add_if(masks.has_bias(), Feature::attn_bias);
  features.add_if(masks.has_strided_bias(), Feature::strided_bias);
  features.add_if(is_cache(args), Feature::kv_cache);
  features.add_if(given(args.block_table), Feature::paged);
  return features;
}

template <class Params>
Problem<Params> problem_of(Params const& params, fae_forward_args const& args) {
  bool const has_cu_seqlens = given(args.cu_seqlens_q);
  int const rows = params.layout.q.rows;
  int const keys = params.layout.k.rows;
  return {.params = params,
          .kernels = fae_kernels(args.kernels),
          .features = features_of(args, params),
          .has_cu_seqlens = has_cu_seqlens,
          .head_dim = size_from_end(args.q, 1),
          .head_dim_v = size_from_end(args.v, 1),
          .bool_mask = MaskArguments(args).bool_mask(),
          .has_mask_ranges = MaskArguments(args).has_ranges(),
          .queries_vary = has_cu_seqlens || given(args.seqused_q),
          .max_queries =
              has_cu_seqlens && args.max_seqlen_q > 0 ? std::min(args.max_seqlen_q, rows) : rows,
          .max_keys = args.max_seqlen_k > 0 ? std::min(args.max_seqlen_k, keys) : keys,
          .num_splits = args.num_splits};
}

Problem<InferenceParams> inference_problem(fae_forward_args const& args) {
  InferenceParams params = {forward_params(args)};
  CacheArguments const cache(args, args.k, args.v);
  params.is_cache = is_cache(args);
  params.fp8_inputs = fp8_inputs_of(args);
  params.q_descale = DescaleArgument{"", args.q_descale, args.q}.describe();
  params.k_descale = DescaleArgument{"", args.k_descale, args.k}.describe();
  params.v_descale = DescaleArgument{"", args.v_descale, args.v}.describe();
  params.score_offsets = strided<float const>(args.score_offsets, 3);
  params.k_pages = cache.k_pages(params.layout.batch);
  params.v_pages = cache.v_pages(params.layout.batch);
  params.first_slot = strided<int const>(args.cache_leftpad);
  params.cache_masks = {.key_ranges = strided<int const>(args.key_ranges, 3),
                        .tree = strided<uint8_t const>(args.tree_mask, 3),
                        .tree_queries = given(args.tree_mask) ? int(args.tree_mask.sizes[1]) : 0};
  params.qv = view_of(args.qv);
  params.latent_descale = params.v_descale;
  params.indices = strided<int const>(args.indices, 3);
  Problem<InferenceParams> problem = problem_of(params, args);
  problem.features.add_if(args.batch_invariant, Feature::batch_invariant);
  problem.features.add_if(min(params.k_descale.blocks, params.v_descale.blocks) < kMaxRows,
                          Feature::block_descales);
  problem.features.add_if(given(args.tree_mask), Feature::tree_mask);
  problem.features.add_if(given(args.key_ranges), Feature::key_ranges);
  problem.features.add_if(given(args.qv), Feature::qv);
  problem.features.add_if(given(args.indices), Feature::sparse);
  return problem;
}

// Where v is a part of k, the kernels get MLA's form with qv, and so read each row once.
Problem<InferenceParams> problem_with_shared_rows(fae_forward_args const& args) {
  if (!v_is_latent_of_k(args)) {
    Problem<InferenceParams> problem = inference_problem(args);
    problem.features.add_if(given(args.qv) && (given(args.k_descale) || given(args.v_descale)),
                            Feature::qv_descales);
    return problem;
  }
  Problem<InferenceParams> problem = inference_problem(with_latent_as_qv(args));
  problem.params.latent_descale = problem.params.k_descale;
  return problem;
}

}  // namespace

Problem<InferenceParams> describe(fae_forward_args const& args) {
  if (!given(args.indices)) return problem_with_shared_rows(args);
  Problem<InferenceParams> problem = problem_with_shared_rows(sparse_as_paged(args));
  problem.params.k_pages.bad_id = problem.params.v_pages.bad_id = FAE_BAD_INDICES;
  return problem;
}

Problem<BackwardParams> describe(fae_forward_args const& forward, fae_backward_args const& args) {
  BackwardParams params = {forward_params(forward)};
  params.dout = view_of(args.dout);
  params.dq = view_of(args.dq);
  params.dk = view_of(args.dk);
  params.dv = view_of(args.dv);
  params.dlse = strided<float const>(args.dlse, 3);
  params.dsinks = strided<float>(args.dsinks);
  params.dbias = bias_gradient_of(args.dbias);
  Problem<BackwardParams> problem = problem_of(params, forward);
  problem.features.add_if(given(args.dlse), Feature::dlse);
  problem.features.add_if(args.deterministic, Feature::deterministic);
  return problem;
}

}  // namespace fae
