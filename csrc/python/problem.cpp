#include "problem.h"

#include <pybind11/stl.h>

#include <algorithm>
#include <array>
#include <stdexcept>
#include <string_view>
#include <variant>
#include <vector>

#include "tensors.h"

namespace py = pybind11;

namespace fae::python {
namespace {

using Forward = fae_forward_args;
using Backward = fae_backward_args;

// A field that the C API has no member for.
struct NotPassed {
  bool is_tensor = false;
};

// Where one field of Python's Problem goes in the C API's structs.
struct Field {
  char const* name;
  std::variant<NotPassed, fae_tensor Forward::*, float Forward::*, int32_t Forward::*> member;
  fae_tensor Backward::* gradient = nullptr;

  // The value of Python's Role.
  std::string_view role() const {
    if (gradient != nullptr) return "differentiable";
    auto const* const not_passed = std::get_if<NotPassed>(&member);
    if (not_passed && not_passed->is_tensor) return "tensor";
    return std::holds_alternative<fae_tensor Forward::*>(member) ? "tensor" : "scalar";
  }
};

// One row for each field of Problem, in any order.
constexpr Field kFields[] = {
    {"q", &Forward::q, &Backward::dq},
    {"k", &Forward::k, &Backward::dk},
    {"v", &Forward::v, &Backward::dv},
    {"sinks", &Forward::sinks, &Backward::dsinks},
    {"alibi_slopes", &Forward::alibi_slopes},
    {"cu_seqlens_q", &Forward::cu_seqlens_q},
    {"cu_seqlens_k", &Forward::cu_seqlens_k},
    {"seqused_q", &Forward::seqused_q},
    {"seqused_k", &Forward::seqused_k},
    {"rng_state", &Forward::rng_state},
    {"softmax_scale", &Forward::softmax_scale},
    {"softcap", &Forward::softcap},
    {"dropout_p", &Forward::dropout_p},
    {"window_left", &Forward::window_left},
    {"window_right", &Forward::window_right},
    {"attention_chunk", &Forward::attention_chunk},
    {"max_seqlen_q", &Forward::max_seqlen_q},
    {"max_seqlen_k", &Forward::max_seqlen_k},
    {"deterministic", NotPassed{}},  // an argument of `backward`, as torch's own mode sets it too
    {"kv_cache", &Forward::kv_cache},
    {"block_table", &Forward::block_table},
    {"cache_batch_idx", &Forward::cache_batch_idx},
    {"cache_leftpad", &Forward::cache_leftpad},
    {"q_descale", &Forward::q_descale},
    {"k_descale", &Forward::k_descale},
    {"v_descale", &Forward::v_descale},
    {"num_splits", &Forward::num_splits},
    {"batch_invariant", &Forward::batch_invariant},
    {"fp8", NotPassed{}},  // Python quantises first: see `quantizes`
    {"score_offsets", &Forward::score_offsets},
    {"attn_mask", &Forward::attn_mask},
    {"mask_blocks", &Forward::mask_blocks},
    {"mask_patterns", &Forward::mask_patterns},
    {"mask_ranges", &Forward::mask_ranges},
    {"mask_block_q", &Forward::mask_block_q},
    {"mask_block_k", &Forward::mask_block_k},
    {"attn_bias", &Forward::attn_bias, &Backward::dbias},
    {"needs_dbias", NotPassed{}},                        // the C API goes by whether dbias is given
    {"cu_seqlens_k_new", NotPassed{.is_tensor = true}},  // an argument of `append_and_forward`
    {"has_cache_names", NotPassed{}},                    // only for Python's messages
    {"out_is_fp16", NotPassed{}},                        // the C API goes by the dtype of out
    {"tree_mask", &Forward::tree_mask},
    {"key_ranges", &Forward::key_ranges},
    {"qv", &Forward::qv},
    {"indices", &Forward::indices},
};

// The rows of kFields in the order of Problem's fields. A Problem is a tuple, and an index is far
// cheaper than a name, so the names are matched only once.
std::vector<Field const*> fields_in_order;

[[noreturn]] void fail_mismatch(std::string const& finding) {
  throw std::runtime_error("flashattn_ext._C does not match the Python sources: " + finding +
                           ". Reinstall flashattn_ext. A new field of Problem needs a row in "
                           "csrc/python/problem.cpp.");
}

void read_field(Field const& field, py::handle value, Forward& args) {
  if (auto const* tensor = std::get_if<fae_tensor Forward::*>(&field.member)) {
    args.*(*tensor) = to_tensor(value, field.name);
  } else if (auto const* real = std::get_if<float Forward::*>(&field.member)) {
    args.*(*real) = value.cast<float>();
  } else if (auto const* integer = std::get_if<int32_t Forward::*>(&field.member)) {
    args.*(*integer) = value.cast<int32_t>();  // a bool too
  }
}

bool is_16_bit(fae_tensor const& tensor) {
  return tensor.dtype == FAE_FLOAT16 || tensor.dtype == FAE_BFLOAT16;
}

// `tensor` in `dtype`, with its head size rounded up to a multiple of 16, as e4m3 needs.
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
    *descale = unallocated(FAE_FLOAT32,
                           std::array{batch, heads, (tokens + FAE_FP8_BLOCK - 1) / FAE_FP8_BLOCK});
    *tensor = padded(*tensor, FAE_FLOAT8_E4M3);
  }
  args.out = padded(args.out, args.out.dtype);
}

}  // namespace

void use_problem_fields(std::vector<std::pair<std::string, std::string>> const& fields) {
  std::vector<Field const*> rows;
  for (auto const& [name, role] : fields) {
    Field const* const row = std::ranges::find(kFields, name, &Field::name);
    if (row == std::end(kFields) || row->role() != role) {
      fail_mismatch("it has no " + role + " field " + name);
    }
    rows.push_back(row);
  }
  for (Field const& row : kFields) {
    if (std::ranges::find(rows, &row) == rows.end()) {
      fail_mismatch(std::string("Problem has no field ") + row.name);
    }
  }
  fields_in_order = std::move(rows);
}

fae_forward_args to_forward_args(py::tuple const& problem, int32_t kernels) {
  if (problem.size() != fields_in_order.size()) {
    throw std::logic_error("Call use_problem_fields first, and pass a Problem.");
  }
  fae_forward_args args = FAE_FORWARD_ARGS_INIT;
  args.kernels = kernels;
  for (size_t index = 0; index < fields_in_order.size(); ++index) {
    py::handle const value = PyTuple_GET_ITEM(problem.ptr(), index);
    // None leaves the C API's default: an absent tensor, the usual scale, or no bound.
    if (!value.is_none()) read_field(*fields_in_order[index], value, args);
  }
  return args;
}

fae_forward_args without_addresses(fae_forward_args args) {
  for (Field const& field : kFields) {
    if (auto const* tensor = std::get_if<fae_tensor Forward::*>(&field.member)) {
      (args.*(*tensor)).data = nullptr;
    }
  }
  args.out.data = args.lse.data = args.error_word = nullptr;
  return args;
}

fae_tensor unallocated_out(py::tuple const& problem, fae_forward_args const& args) {
  fae_tensor out = args.q;
  if (out.ndim > 0 && args.v.ndim > 0) out.sizes[out.ndim - 1] = args.v.sizes[args.v.ndim - 1];
  if (out.dtype == FAE_FLOAT8_E4M3) {
    out.dtype = problem.attr("out_is_fp16").cast<bool>() ? FAE_FLOAT16 : FAE_BFLOAT16;
  }
  return unallocated_like(out);
}

fae_tensor unallocated_lse(fae_forward_args const& args) {
  int64_t const* const q = args.q.sizes;
  return args.q.ndim == 3 ? unallocated(FAE_FLOAT32, std::array{q[1], q[0]})
                          : unallocated(FAE_FLOAT32, std::array{q[0], q[2], q[1]});
}

void set_other_gradients(fae_backward_args& args, py::dict const& gradients) {
  if (gradients.empty()) return;
  for (Field const& field : kFields) {
    if (field.gradient == nullptr || !gradients.contains(field.name)) continue;
    args.*field.gradient = to_tensor(gradients[field.name], field.name);
  }
}

void set_unallocated_gradients(fae_backward_args& args) {
  for (Field const& field : kFields) {
    if (field.gradient == nullptr) continue;
    fae_tensor const& input = args.forward->*std::get<fae_tensor Forward::*>(field.member);
    args.*field.gradient = unallocated_like(input);
  }
}

fae_forward_args to_planned_args(py::tuple const& problem, int32_t kernels) {
  fae_forward_args args = to_forward_args(problem, kernels);
  args.out = unallocated_out(problem, args);
  args.lse = unallocated_lse(args);
  if (quantizes(problem) && is_16_bit(args.q))
    quantize_shapes(args, problem.attr("batch").cast<int64_t>());
  return args;
}

bool quantizes(py::tuple const& problem) { return problem.attr("fp8").cast<bool>(); }

}  // namespace fae::python
