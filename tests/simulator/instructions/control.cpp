// Branches, calls and exits, and the two calls that the runtime serves: printf and assert.
#include <cstring>

#include "machine/address.h"
#include "ptx/statement.h"

namespace sim {
namespace {

Action branch(Statement& s) {
  return [target = s[0].targets.at(0)](Warp& warp) { warp.jump(warp.active, target); };
}

Action branch_by_index(Statement& s) {
  s.take("idx");
  return [index = Reg(s[0]), targets = s[1].targets](Warp& warp) {
    for (int const lane : LanesOf{warp.active}) {
      if (warp.get(index, lane) >= targets.size()) SIM_FAIL("a branch index is out of range");
      warp.jump(1u << lane, targets[warp.get(index, lane)]);
    }
  };
}

u64 argument(Warp& warp, int lane, Operand const& parameter) {
  u64 value;
  std::memcpy(&value, warp.local_memory(lane, *parameter.constant, 8), 8);
  return value;
}

void print(Warp& warp, int lane, char const* format, u64 values) {
  for (char const* at = format; *at; ++at) {
    if (*at != '%' || at[1] == '%') {
      std::putchar(*(at += *at == '%'));
      continue;
    }
    std::string const field(at, std::strcspn(at + 1, "diuoxXcspfFeEgGaA") + 2);
    at += field.size() - 1;
    bool const is_float = std::strchr("fFeEgGaA", *at);
    u64 const bytes = is_float || field.find_first_of("lzsp") != field.npos ? 8 : 4;
    values = (values + bytes - 1) / bytes * bytes;
    u64 bits = 0;
    std::memcpy(&bits, warp.local_memory(lane, u32(values), bytes), bytes);
    values += bytes;
    is_float ? std::printf(field.c_str(), std::bit_cast<double>(bits))
             : std::printf(field.c_str(), bits);
  }
  std::fflush(stdout);
}

Action call_runtime(std::string_view name, std::vector<Operand> const& arguments) {
  if (name != "vprintf" && name != "__assertfail") return {};
  return [=](Warp& warp) {
    for (int const lane : LanesOf{warp.active}) {
      auto const words = reinterpret_cast<char const*>(argument(warp, lane, arguments[0]));
      if (name == "__assertfail") SIM_FAIL("an assertion fails in lane %d: %s", lane, words);
      print(warp, lane, words, argument(warp, lane, arguments[1]));
    }
  };
}

void copy_local(Warp& warp, int lane, u64 to, u64 from, size_t bytes) {
  std::memcpy(warp.local_memory(lane, to, bytes), warp.local_memory(lane, from, bytes), bytes);
}

// The return address holds the caller's pc, and above it the place for the result.
Action call(Statement& s) {
  bool const has_result = s[0].constant.has_value();
  auto const found = s.program.functions.find(s[has_result].name);
  if (found == s.program.functions.end()) return {};
  Function const& function = found->second;
  std::vector<Operand> const arguments(s.operands.begin() + has_result + 1, s.operands.end());
  if (!function.start) return call_runtime(found->first, arguments);
  return [=, &function, result = s[0].constant.value_or(0)](Warp& warp) {
    for (int const lane : LanesOf{warp.active}) {
      for (size_t i = 0; i < arguments.size(); ++i) {
        Variable const& parameter = function.parameters[i];
        copy_local(warp, lane, parameter.address, *arguments[i].constant, parameter.bytes);
      }
      warp.set(function.return_address, lane, result << 32 | (warp.pc + 1));
    }
    warp.jump(warp.active, *function.start);
  };
}

Action leave(Statement& s) {
  if (!s.function || s.name == "exit") return [](Warp& warp) { warp.exit(); };
  return [&function = *s.function](Warp& warp) {
    for (int const lane : LanesOf{warp.active}) {
      u64 const caller = warp.get(function.return_address, lane);
      for (Variable const& result : function.results) {
        copy_local(warp, lane, caller >> 32, result.address, result.bytes);
      }
      warp.jump(1u << lane, u32(caller));
    }
  };
}

Action trap(Statement&) {
  return [](Warp&) { SIM_FAIL("the kernel traps"); };
}

Action sleep(Statement& s) {
  s.take_type();
  return [](Warp& warp) { warp.yield(); };
}

Action depend_on_grid(Statement& s) {
  if (s.take("launch_dependents")) return [](Warp&) {};
  s.take("wait");
  return [](Warp& warp) {
    warp.sees = Sees::everything;
    overlap().note_wait();
  };
}

// A warp that wants more registers waits until others have given them back.
Action set_register_count(Statement& s) {
  s.take_one_of({"inc", "dec"});
  s.take_type();
  s.needs_whole_warp();
  return [count = int(s[0].constant.value())](Warp& warp) {
    int const wanted = count - warp.register_count;
    if (wanted > warp.block.spare_registers) return warp.stall();
    warp.block.spare_registers -= wanted;
    warp.register_count = count;
  };
}

Decoders const decoders = {
    {"bra", branch},
    {"brx", branch_by_index},
    {"call", call},
    {"ret", leave},
    {"exit", leave},
    {"trap", trap},
    {"nanosleep", sleep},
    {"griddepcontrol", depend_on_grid},
    {"setmaxnreg", set_register_count},
};

}  // namespace
}  // namespace sim
