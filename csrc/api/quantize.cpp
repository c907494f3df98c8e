// fae_quantize_fp8 and its workspace query: a call is read, validated, described and launched.
#include "common/params/quantize.h"

#include <array>
#include <bit>
#include <climits>
#include <cmath>

#include "api/call.h"
#include "api/describe.h"
#include "api/overlap.h"
#include "api/validate.h"
#include "plan/dispatch.h"
#include "plan/workspace.h"

namespace fae {
namespace {

// q, k or v, with its results.
struct Operand {
  char const* out_name;
  char const* descale_name;
  fae_tensor const& from;
  fae_tensor const& to;
  fae_tensor const& descale;
};

std::array<Operand, 3> operands_of(fae_quantize_args const& args) {
  return {{{"q_out", "q_descale", args.q, args.q_out, args.q_descale},
           {"k_out", "k_descale", args.k, args.k_out, args.k_descale},
           {"v_out", "v_descale", args.v, args.v_out, args.v_descale}}};
}

bool has_cu_seqlens(fae_quantize_args const& args) { return given(args.cu_seqlens_q); }

int batch_of(fae_quantize_args const& args) {
  return has_cu_seqlens(args) ? args.cu_seqlens_q.sizes[0] - 1 : args.q.sizes[0];
}

// q, k and v are the inputs of a 16-bit attention call, and get the same checks.
void check_inputs(fae_quantize_args const& args, Pointers pointers) {
  for (auto const& [name, tensor] : {std::pair{"q", &args.q}, {"k", &args.k}, {"v", &args.v}}) {
    Argument(name, *tensor, pointers).required();
    if (!is_16_bit(tensor->dtype)) {
      fail(kInvalid, "%s has dtype %s. Convert q, k and v to float16 or bfloat16.", name,
           dtype_name(tensor->dtype));
    }
    check_layout(name, *tensor, has_cu_seqlens(args) ? Layout::varlen : Layout::dense,
                 kMaxFp8HeadDim);
  }
  fae_forward_args attention = FAE_FORWARD_ARGS_INIT;
  attention.q = args.q;
  attention.k = args.k;
  attention.v = args.v;
  attention.cu_seqlens_q = args.cu_seqlens_q;
  attention.cu_seqlens_k = args.cu_seqlens_k;
  attention.seqused_q = args.seqused_q;
  attention.seqused_k = args.seqused_k;
  attention.out = args.q;  // a stand-in that passes wherever q does
  attention.out.sizes[args.q.ndim - 1] = Shape(args.v).cols();
  std::fill_n(attention.out.strides, args.q.ndim - 1, kMaxHeadDim);
  validate(attention, pointers);
}

void check_results(Operand const& operand, int batch, Pointers pointers) {
  Shape const shape(operand.from);
  int const multiple = vector_elements(FAE_FLOAT8_E4M3);
  Argument(operand.out_name, operand.to, pointers)
      .required()
      .is(FAE_FLOAT8_E4M3, shape.with_cols(ceil_div(shape.cols(), multiple) * multiple),
          "that of its input, with the head size rounded up to a multiple of 16")
      .has_aligned_rows()
      .is_writable();
  int64_t const blocks = shape.ndim == 3
                             ? std::clamp<int64_t>(operand.descale.sizes[2], 0, kMaxRows)
                             : ceil_div(shape.rows(), FAE_FP8_BLOCK);
  Argument(operand.descale_name, operand.descale, pointers)
      .required()
      .is(FAE_FLOAT32, {batch, shape.heads(), blocks},
          "one per sequence, head and block of 128 tokens")
      .is_writable();
}

void check_memory(fae_quantize_args const& args, void* workspace, size_t bytes) {
  check_overlap({{"q_out", args.q_out},
                 {"k_out", args.k_out},
                 {"v_out", args.v_out},
                 {"q_descale", args.q_descale},
                 {"k_descale", args.k_descale},
                 {"v_descale", args.v_descale},
                 {"score_offsets", args.score_offsets},
                 {"workspace", as_bytes(workspace, bytes)},
                 {"error_word", as_bytes(args.error_word, sizeof(int32_t))}},
                {{"q", args.q},
                 {"k", args.k},
                 {"v", args.v},
                 {"cu_seqlens_q", args.cu_seqlens_q},
                 {"cu_seqlens_k", args.cu_seqlens_k},
                 {"seqused_q", args.seqused_q},
                 {"seqused_k", args.seqused_k}});
}

// A bound on the tiles of FAE_FP8_BLOCK tokens that one head has in all sequences.
int64_t token_tiles_of(fae_tensor const& tensor, int batch) {
  if (size_from_end(tensor, 2) == 0) return 0;
  int const rows = size_from_end(tensor, 3);
  return tensor.ndim == 3 ? first_varlen_tile(batch + 1, rows)
                          : int64_t(batch) * ceil_div(rows, FAE_FP8_BLOCK);
}

fae_quantize_args read(fae_quantize_args const* given_args, Pointers pointers) {
  auto const args = read_struct<fae_quantize_args>(given_args, FAE_QUANTIZE_ARGS_INIT, "args");
  check_inputs(args, pointers);
  int const channels = args.hadamard_channels;
  if (channels != -1 &&
      (channels < 0 || channels > Shape(args.q).cols() || channels % Hadamard::kChunkCols != 0)) {
    fail(
        kInvalid,
        "hadamard_channels is %d. Give a multiple of 8 from 0 to the head size, %d, or -1 for all.",
        channels, size_from_end(args.q, 1));
  }
  if (args.reserved != 0) fail(kInvalid, "reserved is %d. Set it to 0.", args.reserved);
  check_score_offsets(args.score_offsets, args.q, pointers).is_writable();
  double ctas = 0;
  for (Operand const& operand : operands_of(args)) {
    check_results(operand, batch_of(args), pointers);
    ctas += double(token_tiles_of(operand.from, batch_of(args))) * Shape(operand.from).heads();
  }
  if (ctas > INT_MAX) {
    fail(FAE_UNSUPPORTED,
         "q, k and v have %.0f blocks of tokens in all their heads, and one call takes %d. Split "
         "the batch.",
         ctas, INT_MAX);
  }
  return args;
}

// The nth output of SplitMix64, from 0 up. The tiled path draws the same bits.
uint64_t random_word(uint64_t seed, int nth) {
  uint64_t x = seed + (nth + 1) * 0x9e3779b97f4a7c15;
  x = (x ^ x >> 30) * 0xbf58476d1ce4e5b9;
  x = (x ^ x >> 27) * 0x94d049bb133111eb;
  return x ^ x >> 31;
}

Hadamard hadamard_of(fae_quantize_args const& args) {
  int const channels =
      args.hadamard_channels < 0 ? size_from_end(args.q, 1) : args.hadamard_channels;
  Hadamard hadamard = {.channels = channels};
  for (int col = 0; col < channels; col += Hadamard::kChunkCols) {
    int const chunk = col / Hadamard::kChunkCols;
    unsigned const run = std::bit_floor(unsigned(col ^ channels));
    hadamard.signs[chunk] = uint8_t(random_word(args.seed, col / 64) >> col % 64);
    hadamard.norms[chunk] = float(1 / std::sqrt(double(run)));
  }
  return hadamard;
}

// A CTA that quantises four heads in a row takes 17% less time than four CTAs, and eight gain no
// more (H200). But a small call must still fill the GPU.
int choose_heads_per_cta(int tiles) { return std::clamp(tiles / 512, 1, 4); }

QuantizeJob job_of(Operand const& operand, int batch) {
  int const blocks = size_from_end(operand.descale, 1);
  int const token_tiles = int(token_tiles_of(operand.from, batch));
  int const heads = size_from_end(operand.from, 2);
  int const heads_per_cta = choose_heads_per_cta(token_tiles * heads);
  return {.from = view_of(operand.from),
          .to = view_of(operand.to),
          .descales = strided<float>(operand.descale, 3),
          .blocks = blocks,
          .token_tiles = token_tiles,
          .heads_per_cta = heads_per_cta,
          .head_sets = FastDivmod::of(std::max(ceil_div(heads, heads_per_cta), 1)),
          .by_blocks = FastDivmod::of(std::max(blocks, 1))};
}

int* take_extents_valid(fae_quantize_args const& args, WorkspaceAllocator& allocator) {
  bool const has_many = given(args.cu_seqlens_q) && batch_of(args) > QuantizeParams::kFewSequences;
  return has_many ? allocator.take<int>(1) : nullptr;
}

KeyMeans take_key_means(fae_quantize_args const& args, WorkspaceAllocator& allocator) {
  if (!given(args.score_offsets)) return {};
  size_t const heads = size_t(batch_of(args)) * size_from_end(args.k, 2);
  int const cols = size_from_end(args.k, 1);
  return {allocator.take<int>(heads), allocator.take<uint16_t>(heads * cols), cols};
}

QuantizeParams describe(fae_quantize_args const& args, fae_kernels family,
                        WorkspaceAllocator& allocator) {
  int const batch = batch_of(args);
  auto const [q, k, v] = operands_of(args);
  return {.dtype = dtype_of(args.q),
          .layout = {.batch = batch,
                     .group = size_from_end(args.q, 2) / std::max(size_from_end(args.k, 2), 1),
                     .q = seqlen_info_of(args.q, args.cu_seqlens_q, args.seqused_q),
                     .k = seqlen_info_of(args.k, args.cu_seqlens_k, args.seqused_k)},
          .q = job_of(q, batch),
          .k = job_of(k, batch),
          .v = job_of(v, batch),
          .hadamard = hadamard_of(args),
          .error_word = args.error_word,
          .use_pdl = uses_pdl(family),
          .extents_valid = take_extents_valid(args, allocator),
          .score_offsets = strided<float>(args.score_offsets, 3),
          .key_means = take_key_means(args, allocator)};
}

}  // namespace
}  // namespace fae

fae_status fae_quantize_fp8(fae_quantize_args const* args, void* workspace, size_t bytes,
                            fae_stream stream) {
  using namespace fae;
  return guarded([&] {
    fae_quantize_args const checked = read(args, Pointers::check);
    fae_kernels const family = choose_family(current_device(), FAE_KERNELS_AUTO);
    WorkspaceAllocator allocator(workspace);
    QuantizeParams const params = describe(checked, family, allocator);
    check_workspace(workspace, bytes, allocator.bytes());
    check_memory(checked, workspace, allocator.bytes());
    if (params.score_offsets) check_cuda(launch_key_mean(params, stream), "launch the mean kernel");
    check_cuda(launch_quantize(params, stream), "launch the quantise kernel");
  });
}

fae_status fae_quantize_fp8_workspace(fae_quantize_args const* args, size_t* bytes) {
  using namespace fae;
  return guarded([&] {
    WorkspaceAllocator allocator(nullptr);
    describe(read(args, Pointers::ignore), FAE_KERNELS_AUTO, allocator);
    not_null(bytes, "bytes") = allocator.bytes();
  });
}
