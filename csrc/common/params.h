// A checked and planned call, as the kernels receive it.
#pragma once

#include "common/accumulator.h"
#include "common/geometry.h"
#include "common/mask.h"
#include "common/schedule.h"

namespace fae {

enum class DType { fp16, bf16 };

// The last three are forward passes: few queries against a cache, any number against a cache, and
// e4m3 queries.
enum class Pass { forward, backward, decode, prefill, fp8 };

// A plain kernel has nothing optional in its main loop. A general one reads the score changes and
// dropout at run time.
enum class Path { plain, general };

// From a raw product x = q.k, the score is
//     unit * (cap(prescale * x) - slope / unit * distance),
// where cap is tanh if `capped`. Softmax folds `unit` into its exponent, so a plain call, whose
// prescale is 1, spends nothing here. `unit` is positive, which keeps the order of the scores.
struct ScoreParams {
  float scale;  // the caller's softmax_scale
  float prescale;
  float unit;
  float unit_log2;  // unit * log2(e)
  bool capped;
  Strided<float const> slopes;  // (batch, head)
};

struct DropoutParams {
  uint32_t threshold;  // a 16-bit draw below this drops its entry; 0: no dropout
  float keep_scale;    // 1 / (1 - p)
  Strided<int64_t const> rng_state;
};

struct ForwardParams {
  DType dtype;
  Geometry geometry;
  Window window;
  ScoreParams score;
  DropoutParams dropout;
  Schedule schedule;
  Rows q, k, v, out;
  Strided<float> lse;  // (batch, head, start + row); optional in the forward pass
  Strided<float const> sinks;
  int* error_word;
  bool overlap_launches;  // sm90: each kernel may start while the one before it ends
};

// In what order the key tiles add to a tile of dq_acc (see dq_turn).
enum class DqOrder { any, first_leads, fixed };

// For the sm90 backward kernels: schedule.max_items and one more. See backward_list.h.
struct ItemList {
  struct ListedItem* first;  // null for other kernels
  int tile_q;
};

struct BackwardParams : ForwardParams {
  // Each query tile has this many counters in `dq_turns`, so that its parts can go separately.
  static constexpr int kTurnsPerTile = 2;

  Rows dout, dq, dk, dv;
  Strided<float const> dlse;
  Strided<float> dsinks;
  Strided<float> delta;        // sum(dout * out) - dlse, indexed as lse
  Accumulator dq_acc;          // the main kernel adds unscaled terms
  Accumulator dk_acc, dv_acc;  // only if schedule.splits > 1: one unscaled part per split
  DqOrder dq_order;
  int* dq_turns;  // zeroed; null if dq_order is `any`
  // The first key tile overwrites its tile of dq_acc, which is then not zeroed. That saves a
  // quarter of the backward pass's traffic to GPU memory.
  bool first_turn_stores;
  // The last key tile waits for all others, adds their sum to its own term, and writes dq itself.
  bool last_turn_finishes;
  // The walks of every second round of items rise (see BackwardWalk).
  bool walks_alternate;
  ItemList items;

  // The counters of the query tile that begins at this slab of dq_acc.
  FAE_PORTABLE int* turns_of(int head, int slab) const {
    return dq_turns + dq_acc.slab_index(head, slab) * kTurnsPerTile;
  }
};

}  // namespace fae
