// One kernel, ready to run.
#pragma once

#include <cstdint>
#include <functional>
#include <map>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

namespace sim {

using u8 = uint8_t;
using u16 = uint16_t;
using u32 = uint32_t;
using u64 = uint64_t;
using i16 = int16_t;
using i32 = int32_t;
using i64 = int64_t;

inline constexpr int kLanes = 32;
inline constexpr u32 kAllLanes = ~0u;
inline constexpr u32 kFirstSharedByte = 1024;  // as on Hopper, which reserves the bytes before

enum class Space { generic, global, shared, local, param };

// A place in a warp's registers, counted in slots of 32 lanes by 32 bits; 64-bit values take two.
// Constants are registers too. They are stored in both widths, since they have no type.
struct Reg {
  u32 slot = 0;
  u32 wide_slot = 0;
  int bits = 0;
};

// `a`, `!a`, `a|b`, `{a, b}`, `[a + offset]` or `[a, {x, y}]`.
struct Operand : Reg {
  std::vector<Reg> items;  // those in braces, or the one after the bar
  bool negated = false;
  bool is_address = false;
  i64 offset = 0;
  std::optional<u64> constant;
  Space space = Space::generic;  // of a variable
  std::string_view name;
  std::vector<u32> targets;  // of a label, or of a list of labels

  bool is_vector() const { return bits == 0 && !items.empty(); }
  std::vector<Reg> elements() const { return is_vector() ? items : std::vector<Reg>{*this}; }
};

class Warp;
using Action = std::function<void(Warp&)>;

// Which lanes must be at an instruction before any may run it.
enum class Meeting { none, members, warp };

// What an instruction may do with the accumulators of a wgmma that still runs.
enum class Accumulators { nothing, rename, chain };

struct Instruction {
  Action action;
  std::optional<Reg> guard;
  bool guard_negated = false;
  Meeting meeting = Meeting::none;
  Reg members;
  bool meets_anywhere = false;  // with lanes at other instructions of its kind
  Accumulators accumulators = Accumulators::nothing;
  std::vector<u32> slots;  // of every operand, the result first

  std::string_view text;
  int ptx_line = 0;
  int source = -1;  // in Program::sources
};

struct SourceLine {
  int file, line, inlined_at;
};

struct Constant {
  Reg reg;
  u32 narrow;
  u64 wide;
  bool is_shared_address;  // these differ between the blocks of a cluster
};

struct Variable {
  Space space;
  u64 address;
  size_t bytes;
};

// A device function. Its parameters lie in local memory, so it cannot be recursive.
struct Function {
  std::optional<u32> start;
  std::vector<Variable> results, parameters;
  Reg return_address;
};

struct Program {
  std::string name;
  std::vector<Instruction> code;
  u32 start = 0;
  u32 slots = 0;
  std::vector<Constant> constants;
  std::map<std::string_view, Reg> special_registers;
  std::map<std::string_view, Function> functions;
  std::vector<Variable> parameters;  // the launch copies its arguments to these addresses
  u32 local_bytes = 0;
  u32 static_shared_bytes = 0;
  u32 dynamic_shared_start = 0;
  int max_threads = 1024;
  int min_blocks_per_sm = 0;
  int required_cluster_blocks = 0;
  std::vector<SourceLine> sources;
  std::map<int, std::string_view> files;

  // An instruction's PTX and the lines that it came from, for messages.
  std::string describe(u32 pc) const;
};

// The PTX of one object file, with the variables that its kernels share.
struct Module {
  std::string_view ptx;
  std::map<std::string_view, Variable> variables;
};

void parse_kernel(Module& module, std::string_view name, Program& program);

}  // namespace sim
