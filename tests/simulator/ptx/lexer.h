// Cuts PTX into words, strings and single marks.
#pragma once

#include <cctype>
#include <cstdlib>
#include <string_view>

#include "machine/fault.h"

namespace sim {

class Lexer {
 public:
  explicit Lexer(std::string_view ptx) : ptx_(ptx) { next(); }

  std::string_view peek() const { return token_; }
  bool done() const { return token_.empty(); }
  int line() const { return line_; }

  std::string_view next() {
    std::string_view const taken = token_;
    skip_blanks();
    size_t const start = at_;
    if (here("\"")) {
      at_ = ptx_.find('"', at_ + 1) + 1;
    } else {
      while (at_ < ptx_.size() && (is_in_word(ptx_[at_]) || here("::"))) at_ += here("::") ? 2 : 1;
      if (at_ == start && at_ < ptx_.size()) ++at_;
    }
    token_ = ptx_.substr(start, at_ - start);
    return taken;
  }

  bool take(std::string_view token) {
    if (token_ != token) return false;
    next();
    return true;
  }

  void expect(char const* token) {
    if (take(token)) return;
    SIM_FAIL("PTX line %d has `%s` where the simulator expects `%s`", line_,
             std::string(token_).c_str(), token);
  }

  long long integer() {
    bool const negative = take("-");
    unsigned long long const value = std::strtoull(next().data(), nullptr, 0);
    return negative ? -value : value;
  }

  void skip_line() {
    for (int const line = line_; !done() && line_ == line;) next();
  }

  void skip_past(std::string_view token) {
    while (!done() && next() != token) {
    }
  }

  // Past the brace that closes the next one to open.
  void skip_braces() {
    skip_past("{");
    for (int depth = 1; depth > 0 && !done();) {
      std::string_view const token = next();
      depth += (token == "{") - (token == "}");
    }
  }

 private:
  static bool is_in_word(char c) {
    return std::isalnum(c) || c == '_' || c == '.' || c == '%' || c == '$';
  }

  bool here(std::string_view mark) const { return ptx_.substr(at_).starts_with(mark); }

  void skip_blanks() {
    while (at_ < ptx_.size()) {
      std::string_view const end = here("//") ? "\n" : here("/*") ? "*/" : "";
      if (end.empty() && ptx_[at_] > ' ') return;
      while (at_ < ptx_.size() && !here(end)) line_ += ptx_[at_++] == '\n';
      if (end == "*/") ++at_;
      if (at_ < ptx_.size()) line_ += ptx_[at_++] == '\n';
    }
  }

  std::string_view ptx_, token_;
  size_t at_ = 0;
  int line_ = 1;
};

}  // namespace sim
