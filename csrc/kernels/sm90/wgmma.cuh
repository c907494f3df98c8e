// Hopper's asynchronous warpgroup MMAs (wgmma), on CuTe's atoms, and the ping-pong barrier that
// orders them between consumers.
//
// Between `wgmma_issue` and the `wgmma_wait` that retires the MMAs, nothing else may touch their
// accumulators. If ptxas finds that anything could, it serialises every wgmma of the kernel.
#pragma once

#include <utility>

#include "common/pipeline/pipeline.cuh"
#include "common/ptx/workarounds.cuh"
#include "kernels/sm90/smem_tile.cuh"
// This header has the atoms that are 48 wide. CuTe's macro for them would also bring in 5 MB of
// unused headers.
#include <cute/arch/mma_sm90_gmma_ext.hpp>

namespace fae::sm90 {

// Passed in place of a DType for FP8 MMAs. Tiles and packed fragments then hold two values in each
// 16-bit word, so an MMA still sums over 16 words. FP8 operands must be K-major.
enum class Fp8 { e4m3 };

namespace detail {

template <auto kDType, int kWidth>
struct Atoms;

#define FAE_ATOMS(dtype, types, width)                                                   \
  template <>                                                                            \
  struct Atoms<DType::dtype, width> {                                                    \
    template <gmma::Major kA, gmma::Major kB>                                            \
    using FromShared = gmma::MMA_64x##width##x16_F32##types##_SS<kA, kB>;                \
    template <gmma::Major kB>                                                            \
    using FromRegisters = gmma::MMA_64x##width##x16_F32##types##_RS<gmma::Major::K, kB>; \
  };
#define FAE_ATOMS_OF_WIDTH(width) FAE_ATOMS(fp16, F16F16, width) FAE_ATOMS(bf16, BF16BF16, width)
FAE_ATOMS_OF_WIDTH(32)
FAE_ATOMS_OF_WIDTH(48)
FAE_ATOMS_OF_WIDTH(64)
FAE_ATOMS_OF_WIDTH(96)
FAE_ATOMS_OF_WIDTH(128)
FAE_ATOMS_OF_WIDTH(160)
FAE_ATOMS_OF_WIDTH(192)
FAE_ATOMS_OF_WIDTH(256)
#undef FAE_ATOMS_OF_WIDTH
#undef FAE_ATOMS

#define FAE_E4M3_ATOMS(width)                                            \
  template <>                                                            \
  struct Atoms<Fp8::e4m3, width> {                                       \
    template <gmma::Major kA, gmma::Major kB>                            \
    using FromShared = gmma::MMA_64x##width##x32_F32E4M3E4M3_SS_TN<>;    \
    template <gmma::Major kB>                                            \
    using FromRegisters = gmma::MMA_64x##width##x32_F32E4M3E4M3_RS_TN<>; \
  };
FAE_E4M3_ATOMS(64)
FAE_E4M3_ATOMS(128)
#undef FAE_E4M3_ATOMS

template <class Atom, size_t... kIndex, class... Inputs>
FAE_DEVICE void issue(float* sum, std::index_sequence<kIndex...>, bool add,
                      Inputs const&... inputs) {
  Atom::fma(inputs..., sum[kIndex]..., add ? gmma::ScaleOut::One : gmma::ScaleOut::Zero);
}

}  // namespace detail

// Stops the compiler from moving a use of these registers across this point.
template <class Registers>
FAE_DEVICE void fence_operands(Registers& registers) {
#pragma unroll
  for (int i = 0; i < Registers::kSize; ++i) cute::warpgroup_fence_operand(registers.v[i]);
}

// Ping-pong scheduling, as in FlashAttention 3: the consumer warpgroups pass a token round-robin,
// so that one runs its softmax while another's MMAs run. This uses named barriers 1 to kConsumers.
// The last warpgroup must call `pass` once at the start.
template <int kConsumers>
class PingPong {
 public:
  static FAE_DEVICE void wait(int consumer) { of(consumer).sync(); }
  static FAE_DEVICE void pass(int consumer) {
    of(consumer + 1 == kConsumers ? 0 : consumer + 1).arrive();
  }

 private:
  static FAE_DEVICE NamedBarrier of(int consumer) { return {1 + consumer, 2 * kWarpgroupThreads}; }
};

enum class Accumulate { no, yes };

// Issues `result = a b` or `result += a b` for the warpgroup's 64 rows, as one commit group. `a` is
// an Operand in shared memory or a PackedFragment in registers.
template <auto kDType, int kWidth, class A, class B>
FAE_DEVICE void wgmma_issue(Accumulate accumulate, Fragment<kWidth>& result, A&& a, B const& b) {
  using Atoms = detail::Atoms<kDType, kWidth>;
  using Left = std::remove_reference_t<A>;
  constexpr bool kFromRegisters = std::is_same_v<Left, PackedFragment<B::kDepth>>;
  constexpr auto kEach = std::make_index_sequence<Fragment<kWidth>::kSize>{};
  if constexpr (kFromRegisters) fence_operands(a);
  fence_operands(result);
  cute::warpgroup_arrive();
#pragma unroll
  for (int k = 0; k < B::kDepth / 16; ++k) {
    bool const add = accumulate == Accumulate::yes || k > 0;
    if constexpr (kFromRegisters) {
      detail::issue<typename Atoms::template FromRegisters<B::kMajor>>(
          result.v, kEach, add, a.v[4 * k], a.v[4 * k + 1], a.v[4 * k + 2], a.v[4 * k + 3],
          b.descriptor(k));
    } else {
      static_assert(Left::kDepth == B::kDepth);
      detail::issue<typename Atoms::template FromShared<Left::kMajor, B::kMajor>>(
          result.v, kEach, add, a.descriptor(k), b.descriptor(k));
    }
  }
  cute::warpgroup_commit_batch();
}

// The same with two MMAs of half the width each. ptxas refuses an MMA with more registers than a
// thread has at the launch, whatever setmaxnreg adds later.
template <auto kDType, int kWidth, int kDepth, class B>
FAE_DEVICE void wgmma_issue_in_halves(Accumulate accumulate, Fragment<kWidth>& result,
                                      PackedFragment<kDepth>& a, B const (&b)[2]) {
  using Atom = typename detail::Atoms<kDType, kWidth / 2>::template FromRegisters<B::kMajor>;
  fence_operands(a);
  fence_operands(result);
  cute::warpgroup_arrive();
#pragma unroll
  for (int i = 0; i < 2 * kDepth / 16; ++i) {
    int const k = i / 2, half = i % 2;
    detail::issue<Atom>(result.v + half * kWidth / 4, std::make_index_sequence<kWidth / 4>{},
                        accumulate == Accumulate::yes || k > 0, a.v[4 * k], a.v[4 * k + 1],
                        a.v[4 * k + 2], a.v[4 * k + 3], b[half].descriptor(k));
  }
  cute::warpgroup_commit_batch();
}

// Waits until at most the kLater newest commit groups are pending. `results` are the accumulators
// of the groups that have then finished.
template <int kLater, class... Results>
FAE_DEVICE void wgmma_wait(Results&... results) {
  cute::warpgroup_wait<kLater>();
  (fence_operands(results), ...);
}

}  // namespace fae::sm90
