#include "machine/block.h"

namespace sim {

u64 special_register(std::string_view name, Warp const& warp, int lane) {
  Block const& block = warp.block;
  Shape const& shape = block.grid.shape;
  if (name.size() > 2 && name[name.size() - 2] == '.') {
    int const axis = name.back() - 'x';
    std::string_view const vector = name.substr(0, name.size() - 2);
    if (vector == "%tid") return shape.threads.position(warp.index * kLanes + lane)[axis];
    if (vector == "%ntid") return shape.threads[axis];
    if (vector == "%ctaid") return block.position[axis];
    if (vector == "%nctaid") return shape.blocks[axis];
    if (vector == "%clusterid") return block.position[axis] / shape.cluster[axis];
    if (vector == "%nclusterid") return shape.blocks[axis] / shape.cluster[axis];
    if (vector == "%cluster_ctaid") return block.position[axis] % shape.cluster[axis];
    if (vector == "%cluster_nctaid") return shape.cluster[axis];
  }
  u32 const own = 1u << lane, below = own - 1;
  if (name == "%laneid") return lane;
  if (name == "%warpid") return warp.index;
  if (name == "%lanemask_eq") return own;
  if (name == "%lanemask_lt") return below;
  if (name == "%lanemask_le") return below | own;
  if (name == "%lanemask_gt") return ~(below | own);
  if (name == "%lanemask_ge") return ~below;
  if (name == "%cluster_ctarank") return block.rank;
  if (name == "%cluster_nctarank") return shape.cluster.volume();
  if (name == "%dynamic_smem_size") return shape.dynamic_shared_bytes;
  if (name == "%smid") return block.sm;
  if (name == "%nsmid") return block.grid.settings.sm_count;
  if (name.starts_with("%clock") || name.starts_with("%globaltimer")) return 0;  // see `mov`
  SIM_FAIL("unknown register %s", std::string(name).c_str());
}

}  // namespace sim
