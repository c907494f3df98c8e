// The kernel that follows one whose CTAs each take a whole short sequence, in a varlen call. It
// does the prepare kernel's checks of the index tensors, and fills the padding rows. Since it comes
// afterwards, those CTAs need to check only their own sequence's offsets: if any other is bad, this
// kernel overwrites all results with NaN.
#include "common/params/auxiliary.h"
#include "common/ptx/sync.cuh"
#include "common/util/launch.cuh"
#include "kernels/fill_padding.cuh"

namespace fae {
namespace {

constexpr int kThreads = 256;

struct Filling {
  BatchLayout layout;
  Results of_queries;
  Results of_keys;
  int* error_word;
};

__global__ void __launch_bounds__(kThreads)
    check_and_fill_after(__grid_constant__ Filling const p) {
  BatchLayout const& layout = p.layout;
  bool const reports = p.error_word && blockIdx.x == 0;
  auto const report = [&](fae_index_error error) {
    if (reports) *p.error_word = error;
  };
  see_inputs();
  bool const extents_valid = extents_are_valid<kThreads>(layout, report);
  for (int b = threadIdx.x; reports && extents_valid && b < layout.batch; b += kThreads) {
    if (!layout.is_valid(b)) report(layout.fault(b));
  }
  // With good offsets the kernels before write other rows, so they may still be running.
  if (!extents_valid) pdl_wait();
  fill_padding<kThreads>(layout, layout.q, p.of_queries, extents_valid, 0);
  fill_padding<kThreads>(layout, layout.k, p.of_keys, extents_valid, 0);
  pdl_wait_and_launch_dependents();
}

cudaError_t launch_for(ForwardParams const& params, Results const& of_queries,
                       Results const& of_keys, cudaStream_t stream) {
  BatchLayout const& layout = params.layout;
  int const ctas = ctas_to_fill(layout, std::max({layout.q.rows, layout.k.rows, 1}));
  return launch<check_and_fill_after>(
      {.grid = dim3(ctas), .threads = kThreads, .use_pdl = params.use_pdl}, stream,
      Filling{layout, of_queries, of_keys, params.error_word});
}

}  // namespace

cudaError_t launch_check_and_fill(InferenceParams const& params, cudaStream_t stream) {
  return launch_for(params, {{params.out}, params.lse}, {}, stream);
}

cudaError_t launch_check_and_fill(BackwardParams const& params, cudaStream_t stream) {
  return launch_for(params, {{params.dq}}, {{params.dk, params.dv}}, stream);
}

}  // namespace fae
