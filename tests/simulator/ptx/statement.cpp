#include "ptx/statement.h"

#include <algorithm>

namespace sim {
namespace {

std::multimap<std::string_view, Decoder>& table() {
  static std::multimap<std::string_view, Decoder> decoders;
  return decoders;
}

// Hints to caches, and orders and scopes: the simulated memory is sequentially consistent.
bool changes_nothing(std::string_view modifier) {
  static constexpr std::string_view kIgnored[] = {
      "sync",    "aligned", "uni",     "weak", "relaxed", "acquire", "release",
      "acq_rel", "cta",     "cluster", "gpu",  "sys",     "ca",      "cg",
      "cs",      "lu",      "cv",      "wb",   "wt",      "nc"};
  return modifier.starts_with("L1::") || modifier.starts_with("L2::") ||
         std::ranges::count(kIgnored, modifier);
}

}  // namespace

Decoders::Decoders(std::initializer_list<std::pair<char const*, Decoder>> decoders) {
  for (auto const& [name, decoder] : decoders) table().emplace(name, decoder);
}

std::optional<Type> type_named(std::string_view name) {
  if (name == "pred") return Type{Type::predicate, 1};
  int const count = name.ends_with("x2") ? 2 : 1;
  if (count == 2) name.remove_suffix(2);
  if (name == "bf16") return Type{Type::brain, 16, count};
  if (name == "e4m3") return Type{Type::e4m3, 8, count};
  if (name == "e5m2") return Type{Type::e5m2, 8, count};
  size_t const kind = name.empty() ? name.npos : std::string_view("busf").find(name[0]);
  if (kind == name.npos) return {};
  constexpr Type::Kind kKinds[] = {Type::untyped, Type::unsigned_int, Type::signed_int, Type::ieee};
  for (int const bits : {8, 16, 32, 64}) {
    if (name.substr(1) == std::to_string(bits)) return Type{kKinds[kind], bits, count};
  }
  return {};
}

Statement::Statement(Program& program, u32 pc, std::string_view opcode)
    : program(program), pc(pc), name(opcode.substr(0, opcode.find('.'))) {
  for (size_t dot = opcode.find('.'); dot != opcode.npos;) {
    size_t const next = opcode.find('.', dot + 1);
    modifiers_.push_back(opcode.substr(dot + 1, next - dot - 1));
    dot = next;
  }
}

Operand const& Statement::operator[](size_t index) const {
  if (index >= operands.size()) SIM_FAIL("too few operands");
  return operands[index];
}

bool Statement::take(std::string_view modifier) {
  auto const found = std::ranges::find(modifiers_, modifier);
  if (found == modifiers_.end()) return false;
  modifiers_.erase(found);
  return true;
}

int Statement::take_one_of(std::initializer_list<std::string_view> choices) {
  for (auto const& choice : choices) {
    if (take(choice)) return &choice - choices.begin();
  }
  return -1;
}

std::string_view Statement::take_starting_with(std::string_view start) {
  for (std::string_view const modifier : modifiers_) {
    if (modifier.starts_with(start) && take(modifier)) return modifier;
  }
  return {};
}

Type Statement::take_type() {
  for (std::string_view const modifier : modifiers_) {
    if (auto const type = type_named(modifier); type && take(modifier)) return *type;
  }
  SIM_FAIL("no known type");
}

Space Statement::take_space() {
  for (std::string_view const modifier : modifiers_) {
    std::string_view const word = modifier.substr(0, modifier.find(':'));
    Space const space = word == "global"                     ? Space::global
                        : word == "shared"                   ? Space::shared
                        : word == "local"                    ? Space::local
                        : word == "param" || word == "const" ? Space::param
                                                             : Space::generic;
    if (space != Space::generic && take(modifier)) return space;
  }
  return Space::generic;
}

void Statement::needs_members(Reg members) const {
  instruction().meeting = Meeting::members;
  instruction().members = members;
}

void Statement::decode() {
  auto const written = modifiers_;
  std::string reason;
  for (auto [entry, end] = table().equal_range(name); entry != end; ++entry) {
    modifiers_ = written;
    try {
      instruction().action = entry->second(*this);
      if (instruction().action && std::ranges::all_of(modifiers_, changes_nothing)) return;
    } catch (Fault const& fault) {
      reason = " (" + fault.message + ")";
    }
  }
  instruction().action = [reason](Warp&) {
    SIM_FAIL("unknown instruction%s: add it in tests/simulator/instructions", reason.c_str());
  };
}

}  // namespace sim
