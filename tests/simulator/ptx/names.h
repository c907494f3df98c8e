// What the names and numbers in a kernel's text stand for.
#pragma once

#include <tuple>
#include <unordered_map>

#include "ptx/program.h"

namespace sim {

// The names between a pair of braces.
struct Scope {
  Scope* outer = nullptr;
  std::unordered_map<std::string_view, Reg> registers;
  std::map<std::string_view, int> register_families;  // the bits of each of `%r<100>`
  std::map<std::string_view, Variable> variables;
  std::map<std::string_view, u32> labels;
  std::map<std::string_view, std::vector<std::string_view>> label_lists;

  // Where a label or a list of labels leads; nowhere, if it is neither.
  std::vector<u32> targets(std::string_view name) const;
};

// Gives out a program's register slots.
class Names {
 public:
  explicit Names(Program& program) : program_(program), sink_(new_untyped()) {}

  Reg new_register(int bits);
  Operand number(std::string_view digits, bool negative);
  // Labels and functions may be defined later, so an unknown name is no error yet.
  Operand find(Scope& scope, std::string_view name);

 private:
  Reg new_untyped();
  Operand constant(u32 narrow, u64 wide, bool is_shared_address = false);
  Operand lookup(Scope& scope, std::string_view name);

  Program& program_;
  Reg sink_;
  std::map<std::tuple<u32, u64, bool>, Reg> constants_;
};

}  // namespace sim
