// What stops a launch.
#pragma once

#include <cstdarg>
#include <cstdio>
#include <string>

namespace sim {

struct Fault {
  std::string message;
};

[[gnu::format(printf, 1, 2)]] inline std::string text(char const* format, ...) {
  char buffer[4096];
  va_list arguments;
  va_start(arguments, format);
  std::vsnprintf(buffer, sizeof(buffer), format, arguments);
  va_end(arguments);
  return buffer;
}

// The scheduler adds the kernel, the block, the warp and the line.
#define SIM_FAIL(...) \
  throw ::sim::Fault { ::sim::text(__VA_ARGS__) }

}  // namespace sim
