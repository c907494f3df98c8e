#include "problem.h"

#include <pybind11/stl.h>

#include <algorithm>
#include <stdexcept>
#include <vector>

#include "tensors.h"

namespace py = pybind11;

namespace fae::python {
namespace {

// Reads a flashattn_ext._problem.Problem. That is a tuple, and an index is far cheaper than a name.
class ProblemReader {
 public:
  explicit ProblemReader(py::tuple const& problem) : problem_(problem) {}

  py::handle next() { return problem_[index_++].ptr(); }
  fae_tensor tensor(char const* name) { return to_tensor(next(), name); }
  float real() { return next().cast<float>(); }
  int32_t integer() { return next().cast<int32_t>(); }
  bool flag() { return next().cast<bool>(); }
  template <class T>
  T optional(T if_none) {
    py::handle const value = next();
    return value.is_none() ? if_none : value.cast<T>();
  }

 private:
  py::tuple const& problem_;
  size_t index_ = 0;
};

fae_tensor unallocated(int32_t dtype, std::vector<int64_t> const& sizes) {
  fae_tensor tensor = FAE_TENSOR_INIT;
  if (sizes.size() > std::size(tensor.sizes)) throw std::logic_error("Too many dimensions.");
  tensor.dtype = dtype;
  tensor.ndim = static_cast<int32_t>(sizes.size());
  int64_t stride = 1;
  for (int dim = tensor.ndim - 1; dim >= 0; --dim) {
    tensor.sizes[dim] = sizes[dim];
    tensor.strides[dim] = stride;
    stride *= std::max<int64_t>(sizes[dim], 1);
  }
  return tensor;
}

bool is_16_bit(fae_tensor const& tensor) {
  return tensor.dtype == FAE_FLOAT16 || tensor.dtype == FAE_BFLOAT16;
}

// With the head size of an e4m3 tensor, which is a multiple of 16.
fae_tensor padded(fae_tensor const& tensor, int32_t dtype) {
  std::vector<int64_t> sizes(tensor.sizes, tensor.sizes + tensor.ndim);
  sizes.back() = (sizes.back() + 15) / 16 * 16;
  return unallocated(dtype, sizes);
}

// Puts the results of fae_quantize_fp8 in the place of q, k and v, whose shapes have been checked.
void quantize_shapes(fae_forward_args& args, int64_t batch) {
  for (auto const& [tensor, descale] : {std::pair{&args.q, &args.q_descale},
                                        {&args.k, &args.k_descale},
                                        {&args.v, &args.v_descale}}) {
    int64_t const tokens = tensor->sizes[tensor->ndim - 3], heads = tensor->sizes[tensor->ndim - 2];
    *descale =
        unallocated(FAE_FLOAT32, {batch, heads, (tokens + FAE_FP8_BLOCK - 1) / FAE_FP8_BLOCK});
    *tensor = padded(*tensor, FAE_FLOAT8_E4M3);
  }
  args.out = padded(args.out, args.out.dtype);
}

}  // namespace

fae_forward_args to_forward_args(py::tuple const& problem, int32_t kernels, Pass pass) {
  fae_forward_args args = FAE_FORWARD_ARGS_INIT;
  ProblemReader fields(problem);
  args.q = fields.tensor("q");
  args.k = fields.tensor("k");
  args.v = fields.tensor("v");
  args.sinks = fields.tensor("sinks");
  args.alibi_slopes = fields.tensor("alibi_slopes");
  args.cu_seqlens_q = fields.tensor("cu_seqlens_q");
  args.cu_seqlens_k = fields.tensor("cu_seqlens_k");
  args.seqused_q = fields.tensor("seqused_q");
  args.seqused_k = fields.tensor("seqused_k");
  args.rng_state = fields.tensor("rng_state");
  args.softmax_scale = fields.optional(args.softmax_scale);
  args.softcap = fields.real();
  args.dropout_p = fields.real();
  args.window_left = fields.integer();
  args.window_right = fields.integer();
  args.attention_chunk = fields.integer();
  args.kernels = kernels;
  if (pass == Pass::backward) return args;

  args.max_seqlen_q = fields.optional(0);
  fields.next();  // max_seqlen_k
  fields.next();  // deterministic
  args.kv_cache = fields.flag();
  args.block_table = fields.tensor("block_table");
  args.cache_batch_idx = fields.tensor("cache_batch_idx");
  args.cache_leftpad = fields.tensor("cache_leftpad");
  args.q_descale = fields.tensor("q_descale");
  args.k_descale = fields.tensor("k_descale");
  args.v_descale = fields.tensor("v_descale");
  args.num_splits = fields.integer();
  args.batch_invariant = fields.flag();
  fields.next();  // fp8
  args.score_offsets = fields.tensor("score_offsets");
  return args;
}

fae_forward_args to_planned_args(py::tuple const& problem, int32_t kernels, Pass pass) {
  fae_forward_args args = to_forward_args(problem, kernels, pass);
  int32_t const out_dtype = args.q.dtype == FAE_FLOAT8_E4M3 ? FAE_BFLOAT16 : args.q.dtype;
  args.out = unallocated(out_dtype, problem.attr("out_shape").cast<std::vector<int64_t>>());
  args.lse = unallocated(FAE_FLOAT32, problem.attr("lse_shape").cast<std::vector<int64_t>>());
  if (quantizes(problem) && is_16_bit(args.q))
    quantize_shapes(args, problem.attr("batch").cast<int64_t>());
  return args;
}

bool quantizes(py::tuple const& problem) { return problem.attr("fp8").cast<bool>(); }

fae_tensor unallocated_like(fae_tensor const& tensor) {
  return unallocated(tensor.dtype, {tensor.sizes, tensor.sizes + tensor.ndim});
}

}  // namespace fae::python
