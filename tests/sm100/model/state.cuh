// The model's state for each SM, which lies in global memory, and the environment variables with
// which a test controls the model:
//
//   FAE_MODEL_SEED=3                 seeds the random delays
//   FAE_MODEL_DROP=kernel.cuh:40     leaves out the wait, fence or commit on that line
//   FAE_MODEL_THRESHOLD=0            replaces the threshold for rescaling
//   FAE_MODEL_REPORT=path            each launch writes there how many cells each warp stored
//
// FAE_MODEL_DROP compares file names without their folders, so the headers of kernels/sm100/ must
// have distinct names.
#pragma once

#include <cstdio>
#include <cstdlib>
#include <cstring>

#include "common/util/fragment.cuh"
#include "common/util/launch.cuh"

namespace fae::sm100::model {

inline constexpr int kLanes = 128;
inline constexpr int kCols = 512;
inline constexpr int kWarps = 16;
inline constexpr int kGroupCols = 32;  // races are tracked per group of columns
inline constexpr int kColumnGroups = kCols / kGroupCols;
inline constexpr uint32_t kPoison = 0x7fff7fff;  // NaN in every format

// An entry of the queue from tcgen05.mma and tcgen05.commit to the emulated tensor cores.
struct Command {
  enum class Kind { f16, f8f6f4, commit, stop };

  Kind kind;
  bool a_in_tmem;
  bool accumulate;
  uint32_t accumulator;  // or a commit's barrier
  uint32_t instruction;
  uint64_t a, b;
};

// The waits and fences that a thread still has to execute. The model traps if the thread does
// something that needs one of them first.
struct Obligations {
  bool wait_loads, wait_stores, fence_before, fence_after;
};

struct alignas(16) Sm {
  static constexpr int kQueueLength = 128;

  uint32_t cells[kLanes][kCols];
  Command queue[kQueueLength];
  // Commands are numbered from 1.
  volatile uint32_t issued, done;
  volatile uint32_t last_write[kColumnGroups], last_use[kColumnGroups];
  volatile int allocated_cols;
  Obligations obligations[32 * kWarps];
  uint32_t delay_counts[kWarps];
};

struct Settings {
  Sm* sms;
  uint32_t* stored_cells;  // by warp, per thread, over all CTAs
  uint32_t seed;
  uint32_t dropped_file;
  int dropped_line;
  float threshold;  // NaN: the kernel's own
};

static __device__ Settings settings;
static __global__ void configure(Settings wanted) { settings = wanted; }

// A CTA takes all of an SM's registers, so no other CTA uses this state at the same time.
FAE_DEVICE Sm& sm() {
  uint32_t id;
  asm("mov.u32 %0, %%smid;" : "=r"(id));
  return settings.sms[id];
}

FAE_DEVICE Obligations& obligations() { return sm().obligations[threadIdx.x]; }

static __device__ __noinline__ void fail(char const* why) {
  if (lane_index() == __ffs(__activemask()) - 1) {
    printf("tcgen05 model: CTA %d, warp %d: %s\n", blockIdx.x, threadIdx.x / 32, why);
  }
  __trap();
}

FAE_DEVICE void require(bool holds, char const* otherwise) {
  if (!holds) fail(otherwise);
}

// Hashes the last part of a path, up to any colon.
static __host__ __device__ __noinline__ uint32_t hash_file_name(char const* path) {
  uint32_t hash = 0;
  for (; *path && *path != ':'; ++path) hash = *path == '/' ? 0 : 31 * hash + *path;
  return hash;
}

// A line of the kernel's source. As a default argument, a CallSite names the caller's line.
struct CallSite {
  char const* path;
  int line;

  FAE_DEVICE CallSite(char const* path = __builtin_FILE(), int line = __builtin_LINE())
      : path(path), line(line) {}

  FAE_DEVICE bool is_dropped() const {
    return line == settings.dropped_line && hash_file_name(path) == settings.dropped_file;
  }
};

// Sometimes makes a warp fall far behind the others, for up to a few MMAs' time, to expose races.
static __device__ __noinline__ void random_delay() {
  uint32_t bits = 0;
  if (lane_index() == 0) {
    bits =
        (++sm().delay_counts[threadIdx.x / 32] + 977 * threadIdx.x + 131 * blockIdx.x) * 0x9e3779b1;
    bits = (bits ^ bits >> 15 ^ settings.seed) * 0x85ebca6b;
  }
  bits = __shfl_sync(kWholeWarp, bits, 0);
  if (bits >> 29 != 0) return;
  for (int sleeps = 1 << (bits >> 20) % 10; sleeps > 0; --sleeps) __nanosleep(100);
}

// The host's side.

struct Arena {
  static constexpr int kSpareSms = 16;  // their ids may have gaps

  Sm* sms = nullptr;
  uint32_t* stored_cells = nullptr;

  cudaError_t allocate_once(int device) {
    if (stored_cells) return cudaSuccess;
    int count;
    cudaDeviceGetAttribute(&count, cudaDevAttrMultiProcessorCount, device);
    if (cudaError_t const error = cudaMalloc(&sms, (count + kSpareSms) * sizeof(Sm))) return error;
    return cudaMalloc(&stored_cells, kWarps * sizeof(uint32_t));
  }
};

inline Arena arenas[16];  // by device, for all kernels

inline Settings settings_from_environment(Arena const& arena) {
  char const* seed = std::getenv("FAE_MODEL_SEED");
  char const* drop = std::getenv("FAE_MODEL_DROP");
  char const* line = drop ? std::strchr(drop, ':') : nullptr;
  char const* threshold = std::getenv("FAE_MODEL_THRESHOLD");
  return {.sms = arena.sms,
          .stored_cells = arena.stored_cells,
          .seed = seed ? uint32_t(std::atoi(seed)) * 0x9e3779b1 : 0,
          .dropped_file = line ? hash_file_name(drop) : 0,
          .dropped_line = line ? std::atoi(line + 1) : 0,
          .threshold = threshold ? float(std::atof(threshold)) : NAN};
}

inline cudaError_t write_report(char const* path, Arena const& arena, cudaStream_t stream) {
  uint32_t counts[kWarps];
  if (cudaError_t const error = cudaStreamSynchronize(stream)) return error;
  cudaMemcpy(counts, arena.stored_cells, sizeof(counts), cudaMemcpyDeviceToHost);
  std::FILE* file = std::fopen(path, "w");
  if (!file) return cudaErrorFileNotFound;
  for (uint32_t const count : counts) std::fprintf(file, "%u\n", count);
  std::fclose(file);
  return cudaSuccess;
}

template <auto kKernel, class... Args>
static cudaError_t launch(LaunchShape shape, cudaStream_t stream, Args const&... args) {
  int device;
  if (cudaError_t const error = cudaGetDevice(&device)) return error;
  Arena& arena = arenas[device];
  if (cudaError_t const error = arena.allocate_once(device)) return error;
  char const* report = std::getenv("FAE_MODEL_REPORT");
  if (report) cudaMemsetAsync(arena.stored_cells, 0, kWarps * sizeof(uint32_t), stream);
  configure<<<1, 1, 0, stream>>>(settings_from_environment(arena));
  if (cudaError_t const error = fae::launch<kKernel>(shape, stream, args...)) return error;
  return report ? write_report(report, arena, stream) : cudaSuccess;
}

}  // namespace fae::sm100::model
