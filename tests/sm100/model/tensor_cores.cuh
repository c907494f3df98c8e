// The model's tensor cores: one warp that runs the queued commands with mma.sync, late and in
// order. It reads an MMA's operands only then, since running the MMA when it is issued would hide a
// missing wait.
#pragma once

#include "decoder.cuh"

namespace fae::sm100::model {

inline constexpr int kATmemCols = 8;  // the TMEM columns that one MMA's A takes

#define FAE_MODEL_MMA(shape_and_types)                             \
  asm("mma.sync.aligned." shape_and_types                          \
      ".f32 {%0, %1, %2, %3}, {%4, %5, %6, %7}, "                  \
      "{%8, %9}, {%0, %1, %2, %3};"                                \
      : "+f"(upper.x), "+f"(upper.y), "+f"(lower.x), "+f"(lower.y) \
      : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "r"(b[0]), "r"(b[1]))

// 16 rows by 8 columns. In bytes, the fragments of all three formats are alike.
FAE_DEVICE void multiply(Instruction::Format format, float2& upper, float2& lower,
                         uint32_t const (&a)[4], uint32_t const (&b)[2]) {
  if (format == Instruction::Format::fp16) FAE_MODEL_MMA("m16n8k16.row.col.f32.f16.f16");
  if (format == Instruction::Format::bf16) FAE_MODEL_MMA("m16n8k16.row.col.f32.bf16.bf16");
  if (format == Instruction::Format::e4m3) FAE_MODEL_MMA("m16n8k32.row.col.f32.e4m3.e4m3");
}

#undef FAE_MODEL_MMA

static __device__ __noinline__ void run_mma(Command const command, uint32_t (*cells)[kCols]) {
  Instruction const instruction(command.instruction, command.kind);
  int const group = lane_index() / 4, member = lane_index() % 4;

  uint32_t a[kLanes / 16][4];
  auto const read_a = [&](auto word) {
#pragma unroll
    for (int i = 0; i < kLanes / 4; ++i) {
      a[i / 4][i % 4] = word(i / 4 * 16 + i % 2 * 8 + group, i % 4 / 2 * 16 + 4 * member);
    }
  };
  if (command.a_in_tmem) {
    require(!instruction.a_is_mn_major, "an A in tensor memory is transposed");
    read_a([&](int row, int byte) { return cells[row][command.a + byte / 4]; });
  } else {
    SharedOperand const shared(command.a, instruction.a_is_mn_major, instruction.element_bytes());
    read_a([&](int row, int byte) { return shared.word(row, byte); });
  }

  SharedOperand const shared(command.b, instruction.b_is_mn_major, instruction.element_bytes());
#pragma unroll 1
  for (int col = 0; col < instruction.cols; col += 8) {
    uint32_t const b[] = {shared.word(col + group, 4 * member),
                          shared.word(col + group, 16 + 4 * member)};
    float2* const first =
        reinterpret_cast<float2*>(&cells[group][command.accumulator + col + 2 * member]);
    float2 sums[kLanes / 8] = {};
    if (command.accumulate) {
#pragma unroll
      for (int i = 0; i < kLanes / 8; ++i) sums[i] = first[8 * i * kCols / 2];
    }
#pragma unroll
    for (int i = 0; i < kLanes / 16; ++i) {
      multiply(instruction.format, sums[2 * i], sums[2 * i + 1], a[i], b);
    }
#pragma unroll
    for (int i = 0; i < kLanes / 8; ++i) first[8 * i * kCols / 2] = sums[i];
  }
}

// Runs until TMEM is freed. If the kernel never frees it, the CTA hangs.
FAE_DEVICE void run_tensor_cores() {
  Sm& state = sm();
  for (uint32_t number = 1;; ++number) {
    while (state.issued < number) __nanosleep(100);
    __syncwarp();
    __threadfence_block();
    Command const command = state.queue[number % Sm::kQueueLength];
    if (command.kind == Command::Kind::stop) return;
    if (command.kind == Command::Kind::commit) {
      random_delay();
    } else {
      run_mma(command, state.cells);
    }
    __threadfence_block();
    __syncwarp();
    if (lane_index() != 0) continue;
    state.done = number;
    if (command.kind == Command::Kind::commit) {
      asm volatile("mbarrier.arrive.shared::cta.b64 _, [%0];" ::"r"(command.accumulator)
                   : "memory");
    }
  }
}

// A whole warp calls this. Returns the command's number.
FAE_DEVICE uint32_t enqueue(Command const& command) {
  Sm& state = sm();
  uint32_t const number = state.issued + 1;
  while (number - state.done >= Sm::kQueueLength) __nanosleep(100);
  __syncwarp();
  if (lane_index() == 0) {
    state.queue[number % Sm::kQueueLength] = command;
    __threadfence_block();
    state.issued = number;
  }
  __syncwarp();
  return number;
}

}  // namespace fae::sm100::model
