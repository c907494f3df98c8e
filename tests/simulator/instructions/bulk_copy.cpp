// cp.async.bulk and cp.reduce.async.bulk: the copies of the Tensor Memory Accelerator.
#include <algorithm>
#include <cstring>

#include "instructions/numbers.h"
#include "machine/address.h"
#include "machine/tensor_map.h"

namespace sim {
namespace {

constexpr auto kProxy = SharedMemory::Proxy::async;
constexpr u32 kChunkBytes = SharedMemory::kChunkBytes;

// A run of shared memory, of which the first `valid_bytes` have a place at the copy's other end.
struct Piece {
  SharedSpan span;
  u64 other_end;
  u32 valid_bytes;
};

struct Transfer {
  std::vector<Piece> pieces;
  Type element = {};
  bool fills_with_nan = false;
};

TensorMap read_map(Warp& warp, u64 address, size_t rank) {
  check_alignment(address, 64);
  TensorMap map;
  std::memcpy(&map, global_pointer(warp, address, sizeof(map), Access::read), sizeof(map));
  if (map.magic != TensorMap::kMagic) SIM_FAIL("there is no tensor map at %#lx", address);
  if (map.rank != rank) SIM_FAIL("%zu coordinates for a tensor map of rank %u", rank, map.rank);
  return map;
}

Transfer box_of(Warp& warp, int lane, Operand const& tensor, u32 offset, Access access) {
  TensorMap const map =
      read_map(warp, Address(tensor, Space::generic).value(warp, lane), tensor.items.size());
  check_alignment(offset, 128);
  i64 corner[TensorMap::kMaxRank];
  u32 rows = 1;
  for (u32 axis = 0; axis < map.rank; ++axis) {
    corner[axis] = i32(warp.get(tensor.items[axis], lane));
    if (access == Access::write && corner[axis] < 0) SIM_FAIL("a store at a negative coordinate");
    if (axis > 0) rows *= map.box[axis];
  }
  i64 const size = map.element.bytes(), row_end = (i64(map.last_index[0]) + 1) * size;
  check_alignment(corner[0] * size, kChunkBytes);
  if (map.swizzle_bytes > kChunkBytes && map.box[0] * size != map.swizzle_bytes) {
    SIM_FAIL("a box that is narrower than its swizzle is not simulated");
  }

  Transfer transfer = {{}, map.element, map.fills_with_nan};
  for (u32 row = 0; row < rows; ++row) {
    u64 start = map.base;
    bool is_inside = true;
    for (u32 axis = 1, rest = row; axis < map.rank; rest /= map.box[axis++]) {
      i64 const index = corner[axis] + rest % map.box[axis];
      is_inside &= 0 <= index && index <= map.last_index[axis];
      start += index * map.stride_bytes[axis];
    }
    for (i64 at = corner[0] * size; at < (corner[0] + map.box[0]) * size; at += kChunkBytes) {
      u32 const valid = is_inside && at >= 0 ? std::clamp<i64>(row_end - at, 0, kChunkBytes) : 0;
      SharedSpan const span = {swizzled(offset, map.swizzle_bytes), kChunkBytes};
      transfer.pieces.push_back({span, start + at, valid});
      offset += kChunkBytes;
    }
  }
  return transfer;
}

Transfer run_of(u32 offset, u64 other_end, u32 bytes) {
  check_alignment(other_end, kChunkBytes);
  if (bytes % kChunkBytes) SIM_FAIL("a bulk copy of %u bytes, which is no multiple of 16", bytes);
  return {{{{offset, bytes}, other_end, bytes}}};
}

// `source(piece)` gives the piece's valid bytes.
template <class Source>
void deliver(Warp& warp, Block& to, u32 barrier, Transfer const& transfer, Source source) {
  std::vector<SharedSpan> spans;
  i64 bytes = 0;
  for (Piece const& piece : transfer.pieces) {
    u8* const target = to.shared.start_write(piece.span.offset, piece.span.bytes, warp.pc, kProxy);
    std::memset(target, transfer.fills_with_nan ? 0xFF : 0, piece.span.bytes);
    if (piece.valid_bytes) std::memcpy(target, source(piece), piece.valid_bytes);
    spans.push_back(piece.span);
    bytes += piece.span.bytes;
  }
  to.mbarrier(barrier);  // it must be ready by now
  warp.block.grid.later(warp, [&to, barrier, spans, bytes] {
    to.mbarrier(barrier).when_seen([&to, spans] {
      for (SharedSpan const span : spans) to.shared.finish_write(span.offset, span.bytes, kProxy);
    });
    to.mbarrier(barrier).expect_bytes(-bytes);
  });
}

Action copy_to_shared(Statement& s, bool is_tensor, Space source_space) {
  s.take("mbarrier::complete_tx::bytes");
  size_t const barrier_index = is_tensor ? 2 : 3;
  Address const to(s[0], Space::shared), from(s[1], source_space);
  Address const barrier(s[barrier_index], Space::shared);
  std::optional<Reg> blocks;
  if (s.take("multicast::cluster")) blocks = s[barrier_index + 1];
  return [=, tensor = s[1], bytes = Reg(s[2])](Warp& warp) {
    auto const source = [&](Piece const& piece) -> u8 const* {
      if (source_space == Space::global) {
        return global_pointer(warp, piece.other_end, piece.valid_bytes, Access::read);
      }
      return warp.block.shared.read(Block::offset_of(piece.other_end), piece.valid_bytes);
    };
    for (int const lane : LanesOf{warp.active}) {
      u32 const target = to.shared(warp, lane, kChunkBytes), offset = Block::offset_of(target);
      u32 const signal = barrier.shared(warp, lane, 8);
      if ((signal ^ target) >> Block::kRankShift) SIM_FAIL("the mbarrier is in another block");
      Transfer const transfer = is_tensor
                                    ? box_of(warp, lane, tensor, offset, Access::read)
                                    : run_of(offset, from.value(warp, lane), warp.get(bytes, lane));
      u32 const own = 1u << (target >> Block::kRankShift & 31);
      for (u32 const rank : LanesOf{blocks ? u16(warp.get(*blocks, lane)) : own}) {
        Block& block = warp.block.owner_of(rank << Block::kRankShift);
        deliver(warp, block, Block::offset_of(signal), transfer, source);
      }
    }
  };
}

void reduce_into(u8* to, u8 const* from, u32 bytes, Type type, Reduction const& reduce) {
  for (u32 at = 0; at < bytes; at += type.bytes()) {
    u64 old = 0, value = 0;
    std::memcpy(&old, to + at, type.bytes());
    std::memcpy(&value, from + at, type.bytes());
    u64 const result = reduce(old, value);
    std::memcpy(to + at, &result, type.bytes());
  }
}

// Global memory changes as late as it may: at the wait without `.read`, or when the warp exits.
void send(Warp& warp, int lane, Transfer const& transfer, Reduction const& reduce) {
  std::vector<SharedSpan> spans;
  std::vector<u8> data;
  for (auto const& [span, other_end, valid_bytes] : transfer.pieces) {
    u8 const* const source = warp.block.shared.start_read(span.offset, span.bytes, warp.pc);
    if (valid_bytes) global_pointer(warp, other_end, valid_bytes, Access::write);
    data.insert(data.end(), source, source + valid_bytes);
    spans.push_back(span);
  }
  warp.bulk_reads[lane].add(std::move(spans));
  warp.bulk_writes[lane].add([=] {
    u8 const* from = data.data();
    for (Piece const& piece : transfer.pieces) {
      u8* const to = reinterpret_cast<u8*>(piece.other_end);
      if (reduce) reduce_into(to, from, piece.valid_bytes, transfer.element, reduce);
      if (!reduce) std::copy_n(from, piece.valid_bytes, to);
      from += piece.valid_bytes;
    }
  });
}

Action copy_to_global(Statement& s, bool is_tensor) {
  s.take("bulk_group");
  bool const reduces = s.take("reduce");
  int const operation = reduces ? take_reduction(s) : -1;
  Type const element = reduces && !is_tensor ? s.take_type() : Type{};
  Address const to(s[0], Space::global), from(s[1], Space::shared);
  return [=, tensor = s[0], bytes = is_tensor ? Reg() : Reg(s[2])](Warp& warp) {
    for (int const lane : LanesOf{warp.active}) {
      u32 const offset = from.own_offset(warp, lane, kChunkBytes);
      Transfer transfer = is_tensor ? box_of(warp, lane, tensor, offset, Access::write)
                                    : run_of(offset, to.value(warp, lane), warp.get(bytes, lane));
      if (!is_tensor) transfer.element = element;
      send(warp, lane, transfer, reduces ? reduction(operation, transfer.element) : Reduction());
    }
  };
}

void commit(Warp& warp) {
  for (int const lane : LanesOf{warp.active}) {
    warp.bulk_reads[lane].commit();
    warp.bulk_writes[lane].commit();
  }
}

Action wait(Statement& s) {
  return [only_reads = s.take("read"), later = s[0].constant.value()](Warp& warp) {
    for (int const lane : LanesOf{warp.active}) {
      warp.bulk_reads[lane].finish_groups(later, [&](std::vector<SharedSpan> const& spans) {
        for (SharedSpan const span : spans) warp.block.shared.finish_read(span.offset, span.bytes);
      });
      if (only_reads) continue;
      warp.bulk_writes[lane].finish_groups(later, [&](std::function<void()> const& write) {
        write();
        warp.block.grid.note_progress();
      });
    }
  };
}

// Nothing is moved, but a run must be one that could be copied.
Action prefetch(Statement& s, bool is_tensor) {
  if (is_tensor) return [](Warp&) {};
  return [from = Address(s[0], Space::global), bytes = Reg(s[1])](Warp& warp) {
    for (int const lane : LanesOf{warp.active}) {
      check_alignment(from.value(warp, lane) | warp.get(bytes, lane), kChunkBytes);
      global_pointer(warp, from.value(warp, lane), warp.get(bytes, lane), Access::read);
    }
  };
}

Action bulk_copy(Statement& s) {
  if (!s.take("async") || !s.take("bulk")) return {};
  if (s.take("commit_group")) return commit;
  if (s.take("wait_group")) return wait(s);
  bool const is_tensor = s.take("tensor");
  s.take_one_of({"1d", "2d", "3d", "4d", "5d"});
  s.take("tile");
  Space const to = s.take_space(), from = s.take_space();
  if (s.take("prefetch") && s.take("L2")) return prefetch(s, is_tensor);
  return to == Space::shared ? copy_to_shared(s, is_tensor, from) : copy_to_global(s, is_tensor);
}

Decoders const decoders = {{"cp", bulk_copy}};

}  // namespace
}  // namespace sim
