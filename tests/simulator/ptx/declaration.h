// A variable or a parameter as PTX declares it.
#pragma once

#include "ptx/lexer.h"
#include "ptx/statement.h"

namespace sim {

struct Declaration {
  std::string_view name;
  size_t alignment = 1;
  size_t bytes = 0;  // 0 for dynamic shared memory
  std::vector<u8> initial;

  // From after the state space: `.align 8 .b8 name[4] = {1, 2}`.
  explicit Declaration(Lexer& lexer) {
    size_t element_bytes = 1;
    while (lexer.peek().starts_with('.')) {
      std::string_view const word = lexer.next().substr(1);
      if (word == "align") alignment = lexer.integer();
      if (auto const type = type_named(word)) element_bytes = type->bytes();
    }
    alignment = std::max(alignment, element_bytes);
    name = lexer.next();
    bytes = element_bytes;
    while (lexer.take("[")) {
      bytes *= lexer.peek() == "]" ? 0 : lexer.integer();
      lexer.expect("]");
    }
    if (lexer.take("=")) read_values(lexer, element_bytes);
  }

 private:
  void read_values(Lexer& lexer, size_t element_bytes) {
    while (lexer.peek() != ";") {
      if (lexer.take("{") || lexer.take("}") || lexer.take(",")) continue;
      bool const is_float = lexer.peek().starts_with("0f") || lexer.peek().starts_with("0d");
      if (lexer.peek() != "-" && !std::isdigit(lexer.peek()[0])) {
        SIM_FAIL("PTX line %d sets a variable to an address, which is not simulated", lexer.line());
      }
      u64 const value = is_float ? std::strtoull(lexer.next().data() + 2, 0, 16) : lexer.integer();
      for (size_t byte = 0; byte < element_bytes; ++byte) initial.push_back(value >> 8 * byte);
    }
  }
};

}  // namespace sim
