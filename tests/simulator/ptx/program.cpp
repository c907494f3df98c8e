#include "ptx/program.h"

#include "machine/fault.h"

namespace sim {
namespace {

std::string_view last_folder_and_name(std::string_view path) {
  size_t const name = path.rfind('/');
  if (name == path.npos || name == 0) return path;
  return path.substr(path.rfind('/', name - 1) + 1);
}

std::string shortened(std::string_view ptx) {
  constexpr size_t kLongest = 130;
  std::string words;
  for (char const c : ptx) {
    if (c > ' ' || !words.ends_with(' ')) words += c > ' ' ? c : ' ';
  }
  return words.size() > kLongest ? words.substr(0, kLongest) + "..." : words;
}

}  // namespace

std::string Program::describe(u32 pc) const {
  Instruction const& instruction = code[pc];
  std::string result =
      text("PTX line %d, `%s`", instruction.ptx_line, shortened(instruction.text).c_str());
  char const* joint = "\n      from ";
  for (int at = instruction.source; at >= 0; at = sources[at].inlined_at) {
    auto const file = files.find(sources[at].file);
    if (file == files.end()) continue;
    result += joint + std::string(last_folder_and_name(file->second));
    result += text(":%d", sources[at].line);
    joint = " < ";
  }
  return result;
}

}  // namespace sim
