#include "plan/tile_lists.h"

#include "plan/schedule.h"

namespace fae {
namespace {

// Each block gets a pattern, whether it needs one or not, since only the GPU finds out which do.
// That takes a quarter of the mask's size.
void plan_packing(PackMaskParams& packing, BlockMask& mask, WorkspaceAllocator& allocator) {
  auto const& [batches, heads, queries, keys] = packing.sizes;
  int const sizes[] = {batches, heads, ceil_div(queries, kMaskBlock), ceil_div(keys, kMaskBlock)};
  double count = 1;
  for (int axis = 3; axis >= 0; --axis) {
    mask.blocks.strides[axis] = sizes[axis] > 1 ? int64_t(count) : 0;
    count *= sizes[axis];
  }
  mask.pattern_count = checked_count(count, "blocks of attn_mask");
  mask.block_rows = mask.block_cols = FastDivmod::of(kMaskBlock);
  mask.blocks.data = packing.blocks = allocator.take<int>(mask.pattern_count);
  mask.patterns = packing.patterns = allocator.take<MaskPattern>(mask.pattern_count);
  packing.skips_unnamed_patterns = true;
}

// A bias that the batch shares is read from L2 in any order if it is small. Neighbouring heads then
// do better to run together, because their rows of q, k and v share cache lines.
bool batch_innermost_pays(ForwardParams const& p) {
  constexpr double kMaxBytesInL2 = 16 << 20;
  auto const [batch_stride, head_stride, row_stride, key_stride] = p.bias.bytes.strides;
  BatchLayout const& layout = p.layout;
  double const bytes = (p.bias.is_fp32 ? 4. : 2.) * layout.q.heads *
                       (row_stride ? layout.q.rows : 1) * (key_stride ? layout.k.rows : 1);
  return !p.schedule.varlen && batch_stride == 0 && head_stride != 0 && bytes > kMaxBytesInL2;
}

TileLists shape_lists(ForwardParams const& p, int tile_q, int tile_kv) {
  BatchLayout const& layout = p.layout;
  bool const is_backward = p.schedule.is_backward;
  bool const by_head = p.block_mask.varies_by_head;
  int const q_tiles = ceil_div(layout.q.rows, tile_q), kv_tiles = ceil_div(layout.k.rows, tile_kv);
  return {.tile_q = tile_q,
          .tile_kv = tile_kv,
          .batches = p.block_mask.varies_by_batch || p.schedule.varlen ? layout.batch : 1,
          .heads = by_head ? p.schedule.heads(layout) : 1,
          .tiles = is_backward ? kv_tiles : q_tiles,
          .other_tiles = is_backward ? q_tiles : kv_tiles,
          .listed_heads = is_backward && by_head ? layout.group : 1};
}

void take_lists(TileLists& lists, bool has_writers, int sorted, WorkspaceAllocator& allocator) {
  double const planes = double(lists.batches) * lists.heads;
  checked_count(planes * lists.tiles, "tiles");
  checked_count(planes * lists.listed_heads * lists.other_tiles, "tiles");
  lists.groups = allocator.take<TileGroup>(size_t(lists.count()) * lists.capacity());
  lists.steps = allocator.take<int>(lists.count());
  if (has_writers) {
    lists.writers =
        allocator.take<WriterGroup>(size_t(lists.writer_rows()) * lists.groups_per_writer_row());
  }
  if (sorted > 0) {
    lists.first_sorted = allocator.take<int>(1);
    lists.sorted = allocator.take<int>(sorted);
  }
}

// Smaller head sizes may have tiles of another shape, so this counts the smallest of any kernel.
size_t max_list_bytes(ForwardParams const& p, Kernel const& kernel, bool has_writers) {
  constexpr int kMinTile = 32;  // only a kernel for the widest heads has fewer keys
  TileLists lists = shape_lists(p, kMinTile, std::min(kMinTile, kernel.tile_kv));
  double const work_tiles = double(p.layout.batch) * p.schedule.heads(p.layout) * lists.tiles;
  // Only calls with few work tiles split them.
  int const sorted = int(std::min<double>(work_tiles + (1 << 16), kMaxRows));
  WorkspaceAllocator allocator(nullptr);
  take_lists(lists, has_writers, sorted, allocator);
  return allocator.bytes();
}

}  // namespace

template <class Params>
size_t plan_tile_lists(Problem<Params>& problem, Kernel const& kernel, bool is_ordered,
                       WorkspaceAllocator& allocator) {
  bool const has_lists = kernel.traits.has(Trait::tile_lists);
  if (!has_lists && !problem.needs(Feature::attn_mask) && !problem.needs(Feature::attn_bias))
    return 0;
  ForwardParams& p = problem.params;
  BlockMask& mask = p.block_mask;
  if (has_lists && mask.varies_by_head && p.layout.group > 1 << TileGroup::kHeadBits) {
    fail(FAE_UNSUPPORTED,
         "attn_mask differs between heads, and %d query heads share a KV head. The limit is %d; "
         "split the heads between calls.",
         p.layout.group, 1 << TileGroup::kHeadBits);
  }
  size_t const before = allocator.bytes();
  if (problem.has_bool_mask()) plan_packing(problem.bool_mask, mask, allocator);
  problem.bool_mask.use_pdl = p.use_pdl;
  if (problem.has_mask_ranges) {
    size_t const batches = mask.varies_by_batch ? p.layout.batch : 1;
    mask.summaries = allocator.take<RangeSummary>(batches * mask.summaries_per_batch());
  }
  size_t const mask_bytes = allocator.bytes() - before;
  // Such a kernel reads the mask itself, but that of a smaller head size would follow lists.
  if (!has_lists) return mask_bytes + max_list_bytes(p, kernel, true);

  // Without a mask, the Schedule knows the costs, and DqRanks the writers.
  bool const has_mask = problem.needs(Feature::attn_mask);
  bool const sorts = has_mask && kernel.max_rows == kMaxRows && !is_ordered &&
                     p.schedule.max_work_tiles > p.schedule.ctas;
  if (sorts) p.schedule.merged_work_tiles = 0;
  p.tile_lists = shape_lists(p, kernel.tile_q, kernel.tile_kv);
  p.tile_lists.batch_innermost = problem.needs(Feature::attn_bias) && batch_innermost_pays(p);
  take_lists(p.tile_lists, has_mask && is_ordered, sorts ? p.schedule.max_work_tiles : 0,
             allocator);
  return mask_bytes + max_list_bytes(p, kernel, has_mask && is_ordered);
}

template size_t plan_tile_lists(Problem<InferenceParams>&, Kernel const&, bool,
                                WorkspaceAllocator&);
template size_t plan_tile_lists(Problem<BackwardParams>&, Kernel const&, bool, WorkspaceAllocator&);

}  // namespace fae
