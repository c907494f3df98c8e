// A model of csrc/kernels/sm100/tcgen05.cuh for Hopper, and for the simulator. Only tests build it.
//
// TMA, the barriers, shared memory and the descriptors stay real. The model traps on a foreign
// lane, a column that is not allocated, a load or store that races a queued MMA, and a missing wait
// or fence. Tensor memory starts as NaN, and so does a load until it has been waited for.
#pragma once

#include "common/pipeline/tma.cuh"
#include "kernels/sm100/descriptors.h"
#include "tensor_cores.cuh"

namespace fae::sm100::model {

FAE_DEVICE void check_columns(uint32_t address, int first_lane, int count) {
  require(!debts().fence_after, "tensor memory is used after a wait, with no fence between");
  require(address >> 16 == first_lane, "an address lies in lanes that are not the warp's");
  require(bits(address, 0, 16) + count <= sm().allocated_cols, "a column is not allocated");
}

// The cells of this thread's lane. `orders` holds, by strip, the last that must have ended.
static __device__ __noinline__ uint32_t* own_cells(uint32_t address, int count,
                                                   uint32_t const volatile* orders) {
  int const col = bits(address, 0, 16);
  check_columns(address, threadIdx.x % kLanes / 32 * 32, count);
  for (int strip = col / kStripCols; strip * kStripCols < col + count; ++strip) {
    require(orders[strip] <= sm().done, "a load or store races an MMA that has not ended");
  }
  debts().fence_before = true;
  return &sm().cells[threadIdx.x % kLanes][col];
}

static __device__ __noinline__ void issue_mma(Order const order) {
  int const cols = Instruction(order.instruction, order.kind).cols;
  check_columns(order.sum, 0, cols);
  if (order.a_in_tensor_memory) check_columns(order.a, 0, kDepthCols);
  uint32_t const number = enqueue(order);
  for (int strip = order.sum / kStripCols; strip * kStripCols < order.sum + cols; ++strip) {
    sm().last_write[strip] = number;
    sm().last_use[strip] = number;
  }
  if (order.a_in_tensor_memory) sm().last_use[order.a / kStripCols] = number;
}

}  // namespace fae::sm100::model

namespace fae::sm100::hw {

using model::debts;
using model::launch;
using model::require;
using model::Site;

template <int kStages>
struct PipelineState : fae::PipelineState<kStages> {
  using Real = fae::PipelineState<kStages>;
  using Real::Real;

  FAE_DEVICE int wait_empty(Site site = {}) const {
    if (!site.is_dropped()) Real::wait_empty();
    return after_wait();
  }

  FAE_DEVICE int wait_full(Site site = {}) const {
    if (!site.is_dropped()) Real::wait_full();
    return after_wait();
  }

  FAE_DEVICE void release() {
    require(!debts().fence_before, "tensor memory is released with no fence");
    Real::release();
  }

 private:
  FAE_DEVICE int after_wait() const {
    debts().fence_after = true;
    model::dawdle();
    return this->stage();
  }
};

FAE_DEVICE void fence_async_proxy(Site site = {}) {
  if (!site.is_dropped()) fae::fence_async_proxy();
}

template <int kLater = 0>
FAE_DEVICE void wait_bulk_reads(Site site = {}) {
  if (!site.is_dropped()) fae::wait_bulk_reads<kLater>();
}

FAE_DEVICE float rescale_threshold(float log2) {
  return isnan(model::settings.threshold) ? log2 : model::settings.threshold;
}

inline void confine(CUtensorMap&) {}

FAE_DEVICE void run_spare_warp() { model::run_tensor_cores(); }

// The model needs registers of its own, so every warp keeps what it starts with.
template <int kCount>
FAE_DEVICE void keep_registers() {}
template <int kCount>
FAE_DEVICE void take_registers() {}

FAE_DEVICE void allocate(uint32_t& address, int cols) {
  using namespace model;
  require(32 <= cols && cols <= kCols && __popc(cols) == 1, "an allocation has an illegal size");
  Sm& state = sm();
  int const lane = lane_index();
#pragma unroll 4
  for (int i = lane; i < kLanes * kCols / 4; i += 32) {
    reinterpret_cast<uint4*>(state.cells)[i] = {kJunk, kJunk, kJunk, kJunk};
  }
  for (int i = lane; i < 32 * kWarps; i += 32) state.debts[i] = {.fence_after = true};
  if (lane < kWarps) state.draws[lane] = 0;
  state.last_write[lane % kStrips] = 0;
  state.last_use[lane % kStrips] = 0;
  state.issued = 0;
  state.done = 0;
  state.allocated_cols = cols;
  address = 0;
  debts().fence_before = true;
}

FAE_DEVICE void deallocate(uint32_t address, int cols) {
  using namespace model;
  check_columns(address, 0, cols);
  require(cols == sm().allocated_cols, "some columns are not freed");
  require(sm().last_use[lane_index() % kStrips] <= sm().done,
          "tensor memory is freed while an MMA uses it");
  __syncwarp();
  sm().allocated_cols = 0;
  enqueue({Order::Kind::stop});
}

FAE_DEVICE void fence_before_sync(Site site = {}) {
  if (site.is_dropped()) return;
  require(!debts().wait_loads && !debts().wait_stores, "a load or store has not been waited for");
  debts().fence_before = false;
}

FAE_DEVICE void fence_after_sync(Site site = {}) {
  if (site.is_dropped()) return;
  require(!debts().fence_before, "tensor memory was handed on with no fence");
  debts().fence_after = false;
}

template <Element kElement, class A>
FAE_DEVICE void start_mma(uint32_t sum, A a, uint64_t b, uint32_t instruction, bool adds) {
  using Kind = model::Order::Kind;
  model::issue_mma({.kind = kElement == Element::e4m3 ? Kind::f8f6f4 : Kind::f16,
                    .a_in_tensor_memory = sizeof(A) == 4,
                    .adds = adds,
                    .sum = sum,
                    .instruction = instruction,
                    .a = a,
                    .b = b});
}

FAE_DEVICE void commit(Barrier& barrier, Site site = {}) {
  if (site.is_dropped()) return;
  model::enqueue(
      {.kind = model::Order::Kind::commit, .sum = cute::cast_smem_ptr_to_uint(&barrier)});
}

template <int kCount>
struct Cells {
  uint32_t v[kCount];
  uint32_t address;  // of a load that has not been waited for
};

FAE_DEVICE void start_load(uint32_t address, Cells<32>& cells) {
  model::own_cells(address, 32, model::sm().last_write);
  debts().wait_loads = true;
  cells.address = address;
#pragma unroll
  for (int i = 0; i < 32; ++i) cells.v[i] = model::kJunk;
}

template <int kLoads>
FAE_DEVICE void wait_loads(Cells<32> (&loads)[kLoads], Site site = {}) {
  if (site.is_dropped()) return;
#pragma unroll
  for (int load = 0; load < kLoads; ++load) {
    uint32_t* const to = loads[load].v;
    uint32_t const* from = model::own_cells(loads[load].address, 32, model::sm().last_write);
#pragma unroll
    for (int i = 0; i < 32; i += 4) {
      uint4 const four = *reinterpret_cast<uint4 const*>(from + i);
      to[i] = four.x, to[i + 1] = four.y, to[i + 2] = four.z, to[i + 3] = four.w;
    }
  }
  debts().wait_loads = false;
}

template <int kCount>
FAE_DEVICE void start_store(uint32_t address, Cells<kCount> const& cells) {
  uint32_t* const to = model::own_cells(address, kCount, model::sm().last_use);
#pragma unroll
  for (int i = 0; i < kCount; i += 4) {
    *reinterpret_cast<uint4*>(to + i) = {cells.v[i], cells.v[i + 1], cells.v[i + 2],
                                         cells.v[i + 3]};
  }
  debts().wait_stores = true;
  if (lane_index() == 0) atomicAdd(model::settings.stored_cells + threadIdx.x / 32, kCount);
}

FAE_DEVICE void wait_stores(Site site = {}) {
  if (!site.is_dropped()) debts().wait_stores = false;
}

FAE_DEVICE float2 add(float2 a, float2 b) { return {__fadd_rn(a.x, b.x), __fadd_rn(a.y, b.y)}; }
FAE_DEVICE float2 add_rounding_down(float2 a, float2 b) {
  return {__fadd_rd(a.x, b.x), __fadd_rd(a.y, b.y)};
}
FAE_DEVICE float2 multiply(float2 a, float2 b) {
  return {__fmul_rn(a.x, b.x), __fmul_rn(a.y, b.y)};
}
FAE_DEVICE float2 multiply_add(float2 a, float2 b, float2 c) {
  return {__fmaf_rn(a.x, b.x, c.x), __fmaf_rn(a.y, b.y, c.y)};
}

}  // namespace fae::sm100::hw
