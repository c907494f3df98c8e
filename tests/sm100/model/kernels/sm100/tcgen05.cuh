// The model: an emulator of csrc/kernels/sm100/tcgen05.cuh that runs on Hopper and in the CPU
// simulator. Only the tests build it. They put tests/sm100/model first on the include path, so that
// this file hides the real one.
//
// TMA, the barriers, shared memory and the descriptors stay real. The model traps on an access to
// another warp's TMEM lanes or to an unallocated column, on a load or store that races a queued
// MMA, and on a missing wait or fence. TMEM starts as NaN, and a load's registers hold NaN until
// the load has been waited for.
#pragma once

#include "common/pipeline/tma.cuh"
#include "kernels/sm100/descriptors.h"
#include "tensor_cores.cuh"

namespace fae::sm100::model {

FAE_DEVICE void check_columns(uint32_t address, int first_lane, int count) {
  require(!obligations().fence_after, "tensor memory is used after a wait, with no fence between");
  require(address >> 16 == first_lane, "an address lies in lanes that are not the warp's");
  require(bits(address, 0, 16) + count <= sm().allocated_cols, "a column is not allocated");
}

// Checks an access, and returns the cells of this thread's lane. For each group of columns,
// `commands` holds the number of the last command that must have finished.
static __device__ __noinline__ uint32_t* own_cells(uint32_t address, int count,
                                                   uint32_t const volatile* commands) {
  int const col = bits(address, 0, 16);
  check_columns(address, threadIdx.x % kLanes / 32 * 32, count);
  for (int group = col / kGroupCols; group * kGroupCols < col + count; ++group) {
    require(commands[group] <= sm().done, "a load or store races an MMA that has not ended");
  }
  obligations().fence_before = true;
  return &sm().cells[threadIdx.x % kLanes][col];
}

static __device__ __noinline__ void issue_mma(Command const command) {
  int const cols = Instruction(command.instruction, command.kind).cols;
  check_columns(command.accumulator, 0, cols);
  if (command.a_in_tmem) check_columns(command.a, 0, kATmemCols);
  uint32_t const number = enqueue(command);
  for (int group = command.accumulator / kGroupCols;
       group * kGroupCols < command.accumulator + cols; ++group) {
    sm().last_write[group] = number;
    sm().last_use[group] = number;
  }
  if (command.a_in_tmem) sm().last_use[command.a / kGroupCols] = number;
}

}  // namespace fae::sm100::model

namespace fae::sm100::hw {

using model::CallSite;
using model::launch;
using model::obligations;
using model::require;

template <int kStages>
struct PipelineState : fae::PipelineState<kStages> {
  using Real = fae::PipelineState<kStages>;
  using Real::Real;

  FAE_DEVICE int wait_empty(CallSite site = {}) const {
    if (!site.is_dropped()) Real::wait_empty();
    return after_wait();
  }

  FAE_DEVICE int wait_full(CallSite site = {}) const {
    if (!site.is_dropped()) Real::wait_full();
    return after_wait();
  }

  FAE_DEVICE void release() {
    require(!obligations().fence_before, "tensor memory is released with no fence");
    Real::release();
  }

 private:
  FAE_DEVICE int after_wait() const {
    obligations().fence_after = true;
    model::random_delay();
    return this->stage();
  }
};

FAE_DEVICE void fence_async_proxy(CallSite site = {}) {
  if (!site.is_dropped()) fae::fence_async_proxy();
}

template <int kLater = 0>
FAE_DEVICE void wait_bulk_reads(CallSite site = {}) {
  if (!site.is_dropped()) fae::wait_bulk_reads<kLater>();
}

FAE_DEVICE float rescale_threshold(float log2) {
  return isnan(model::settings.threshold) ? log2 : model::settings.threshold;
}

inline void confine_to_tensor(CUtensorMap&) {}

FAE_DEVICE void run_empty_warp() { model::run_tensor_cores(); }

// The model needs registers of its own, so every warp keeps what it starts with.
template <int kCount>
FAE_DEVICE void reg_dealloc() {}
template <int kCount>
FAE_DEVICE void reg_alloc() {}

FAE_DEVICE void tmem_alloc(uint32_t& address, int cols) {
  using namespace model;
  require(32 <= cols && cols <= kCols && __popc(cols) == 1, "an allocation has an illegal size");
  Sm& state = sm();
  int const lane = lane_index();
#pragma unroll 4
  for (int i = lane; i < kLanes * kCols / 4; i += 32) {
    reinterpret_cast<uint4*>(state.cells)[i] = {kPoison, kPoison, kPoison, kPoison};
  }
  for (int i = lane; i < 32 * kWarps; i += 32) state.obligations[i] = {.fence_after = true};
  if (lane < kWarps) state.delay_counts[lane] = 0;
  state.last_write[lane % kColumnGroups] = 0;
  state.last_use[lane % kColumnGroups] = 0;
  state.issued = 0;
  state.done = 0;
  state.allocated_cols = cols;
  address = 0;
  obligations().fence_before = true;
}

FAE_DEVICE void tmem_dealloc(uint32_t address, int cols) {
  using namespace model;
  check_columns(address, 0, cols);
  require(cols == sm().allocated_cols, "some columns are not freed");
  require(sm().last_use[lane_index() % kColumnGroups] <= sm().done,
          "tensor memory is freed while an MMA uses it");
  __syncwarp();
  sm().allocated_cols = 0;
  enqueue({Command::Kind::stop});
}

FAE_DEVICE void fence_before_thread_sync(CallSite site = {}) {
  if (site.is_dropped()) return;
  require(!obligations().wait_loads && !obligations().wait_stores,
          "a load or store has not been waited for");
  obligations().fence_before = false;
}

FAE_DEVICE void fence_after_thread_sync(CallSite site = {}) {
  if (site.is_dropped()) return;
  require(!obligations().fence_before, "tensor memory was handed on with no fence");
  obligations().fence_after = false;
}

template <Element kElement, class A>
FAE_DEVICE void mma_issue(uint32_t accumulator, A a, uint64_t b, uint32_t instruction,
                          bool accumulate) {
  using Kind = model::Command::Kind;
  model::issue_mma({.kind = kElement == Element::e4m3 ? Kind::f8f6f4 : Kind::f16,
                    .a_in_tmem = sizeof(A) == 4,
                    .accumulate = accumulate,
                    .accumulator = accumulator,
                    .instruction = instruction,
                    .a = a,
                    .b = b});
}

FAE_DEVICE void commit(Barrier& barrier, CallSite site = {}) {
  if (site.is_dropped()) return;
  model::enqueue(
      {.kind = model::Command::Kind::commit, .accumulator = cute::cast_smem_ptr_to_uint(&barrier)});
}

template <int kCount>
struct TmemCells {
  uint32_t v[kCount];
  uint32_t address;  // of a load that has not been waited for
};

FAE_DEVICE void tmem_load(uint32_t address, TmemCells<32>& cells) {
  model::own_cells(address, 32, model::sm().last_write);
  obligations().wait_loads = true;
  cells.address = address;
#pragma unroll
  for (int i = 0; i < 32; ++i) cells.v[i] = model::kPoison;
}

template <int kLoads>
FAE_DEVICE void wait_loads(TmemCells<32> (&loads)[kLoads], CallSite site = {}) {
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
  obligations().wait_loads = false;
}

template <int kCount>
FAE_DEVICE void tmem_store(uint32_t address, TmemCells<kCount> const& cells) {
  uint32_t* const to = model::own_cells(address, kCount, model::sm().last_use);
#pragma unroll
  for (int i = 0; i < kCount; i += 4) {
    *reinterpret_cast<uint4*>(to + i) = {cells.v[i], cells.v[i + 1], cells.v[i + 2],
                                         cells.v[i + 3]};
  }
  obligations().wait_stores = true;
  if (lane_index() == 0) atomicAdd(model::settings.stored_cells + threadIdx.x / 32, kCount);
}

FAE_DEVICE void wait_stores(CallSite site = {}) {
  if (!site.is_dropped()) obligations().wait_stores = false;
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
