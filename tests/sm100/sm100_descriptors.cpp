// The sm100 kernel's descriptors against those that CuTe builds for the same tiles. Prints how many
// were equal, and exits with 1 at the first that is not.
#include <cinttypes>
#include <cstdio>
#include <cstdlib>
#include <cute/tensor.hpp>

#include "kernels/sm100/descriptors.h"

namespace {

using namespace cute;
using fae::sm100::Element;
using fae::sm100::Major;

int equal_descriptors = 0;

void expect_equal(uint64_t ours, uint64_t cutes, char const* what) {
  if (ours != cutes) {
    std::fprintf(stderr, "%s: ours is %#" PRIx64 ", and CuTe's %#" PRIx64 "\n", what, ours, cutes);
    std::exit(1);
  }
  ++equal_descriptors;
}

// What a descriptor needs to know of a SwizzledTile.
template <int kRows_, int kRowBytes>
struct TileShape {
  static constexpr int kRows = kRows_;
  static constexpr int kCols = kRowBytes / 2;
  static constexpr int kPanelCols = kRowBytes % 128 == 0 ? 64 : kRowBytes % 64 == 0 ? 32 : 16;
};

// CuTe's layout of the same tile, with the axes (MN, K) and each panel stored whole.
template <class T, int kRows, int kValues, Major kMajor>
auto cutes_layout() {
  constexpr int kWords = TileShape<kRows, kValues * sizeof(T)>::kPanelCols;
  constexpr int kWhich = kWords == 64 ? 0 : kWords == 32 ? 1 : 2;
  if constexpr (kMajor == Major::K) {
    tuple<UMMA::Layout_K_SW128_Atom<T>, UMMA::Layout_K_SW64_Atom<T>, UMMA::Layout_K_SW32_Atom<T>>
        atoms;
    return tile_to_shape(get<kWhich>(atoms), Shape<Int<kRows>, Int<kValues>>{});
  } else {
    tuple<UMMA::Layout_MN_SW128_Atom<T>, UMMA::Layout_MN_SW64_Atom<T>, UMMA::Layout_MN_SW32_Atom<T>>
        atoms;
    return tile_to_shape(get<kWhich>(atoms), Shape<Int<kValues>, Int<kRows>>{}, Step<_2, _1>{});
  }
}

template <class T, Element kElement, int kRows, int kValues, Major kMajor>
void compare() {
  constexpr auto kCuteMajor = kMajor == Major::K ? UMMA::Major::K : UMMA::Major::MN;
  constexpr int kWidth = kMajor == Major::K ? kRows : kValues;
  auto const instruction =
      UMMA::make_instr_desc<T, T, float, 128, kWidth, UMMA::Major::K, kCuteMajor>();
  expect_equal(fae::sm100::instruction_descriptor(kElement, kMajor, kWidth), instruction.desc_,
               __PRETTY_FUNCTION__);

  alignas(1024) static T memory[kRows * kValues];
  auto const tile = make_tensor(make_smem_ptr(memory), cutes_layout<T, kRows, kValues, kMajor>());
  using Ours = fae::sm100::Operand<TileShape<kRows, kValues * sizeof(T)>, kElement, kMajor>;
  constexpr int kMmaK = 32 / sizeof(T);
  static_assert(Ours::kMmas * kMmaK * kWidth == kRows * kValues);
  for (uint32_t const address : {1024u, 228 * 1024 - uint32_t(sizeof(memory))}) {
    for (int nth = 0; nth < Ours::kMmas; ++nth) {
      auto const slice = local_tile(tile, Shape<Int<kWidth>, Int<kMmaK>>{}, make_coord(0, nth));
      UMMA::SmemDescriptor cutes = UMMA::make_umma_desc<kCuteMajor>(slice);
      // On the host CuTe has no address in shared memory, and prints a line to say so.
      cutes.start_address_ = (address + sizeof(T) * (raw_pointer_cast(slice.data()) - memory)) / 16;
      expect_equal(Ours(address).descriptor(nth), cutes.desc_, __PRETTY_FUNCTION__);
    }
  }
}

template <class T, Element kElement, int kHeadDim, int kHeadDimV, int kKeys>
void compare_kernel() {
  compare<T, kElement, 128, kHeadDim, Major::K>();
  compare<T, kElement, kKeys, kHeadDim, Major::K>();
  compare<T, kElement, kKeys, kHeadDimV, Major::MN>();
}

using fp16 = half_t;
using bf16 = bfloat16_t;
using e4m3 = float_e4m3_t;

}  // namespace

int main() {
#define KERNEL(type, ...) compare_kernel<type, Element::type, __VA_ARGS__>();
  KERNELS  // the test defines this from the kernel table
      std::fprintf(stderr, "%d\n", equal_descriptors);
}
