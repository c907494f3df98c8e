// The schedule of the backward pass for head sizes over 256.
//
// At these sizes the dK and dV of only 64 keys would fill an SM's registers, so the five products
// cannot share one main loop. P and dS pass through global memory instead, where they cost little:
// a score's 4 bytes stand for up to 5120 FLOP. To keep that buffer bounded, the scores are divided
// into rounds. A round has two phases, with ' for transposed:
//
//   phase       a work tile is             and computes
//   scores      128 keys x 128 queries     P' and dS' from S' = K Q' and dP' = V dO', into a slot
//   gradients   128 rows x 256 columns     the round's part of dV = P' dO, dK = dS' Q or dQ = dS K
//
// A round is a rectangle of scores, for as many heads and sequences as the slots can hold. A causal
// head with rounds of at most 2 x 4 tiles, for example, takes these:
//
//                  KV tile  0 1 2 3 4 5
//   query tiles 0 and 1     A A
//               2 and 3     B B B B
//               4 and 5     C C C D D D
//
// The rounds of a varlen batch depend on its lengths, so each CTA works them out for itself. One
// work tile of a round adds to any tile of a gradient, so the result is always deterministic.
#pragma once

#include "common/problem/mask.h"
#include "common/schedule/tile_scheduler.h"

namespace fae::wide_backward {

inline constexpr int kTileRows = 128;  // of every work tile, and the queries of a tile of scores
inline constexpr int kGradientCols = 256;
inline constexpr int kMaxTerms = 64;  // tiles of scores that a round sums for a tile of a gradient

// How large a round may be. `slots` is at least q_tiles * kv_tiles, or holds the whole call.
struct RoundLimits {
  int q_tiles;  // both at most kMaxTerms
  int kv_tiles;
  int slots;
};

struct ScoreTile {
  Sequence sequence;
  int head, kv_head;
  int q_tile, kv_tile;
  int slot;  // holds its P' and dS'
};

enum class Gradient { dq, dk, dv };

// Its terms are the round's tiles of scores that have its rows: along the keys for dQ, and along
// the queries and the heads of a GQA group for dK and dV.
struct GradientTile {
  Gradient of;
  int first_col;
  int terms;
  ScoreTile first_term;
  int q_tiles, kv_tiles;  // of the round

  FAE_PORTABLE ScoreTile term(int nth) const {
    ScoreTile tile = first_term;
    if (of == Gradient::dq) {
      tile.kv_tile += nth;
      tile.slot += nth * q_tiles;
    } else {
      int const member = floor_div(nth, q_tiles);
      int const row = nth - member * q_tiles;
      tile.head += member;
      tile.q_tile += row;
      tile.slot += member * kv_tiles * q_tiles + row;
    }
    return tile;
  }
};

// The axes, from the outermost in the order of the slots to the innermost.
struct Round {
  Range sequences;  // of a varlen batch, by their places in the WorkQueue
  Range kv_heads;
  Range members;  // the query heads of each GQA group
  Range kv_tiles;
  Range q_tiles;

  FAE_PORTABLE int groups() const { return sequences.size() * kv_heads.size(); }
  FAE_PORTABLE int slots_per_head() const { return kv_tiles.size() * q_tiles.size(); }
  FAE_PORTABLE int slots() const { return groups() * members.size() * slots_per_head(); }
};

class Rounds {
 public:
  FAE_PORTABLE Rounds(BatchLayout const& layout, Window const& window, Schedule const& schedule,
                      RoundLimits const& limits, int head_dim, int head_dim_v)
      : layout_(layout),
        window_(window),
        schedule_(schedule),
        limits_(limits),
        qk_parts_(ceil_div(head_dim, kGradientCols)),
        v_parts_(ceil_div(head_dim_v, kGradientCols)) {}

  // Calls `visit(round)` for each round, in order.
  template <class Visit>
  FAE_PORTABLE void for_each(Visit visit) const {
    if (schedule_.varlen && !schedule_.queue->extents_are_valid) return;
    for (int first = 0; first < layout_.batch;) {
      Round const whole = gather_sequences(first);
      first = whole.sequences.end;
      for_each_part(whole.q_tiles, limits_.q_tiles, [&](Range q_tiles) {
        for_each_part(kv_tiles_seen(whole, q_tiles), limits_.kv_tiles, [&](Range kv_tiles) {
          divide_heads({whole.sequences, whole.kv_heads, whole.members, kv_tiles, q_tiles}, visit);
        });
      });
    }
  }

  // The work tiles of the first phase are numbered by their slots. A tile may lie outside its
  // sequence, or be hidden by a mask.
  FAE_PORTABLE ScoreTile score_tile(Round const& round, int slot) const {
    int digits = slot;
    int const q_tile = round.q_tiles.begin + take_digit(digits, round.q_tiles.size());
    int const kv_tile = round.kv_tiles.begin + take_digit(digits, round.kv_tiles.size());
    int const member = round.members.begin + take_digit(digits, round.members.size());
    int const kv_head = round.kv_heads.begin + take_digit(digits, round.kv_heads.size());
    return {.sequence = sequence_at(round.sequences.begin + digits),
            .head = kv_head * layout_.group + member,
            .kv_head = kv_head,
            .q_tile = q_tile,
            .kv_tile = kv_tile,
            .slot = slot};
  }

  FAE_PORTABLE int gradient_tiles(Round const& round) const {
    return dq_tiles(round) + dkv_tiles(round);
  }

  // The work tiles with more terms come first, which balances the load.
  FAE_PORTABLE GradientTile gradient_tile(Round const& round, int index) const {
    bool const dq_is_first = dq_terms(round) >= dkv_terms(round);
    int const early_tiles = dq_is_first ? dq_tiles(round) : dkv_tiles(round);
    bool const is_early = index < early_tiles;
    int const nth = is_early ? index : index - early_tiles;
    return is_early == dq_is_first ? dq_tile(round, nth) : dkv_tile(round, nth);
  }

 private:
  FAE_PORTABLE Sequence sequence_at(int place) const {
    if (schedule_.varlen) return schedule_.queued()[place].sequence;
    return {place, {0, layout_.q.rows}, {0, layout_.k.rows}};
  }

  // All the scores of the sequences from `first` on, of which it takes as many as fit the slots
  // with one query head for each KV head, and at least one. The queue has sorted them by length,
  // so few slots go to waste.
  FAE_PORTABLE Round gather_sequences(int first) const {
    Round whole = {{first, first}, {0, layout_.k.heads}, {0, layout_.group}, {0, 0}, {0, 0}};
    while (whole.sequences.end < layout_.batch) {
      Round more = whole;
      Sequence const next = sequence_at(more.sequences.end++);
      more.kv_tiles.end = max(more.kv_tiles.end, ceil_div(next.k.len, kTileRows));
      more.q_tiles.end = max(more.q_tiles.end, ceil_div(next.q.len, kTileRows));
      // A product in float cannot overflow, and is exact wherever it comes near the limit.
      float const slots =
          float(more.sequences.size()) * layout_.k.heads * more.kv_tiles.end * more.q_tiles.end;
      if (slots > limits_.slots && !whole.sequences.empty()) break;
      whole = more;
    }
    return whole;
  }

  // Only a sequence that is alone can be long enough for its window to matter.
  FAE_PORTABLE Range kv_tiles_seen(Round const& whole, Range q_tiles) const {
    if (whole.sequences.size() > 1) return whole.kv_tiles;
    return Mask(window_, sequence_at(whole.sequences.begin))
        .key_tiles(q_tiles.begin * kTileRows, q_tiles.size() * kTileRows, kTileRows)
        .visible;
  }

  // KV heads fill a round before the members of their groups do, since they add work tiles of dK
  // and dV where members would only make them longer.
  template <class Visit>
  FAE_PORTABLE void divide_heads(Round const& all, Visit visit) const {
    int const heads = floor_div(limits_.slots, all.sequences.size() * all.slots_per_head());
    int const most_members = floor_div(kMaxTerms, all.q_tiles.size());
    for_each_part(all.kv_heads, heads, [&](Range kv_heads) {
      int const members = min(floor_div(heads, kv_heads.size()), most_members);
      for_each_part(all.members, members, [&](Range part) {
        visit(Round{all.sequences, kv_heads, part, all.kv_tiles, all.q_tiles});
      });
    });
  }

  static FAE_PORTABLE int dq_terms(Round const& round) { return round.kv_tiles.size(); }
  static FAE_PORTABLE int dkv_terms(Round const& round) {
    return round.members.size() * round.q_tiles.size();
  }
  FAE_PORTABLE int dq_tiles(Round const& round) const {
    return round.groups() * round.members.size() * round.q_tiles.size() * qk_parts_;
  }
  FAE_PORTABLE int dkv_tiles(Round const& round) const {
    return round.groups() * round.kv_tiles.size() * (qk_parts_ + v_parts_);
  }

  // In these two, neighbours read the same slots, and then the same head, which L2 serves. Late
  // queries and early keys come first, since they have the most to do under a causal mask.
  FAE_PORTABLE GradientTile dq_tile(Round const& round, int digits) const {
    int const part = take_digit(digits, qk_parts_);
    int const row = round.q_tiles.size() - 1 - take_digit(digits, round.q_tiles.size());
    return {.of = Gradient::dq,
            .first_col = part * kGradientCols,
            .terms = dq_terms(round),
            .first_term = score_tile(round, digits * round.slots_per_head() + row),
            .q_tiles = round.q_tiles.size(),
            .kv_tiles = round.kv_tiles.size()};
  }

  FAE_PORTABLE GradientTile dkv_tile(Round const& round, int digits) const {
    int const part = take_digit(digits, qk_parts_ + v_parts_);
    int const row = take_digit(digits, round.kv_tiles.size());
    int const group_slot = digits * round.members.size() * round.slots_per_head();
    bool const is_dk = part < qk_parts_;
    return {.of = is_dk ? Gradient::dk : Gradient::dv,
            .first_col = (is_dk ? part : part - qk_parts_) * kGradientCols,
            .terms = dkv_terms(round),
            .first_term = score_tile(round, group_slot + row * round.q_tiles.size()),
            .q_tiles = round.q_tiles.size(),
            .kv_tiles = round.kv_tiles.size()};
  }

  // Cuts a range into the fewest parts of at most `most`, and of about equal size.
  template <class Visit>
  static FAE_PORTABLE void for_each_part(Range range, int most, Visit visit) {
    if (range.empty()) return;
    int const size = ceil_div(range.size(), ceil_div(range.size(), most));
    for (int begin = range.begin; begin < range.end; begin += size) {
      visit(Range{begin, min(begin + size, range.end)});
    }
  }

  static FAE_PORTABLE int take_digit(int& number, int base) {
    int const all = number;
    number = floor_div(all, base);
    return all - number * base;
  }

  BatchLayout const& layout_;
  Window const& window_;
  Schedule const& schedule_;
  RoundLimits const& limits_;
  int qk_parts_;  // work tiles across the columns of dq, and of dk
  int v_parts_;
};

}  // namespace fae::wide_backward
