// The order in which key tiles write dQ.
//
// The backward pass is parallel over key tiles, so a tile of dQ is the sum of one term from each
// key tile that its queries see. Those key tiles are its writers, and they add their terms to the
// fp32 dq_acc. Where their order matters, they keep it with a semaphore in global memory, as
// FlashAttention 3 does in deterministic mode: each writer that is awaited adds one to it.
//
// In deterministic mode the writers of a tile take turns, which is slow if there are many of them
// and few tiles. dq_acc then has several partials. Key tiles go to them in rotation, each partial
// has its own semaphores, and backward_postprocess sums them in a fixed order.
//
// Only this file knows who writes a tile of dQ and in what order. The kernels ask it, and derive
// neither from the mask, because a writer that waits for a wrong count hangs.
#pragma once

#include "common/problem/mask.h"

namespace fae {

enum class DqOrder {
  atomic,         // no writer waits, and there are no semaphores
  first_stores,   // the others wait for the first writer, and then add in any order
  deterministic,  // each writer waits for all earlier ones
};

// What the plan has chosen for a call. BackwardParams explains the two flags.
struct DqPolicy {
  DqOrder order;
  bool first_writer_stores;
  bool last_writer_finishes;
  int parts_log2;  // of the partials of dq_acc; 0 if either flag is set
};

// A key tile's place among the writers of one dQ tile.
struct DqRank {
  int rank;  // how many writers come before it
  bool is_first;
  bool is_last;
};

// The ranks within one sequence. Writers rank in the order of their work tiles, which CTAs fetch in
// that order too. So a writer waits only for work that has started, and cannot deadlock.
//
// A mask is a band: a query tile sees consecutive key tiles, and neither end of that range falls
// from one query tile to the next. The ranks therefore follow by arithmetic.
class DqRanks {
 public:
  FAE_PORTABLE DqRanks(Mask const& mask, int tile_q, int tile_kv)
      : mask_(mask), tile_q_(tile_q), tile_kv_(tile_kv) {}

  // For a key tile that is a writer of this query tile. Of the writers before it, `rank / parts`
  // add to the same partial of dq_acc.
  FAE_PORTABLE DqRank at(int q_tile, int kv_tile) const {
    return {.rank = kv_tile - mask_.key_tiles(q_tile * tile_q_, tile_q_, tile_kv_).visible.begin,
            .is_first = q_tile >= first_from(kv_tile),
            .is_last = q_tile < last_below(kv_tile)};
  }

 private:
  friend class DqWriters;

  // A key tile is the first writer of the query tiles that lie beyond those of the key tile before,
  // and the last writer of those that lie before those of the next.
  FAE_PORTABLE int first_from(int kv_tile) const {
    return kv_tile > 0 ? q_tiles_of(kv_tile - 1).end : 0;
  }
  FAE_PORTABLE int last_below(int kv_tile) const {
    bool const has_next = (kv_tile + 1) * tile_kv_ < mask_.key_count();
    return has_next ? q_tiles_of(kv_tile + 1).begin : kMaxRows;
  }

  FAE_PORTABLE Range q_tiles_of(int kv_tile) const {
    return mask_.query_tiles(kv_tile * tile_kv_, tile_kv_, tile_q_).visible;
  }

  Mask mask_;
  int tile_q_;
  int tile_kv_;
};

// What one key tile does at each of its dQ tiles under a DqPolicy. It holds DqRank::is_first and
// is_last for all of them in two integers, so that a step of the sm90 kernels, which have neither
// registers nor time to spare, pays one comparison for each.
class DqWriters {
 public:
  // The key tile only adds to dq_acc, unless these are called for the flags of the policy.
  FAE_PORTABLE void store_where_first(DqRanks const& ranks, int kv_tile) {
    stores_from_ = ranks.first_from(kv_tile);
  }
  FAE_PORTABLE void finish_where_last(DqRanks const& ranks, int kv_tile) {
    finishes_below_ = ranks.last_below(kv_tile);
  }

  // Whether the key tile overwrites dq_acc instead of adding to it, and whether it writes the
  // finished dq. The only writer of a tile may do both, and then never touches dq_acc.
  FAE_PORTABLE bool stores(int q_tile) const { return q_tile >= stores_from_; }
  FAE_PORTABLE bool finishes(int q_tile) const { return q_tile < finishes_below_; }

  // The count that the semaphore must reach before the key tile may write.
  FAE_PORTABLE int writers_to_await(DqPolicy policy, DqRanks const& ranks, int q_tile,
                                    int kv_tile) const {
    if (policy.order == DqOrder::atomic || stores(q_tile)) return 0;
    if (policy.order == DqOrder::first_stores && !finishes(q_tile)) return 1;
    return ranks.at(q_tile, kv_tile).rank >> policy.parts_log2;
  }

  // Whether a later writer may wait for this one, which must then release the semaphore.
  FAE_PORTABLE bool is_awaited(DqPolicy policy, int q_tile) const {
    bool const all_are = policy.order == DqOrder::deterministic || policy.last_writer_finishes;
    return !finishes(q_tile) && (all_are || stores(q_tile));
  }

 private:
  int stores_from_ = kMaxRows;
  int finishes_below_ = 0;
};

// The queries of a sequence that see no key. Their dq is zero, but their tile may have no writer,
// and then neither dq nor dq_acc has been written.
class FullyMaskedRows {
 public:
  FAE_PORTABLE explicit FullyMaskedRows(Mask const& mask) : mask_(mask) {}

  FAE_PORTABLE bool contains(int row) const { return mask_.keys_of(row).empty(); }

  // Whether they all come before every other row, as they do under a band. The postprocess kernels
  // then need not look past the first row that sees a key.
  FAE_PORTABLE bool come_first() const { return true; }

 private:
  Mask mask_;
};

}  // namespace fae
