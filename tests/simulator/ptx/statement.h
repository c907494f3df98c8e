// An instruction as it is written, and the table that gives it a meaning.
#pragma once

#include <initializer_list>
#include <utility>

#include "machine/fault.h"
#include "ptx/program.h"

namespace sim {

struct Type {
  enum Kind { untyped, unsigned_int, signed_int, predicate, ieee, brain, e4m3, e5m2 };
  Kind kind;
  int bits;       // of one element
  int count = 1;  // 2 for f16x2

  bool is_float() const { return kind >= ieee; }
  bool is_signed() const { return kind == signed_int; }
  int bytes() const { return bits * count / 8; }
  bool operator==(Type const&) const = default;
};

inline constexpr Type kF32 = {Type::ieee, 32};

std::optional<Type> type_named(std::string_view name);

// A decoder takes the modifiers that it knows. One that is left makes the instruction unknown.
class Statement {
 public:
  Statement(Program& program, u32 pc, std::string_view opcode);

  Program& program;
  u32 const pc;
  std::string_view name;
  std::vector<Operand> operands;
  Function const* function = nullptr;  // that it stands in, unless that is the kernel

  Instruction& instruction() const { return program.code[pc]; }
  Operand const& operator[](size_t index) const;

  bool take(std::string_view modifier);
  // The index of the first choice that is present, or -1.
  int take_one_of(std::initializer_list<std::string_view> choices);
  std::string_view take_starting_with(std::string_view start);
  Type take_type();
  Space take_space();

  void needs_whole_warp() const { instruction().meeting = Meeting::warp; }
  void needs_members(Reg members) const;

  // Fills in the action. That of an unknown instruction is a fault.
  void decode();

 private:
  std::vector<std::string_view> modifiers_;
};

// A decoder returns no action for a form that it does not know. Then the next of that name is
// tried.
using Decoder = Action (*)(Statement&);

struct Decoders {
  Decoders(std::initializer_list<std::pair<char const*, Decoder>> decoders);
};

}  // namespace sim
