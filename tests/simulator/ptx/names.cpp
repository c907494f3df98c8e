#include "ptx/names.h"

#include <bit>
#include <cstdlib>

namespace sim {

std::vector<u32> Scope::targets(std::string_view name) const {
  if (labels.contains(name)) return {labels.at(name)};
  if (!label_lists.contains(name)) return outer ? outer->targets(name) : std::vector<u32>{};
  std::vector<u32> all;
  for (std::string_view const label : label_lists.at(name)) all.push_back(targets(label).at(0));
  return all;
}

Reg Names::new_register(int bits) {
  u32 const slot = program_.slots;
  program_.slots += bits > 32 ? 2 : 1;
  return {slot, slot, bits};
}

Reg Names::new_untyped() { return {new_register(32).slot, new_register(64).slot, 64}; }

Operand Names::constant(u32 narrow, u64 wide, bool is_shared_address) {
  auto const [entry, is_new] = constants_.try_emplace({narrow, wide, is_shared_address});
  if (is_new) {
    entry->second = new_untyped();
    program_.constants.push_back({entry->second, narrow, wide, is_shared_address});
  }
  Operand operand{entry->second};
  operand.constant = wide;
  return operand;
}

Operand Names::number(std::string_view digits, bool negative) {
  char const base = digits.size() > 2 && digits[0] == '0' ? digits[1] | 0x20 : 0;
  if (base == 'f' || base == 'd') {
    u64 const bits = std::strtoull(digits.data() + 2, nullptr, 16);
    return constant(base == 'f' ? bits : std::bit_cast<u32>(float(std::bit_cast<double>(bits))),
                    bits);
  }
  if (digits.find('.') != digits.npos) {
    double const value = std::strtod(digits.data(), nullptr) * (negative ? -1 : 1);
    return constant(std::bit_cast<u32>(float(value)), std::bit_cast<u64>(value));
  }
  u64 const value = std::strtoull(digits.data(), nullptr, 0) * (negative ? -1 : 1);
  return constant(value, value);
}

Operand Names::find(Scope& scope, std::string_view name) {
  Operand operand = lookup(scope, name);
  operand.name = name;
  return operand;
}

Operand Names::lookup(Scope& innermost, std::string_view name) {
  if (name == "_") return {sink_};
  if (name == "WARP_SZ") return constant(kLanes, kLanes);
  std::string_view const family = name.substr(0, name.find_last_not_of("0123456789") + 1);
  for (Scope* scope = &innermost; scope; scope = scope->outer) {
    if (auto const found = scope->registers.find(name); found != scope->registers.end()) {
      return {found->second};
    }
    if (family != name && scope->register_families.contains(family)) {
      return {scope->registers[name] = new_register(scope->register_families[family])};
    }
    if (scope->variables.contains(name)) {
      auto const [space, address, bytes] = scope->variables[name];
      Operand operand = constant(address, address, space == Space::shared);
      operand.space = space;
      return operand;
    }
  }
  if (!name.starts_with('%')) return {};
  auto const [entry, is_new] = program_.special_registers.try_emplace(name);
  if (is_new) entry->second = new_untyped();
  return {entry->second};
}

}  // namespace sim
