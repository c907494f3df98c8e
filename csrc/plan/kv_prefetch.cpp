#include "plan/kv_prefetch.h"

#include <algorithm>
#include <bit>
#include <numeric>

namespace fae {
namespace {

// At 16 x 4096 keys, 64 KB per SM save decode 3 us and 160 KB save 4 (H200).
constexpr int kDecodeBytesPerSm = 160 << 10;
// This saves a split call of 30 to 50 us about 1 us, and more saves no more (H200).
constexpr int kPrefillBytesPerSm = 128 << 10;
constexpr int kMaxRunBytes = 16 << 10;

// Waiting for the lengths delays the prefetch by 0.5 us, and fetching 20 MB in vain delays the call
// by 1.5 us (H200). Most sequences have this many keys, so a prefetch of no more ignores the
// lengths.
constexpr int kLikelySlots = 384;

bool reads_all_slots(InferenceParams const& p) {
  return !p.first_slot && !p.layout.k.cu_seqlens && p.window.left >= p.layout.k.rows &&
         p.window.chunk == 0;
}

// In absorbed MLA, the rotary channels usually follow the latent ones in the same rows.
bool k_lies_in_v(InferenceParams const& p) {
  return p.k.cols == 0 || (p.qv.data && p.k.data == p.v.data + p.v.cols &&
                           p.k.row_stride == p.v.row_stride && p.layout.k.heads == 1);
}

// Prefetches so many bytes in all, but at most `max_slots` of each split. A run is as many rows as
// lie side by side in memory.
KvPrefetch plan_runs(InferenceParams const& p, int splits, double bytes, int max_slots) {
  BatchLayout const& layout = p.layout;
  TensorView k = p.k, v = p.v;
  if (k_lies_in_v(p)) {
    v.cols += k.cols;
    k.cols = 0;
  }
  auto const in_both = [&](auto holds) { return holds(v) && (k.cols == 0 || holds(k)); };
  bool const heads_adjoin = in_both([](TensorView const& t) { return t.head_stride == t.cols; });
  int const run_heads = heads_adjoin ? layout.k.heads : 1;
  bool const slots_adjoin =
      in_both([&](TensorView const& t) { return t.row_stride == int64_t(run_heads) * t.cols; });

  double const all_splits = double(layout.batch) * splits;
  int const slots =
      std::min<double>(bytes / (2. * (k.cols + v.cols) * layout.k.heads * all_splits), max_slots);
  if (slots == 0 || !reads_all_slots(p)) return {};
  int const longest_run =
      std::bit_floor<unsigned>(std::clamp(kMaxRunBytes / (2 * run_heads * v.cols), 1, slots));
  int const run_slots = slots_adjoin ? std::gcd(longest_run, p.k_pages.page_slots.value) : 1;
  int const across = layout.k.heads / run_heads;
  int const along = slots / run_slots;
  return {.runs = int(all_splits) * along * across,
          .run_heads = run_heads,
          .run_slots = run_slots,
          .k_bytes = 2 * k.cols * run_heads * run_slots,
          .v_bytes = 2 * v.cols * run_heads * run_slots,
          .runs_across = FastDivmod::of(across),
          .runs_along = FastDivmod::of(along),
          .splits = FastDivmod::of(splits),
          .checks_lengths = layout.k.seqused && slots > kLikelySlots};
}

}  // namespace

KvPrefetch plan_decode_prefetch(InferenceParams const& p, Device const& device) {
  return plan_runs(p, 1, double(kDecodeBytesPerSm) * device.sm_count,
                   p.layout.k.rows / KvPrefetch::kParts);
}

// Where work tiles share their keys, the MMAs set the pace. A varlen call, which waits for its
// prepare kernel, gains nothing either (H200).
KvPrefetch plan_prefill_prefetch(InferenceParams const& p, Device const& device) {
  Schedule const& schedule = p.schedule;
  double const all_splits = double(p.layout.batch) * p.layout.k.heads * schedule.splits;
  if (schedule.varlen || schedule.splits == 1 || schedule.max_work_tiles > all_splits) return {};
  return plan_runs(p, schedule.splits, double(kPrefillBytesPerSm) * device.sm_count,
                   p.layout.k.rows / schedule.splits);
}

}  // namespace fae
