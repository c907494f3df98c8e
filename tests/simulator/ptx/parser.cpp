// Reads one kernel, and the device functions beside it, from a module's PTX.
#include <algorithm>
#include <array>
#include <deque>

#include "machine/global_memory.h"
#include "ptx/declaration.h"
#include "ptx/names.h"

namespace sim {
namespace {

u32 round_up(u32 value, u32 unit) { return (value + unit - 1) / unit * unit; }

class Parser {
 public:
  Parser(Module& module, Program& program)
      : module_(module), program_(program), lexer_(module.ptx), names_(program) {}

  void parse(std::string_view kernel) {
    while (!lexer_.done()) {
      std::string_view const word = lexer_.next();
      if (word == ".entry") lexer_.take(kernel) ? read_kernel() : lexer_.skip_braces();
      if (word == ".func") read_function();
      if (word == ".section") lexer_.skip_braces();
      if (word == ".file") read_file_name();
      if (word == ".global" || word == ".const" || word == ".shared") read_variable(word);
    }
    if (statements_.empty()) SIM_FAIL("the PTX does not hold this kernel");
    place_dynamic_shared_memory();
    for (auto& [statement, scope] : statements_) finish(statement, *scope);
  }

 private:
  // Until the static variables are all placed, this stands for the address of the dynamic ones.
  static constexpr u32 kDynamicShared = 0xdead00;

  void read_file_name() {
    int const index = lexer_.integer();
    std::string_view const quoted = lexer_.next();
    program_.files[index] = quoted.substr(1, quoted.size() - 2);
  }

  Variable read_variable(std::string_view space) {
    Declaration const declared(lexer_);
    return scope_->variables[declared.name] = place(space, declared);
  }

  Variable place(std::string_view space, Declaration const& declared) {
    auto const append = [&](u32& used) {
      used = round_up(used, declared.alignment) + declared.bytes;
      return used - declared.bytes;
    };
    if (space == ".local") return {Space::local, append(program_.local_bytes), declared.bytes};
    if (space == ".shared" && declared.bytes == 0) {
      dynamic_alignment_ = std::max(dynamic_alignment_, declared.alignment);
      return {Space::shared, kDynamicShared, 0};
    }
    if (space == ".shared") {
      u32 const offset = append(program_.static_shared_bytes);
      return {Space::shared, kFirstSharedByte + offset, declared.bytes};
    }
    auto const [entry, is_new] = module_.variables.try_emplace(declared.name);
    if (is_new) {
      bool const is_global = space == ".global";
      u8* const memory = global_memory().allocate(declared.bytes, /*is_constant=*/!is_global);
      std::fill_n(memory, declared.bytes, 0);
      std::ranges::copy(declared.initial, memory);
      entry->second = {is_global ? Space::global : Space::param, u64(memory), declared.bytes};
    }
    return entry->second;
  }

  void place_dynamic_shared_memory() {
    u32 const start = kFirstSharedByte + round_up(program_.static_shared_bytes, dynamic_alignment_);
    program_.dynamic_shared_start = start;
    for (Constant& constant : program_.constants) {
      if (constant.is_shared_address && constant.wide == kDynamicShared) {
        constant.wide = constant.narrow = start;
      }
    }
  }

  std::vector<Variable> read_parameters(std::string_view space) {
    std::vector<Variable> parameters;
    if (!lexer_.take("(")) return parameters;
    while (!lexer_.take(")")) {
      lexer_.expect(".param");
      parameters.push_back(read_variable(space));
      lexer_.take(",");
    }
    return parameters;
  }

  void read_kernel() {
    open_scope();
    program_.parameters = read_parameters(".param");
    while (lexer_.peek() != "{") {
      std::string_view const word = lexer_.next();
      if (word == ".maxntid" || word == ".reqntid") program_.max_threads = read_volume();
      if (word == ".minnctapersm") program_.min_blocks_per_sm = lexer_.integer();
      if (word == ".reqnctapercluster") program_.required_cluster_blocks = read_volume();
    }
    program_.start = program_.code.size();
    read_body(nullptr);
    scope_ = scope_->outer;
  }

  int read_volume() {
    int volume = lexer_.integer();
    while (lexer_.take(",")) volume *= lexer_.integer();
    return volume;
  }

  void read_function() {
    open_scope();
    auto const results = read_parameters(".local");
    Function& function = program_.functions[lexer_.next()];
    function = {{}, results, read_parameters(".local"), names_.new_register(64)};
    lexer_.take(".noreturn");
    if (!lexer_.take(";")) {
      function.start = program_.code.size();
      read_body(&function);
    }
    scope_ = scope_->outer;
  }

  void open_scope() { scope_ = &scopes_.emplace_back(Scope{.outer = scope_}); }

  void read_body(Function const* function) {
    Scope const* const outside = scope_;
    do {
      if (lexer_.done()) lexer_.expect("}");
      int const line = lexer_.line();
      std::string_view const word = lexer_.next();
      if (word == "{") {
        open_scope();
      } else if (word == "}") {
        scope_ = scope_->outer;
      } else if (word.starts_with('.')) {
        read_directive(word);
      } else if (lexer_.take(":")) {
        read_label(word);
      } else if (word != ";") {
        read_instruction(word, line).function = function;
      }
    } while (scope_ != outside);
    add_statement("ret", lexer_.line()).function = function;
  }

  void read_directive(std::string_view word) {
    if (word == ".loc") return read_source_line();
    if (word.starts_with(".reg")) read_registers(word.size() > 4 ? word.substr(4) : lexer_.next());
    if (word == ".local" || word == ".param") read_variable(".local");
    if (word == ".shared") read_variable(word);
    lexer_.skip_past(";");
  }

  // `.loc 1 20 3, function_name name, inlined_at 2 40 5`
  void read_source_line() {
    auto const place = [&] { return Place{lexer_.integer(), lexer_.integer(), lexer_.integer()}; };
    Place const here = place();
    int caller = -1;
    if (lexer_.take(",")) {
      lexer_.skip_past("inlined_at");
      caller = latest_source_at_.try_emplace(place(), -1).first->second;
    }
    latest_source_at_[here] = program_.sources.size();
    program_.sources.push_back({int(here[0]), int(here[1]), caller});
  }

  void read_registers(std::string_view type) {
    int const bits = std::max(1, type_named(type.substr(1)).value_or(Type{{}, 64}).bytes() * 8);
    do {
      std::string_view const name = lexer_.next();
      if (lexer_.take("<")) {
        scope_->register_families[name] = bits;
        lexer_.skip_past(">");
      } else {
        scope_->registers[name] = names_.new_register(bits);
      }
    } while (lexer_.take(","));
  }

  void read_label(std::string_view name) {
    if (lexer_.take(".branchtargets")) {
      do scope_->label_lists[name].push_back(lexer_.next());
      while (lexer_.take(","));
    } else {
      scope_->labels[name] = program_.code.size();
    }
  }

  Statement& add_statement(std::string_view opcode, int line) {
    u32 const pc = program_.code.size();
    program_.code.push_back(
        {.text = opcode, .ptx_line = line, .source = int(program_.sources.size()) - 1});
    return statements_.emplace_back(Statement(program_, pc, opcode), scope_).first;
  }

  Statement& read_instruction(std::string_view first, int line) {
    std::optional<Operand> const guard = first == "@" ? std::optional(read_value()) : std::nullopt;
    Statement& statement = add_statement(guard ? lexer_.next() : first, line);
    while (lexer_.peek() != ";" && !lexer_.done()) {
      // A call's results and arguments stand in parentheses, on either side of its function.
      if (lexer_.take(",") || lexer_.take("(") || lexer_.take(")")) continue;
      statement.operands.push_back(read_operand());
    }
    Instruction& instruction = statement.instruction();
    instruction.text = {first.data(), lexer_.next().data()};
    instruction.guard = guard;
    instruction.guard_negated = guard && guard->negated;
    return statement;
  }

  Operand read_operand() {
    if (lexer_.peek() == "{") return {{}, read_vector()};
    bool const is_address = lexer_.take("[");
    Operand operand = read_value();
    operand.is_address = is_address;
    if (lexer_.take("|")) operand.items = {read_value()};
    if (lexer_.take("+") || lexer_.peek() == "-") operand.offset = lexer_.integer();
    if (is_address && lexer_.take(",")) operand.items = read_vector();
    if (is_address) lexer_.expect("]");
    return operand;
  }

  std::vector<Reg> read_vector() {
    std::vector<Reg> items;
    lexer_.expect("{");
    do items.push_back(read_value());
    while (lexer_.take(","));
    lexer_.expect("}");
    return items;
  }

  Operand read_value() {
    bool const negated = lexer_.take("!"), negative = lexer_.take("-");
    std::string_view const word = lexer_.next();
    Operand operand =
        std::isdigit(word[0]) ? names_.number(word, negative) : names_.find(*scope_, word);
    operand.negated = negated;
    return operand;
  }

  void finish(Statement& statement, Scope const& scope) {
    auto& slots = statement.instruction().slots;
    for (Operand& operand : statement.operands) {
      if (operand.bits) slots.push_back(operand.slot);
      for (Reg const item : operand.items) slots.push_back(item.slot);
      if (operand.bits || operand.is_vector()) continue;
      operand.targets = scope.targets(operand.name);
      if (operand.targets.empty() && !program_.functions.contains(operand.name)) {
        SIM_FAIL("an unknown name in %s", program_.describe(statement.pc).c_str());
      }
    }
    statement.decode();
  }

  using Place = std::array<long long, 3>;  // file, line and column

  Module& module_;
  Program& program_;
  Lexer lexer_;
  Names names_;
  std::deque<Scope> scopes_{1};
  Scope* scope_ = &scopes_.front();
  std::deque<std::pair<Statement, Scope*>> statements_;
  std::map<Place, int> latest_source_at_;
  size_t dynamic_alignment_ = 16;
};

}  // namespace

void parse_kernel(Module& module, std::string_view name, Program& program) {
  Parser(module, program).parse(name);
}

}  // namespace sim
