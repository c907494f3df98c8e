// How the QK consumer hands P to the PV consumer, and tells it when to use the tensor cores.
//
// Both have the same rows in the same layout, so each thread writes its registers as they are, for
// the same thread of the other warpgroup. Two named barriers alternate:
//
//   QK consumer   send() . . . . . . . . . meet()   send() . . .
//                    \                       |         \
//   PV consumer       receive() . . . . .  meet()       receive() . . .
//
// `meet` frees the mailbox for the next message, and starts the PV consumer's MMAs.
#pragma once

#include <cstring>

#include "common/ptx/barrier.cuh"
#include "kernels/sm90/store_rows.cuh"
#include "kernels/sm90/wide/work_tile.cuh"

namespace fae::sm90::wide {

template <class Body>
struct Message {
  Body body;
  RowPair factor;  // for O
};

// The mailbox of one pair of warps.
class Mailbox {
 public:
  template <class Body>
  FAE_DEVICE void send(Message<Body> const& message) {
    unsigned const lane = fresh_lane_index();
    Vectors<Body> vectors = {};
    memcpy(&vectors, &message.body, sizeof(Body));
#pragma unroll
    for (int i = 0; i < kVectors<Body>; ++i) body_[i][lane] = vectors[i];
    factors_[lane / 4] = {message.factor[0], message.factor[1]};
    sent().arrive();
  }

  template <class Body>
  FAE_DEVICE Message<Body> receive() const {
    sent().sync();
    Vectors<Body> vectors;
#pragma unroll
    for (int i = 0; i < kVectors<Body>; ++i) vectors[i] = body_[i][lane_index()];
    float2 const factor = factors_[lane_index() / 4];
    Message<Body> message = {.factor = {factor.x, factor.y}};
    memcpy(&message.body, &vectors, sizeof(Body));
    return message;
  }

  static FAE_DEVICE void meet() { NamedBarrier{2, 2 * kWarpgroupThreads}.sync(); }

  // Shared memory is full, so the sender's epilogue borrows the mailbox between two messages.
  FAE_DEVICE StoreStage<4>& store_stage() { return store_stage_; }

 private:
  template <class Body>
  static constexpr int kVectors = ceil_div(sizeof(Body), sizeof(uint4));
  template <class Body>
  using Vectors = uint4[kVectors<Body>];

  static FAE_DEVICE NamedBarrier sent() { return {1, 2 * kWarpgroupThreads}; }

  union {
    uint4 body_[kVectors<PackedFragment<kKeys>>][32];
    StoreStage<4> store_stage_;
  };
  float2 factors_[8];  // the lanes of a quad have the same
};

}  // namespace fae::sm90::wide
