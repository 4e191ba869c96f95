// From PTX's text to instructions.
#include <algorithm>
#include <cstring>
#include <string_view>

#include "ptx.h"

namespace ptx {
namespace {

bool is_in_word(char c) { return std::isalnum(c) || (c && std::strchr("_$%.", c)); }

std::vector<std::string> tokenize(const std::string& text) {
  std::vector<std::string> tokens;
  auto after = [&](const char* end, size_t from) {
    return std::min(text.find(end, from), text.size() - std::strlen(end)) + std::strlen(end);
  };
  for (size_t at = 0, end; at < text.size(); at = end) {
    auto starts = [&](std::string_view word) { return !text.compare(at, word.size(), word); };
    end = at + 1;
    if (starts("//") || starts(".loc\t") || starts(".loc ") || starts(".file")) {
      end = after("\n", at);
    } else if (starts("/*")) {
      end = after("*/", at);
    } else if (starts("\"")) {
      end = after("\"", at + 1);
    } else if (!std::isspace(text[at])) {
      // Inline assembly may leave out the space in ".reg.b16".
      while (is_in_word(text[at]) && (text[at] != '.' || text[end] != '.')) {
        if (!text.compare(end, 2, "::")) end += 2;
        if (!is_in_word(text[end])) break;
        ++end;
      }
      tokens.push_back(text.substr(at, end - at));
    }
  }
  return tokens;
}

Type parse_type(const std::string& name) {
  if (name == "pred") return {'p', 1};
  const bool is_brain = name.rfind("bf", 0) == 0;
  const char* digits = name.c_str() + 1 + is_brain;
  if (name.size() < 2 || !std::strchr("bsuf", name[0]) || !std::isdigit(*digits)) return {};
  return {is_brain ? 'h' : name[0], std::atoi(digits), name.find("x2") == name.npos ? 1 : 2};
}

uint64_t parse_number(const std::string& word) {
  const bool is_float = word.size() > 2 && word[0] == '0' && std::strchr("fFdD", word[1]);
  return is_float ? std::stoull(word.substr(2), nullptr, 16) : std::stoull(word, nullptr, 0);
}

struct Declaration {
  std::string name;
  size_t item = 1, size = 0, align = 1;
};

class Cursor {
 public:
  Cursor(const std::vector<std::string>& tokens, size_t start) : at(start), tokens_(tokens) {}

  const std::string& peek(size_t ahead = 0) const { return tokens_.at(at + ahead); }
  const std::string& next() { return tokens_.at(at++); }
  bool take(const char* token) { return peek() == token && ++at; }
  uint64_t number() { return take("-") ? -parse_number(next()) : parse_number(next()); }

  void skip_past(const char* token) {
    while (next() != token) continue;
  }

  Declaration declaration() {
    Declaration found;
    while (peek()[0] == '.') {
      const std::string& word = next();
      if (word == ".align") found.align = number();
      if (const Type type = parse_type(word.substr(1)); type.kind) {
        found.size = found.item = type.bits * type.lanes / 8;
      }
    }
    found.name = next();
    found.align = std::max(found.align, found.item);
    for (; take("["); skip_past("]")) found.size *= peek() == "]" ? 0 : number();
    return found;
  }

  size_t at;

 private:
  const std::vector<std::string>& tokens_;
};

size_t place(size_t* used, const Declaration& variable) {
  const size_t start = (*used + variable.align - 1) / variable.align * variable.align;
  return *used = start + variable.size, start;
}

// Lays out one kernel. PTX from C++ has no recursion, so each function has registers of its own.
class Reader {
 public:
  Reader(const Module& module, const std::string& name) : module_(module) {
    kernel.name = name;
    function(name, true);
    for (size_t i = 0; i < kernel.code.size(); ++i) {
      if (calls_.count(i)) link(i);
    }
    kernel.static_shared_bytes = kernel.shared_bytes;
    kernel.dynamic_shared_start = place(&kernel.shared_bytes, {"", 1, 0, 1024});
    for (auto [position, operand] : dynamic_uses_) {
      kernel.code[position].operands[operand][0].constant += kernel.dynamic_shared_start;
    }
  }

  Kernel kernel;

 private:
  struct Interface {
    size_t start;
    std::vector<Variable> parameters, results;
  };
  struct Call {
    std::string callee;
    std::vector<Variable> arguments, results;
  };
  struct Scope {
    std::map<std::string, Operand> names;
    std::map<std::string, size_t> labels;
    std::vector<std::pair<size_t, std::string>> branches;
  };

  Variable declare(const Declaration& variable, uint64_t space, size_t* used) {
    const uint64_t address = space + place(used, variable);
    scopes_.back().names[variable.name] = {kZero, address};
    return variables_[variable.name] = {address, variable.size};
  }

  std::vector<Variable> parameters(Cursor& in, uint64_t space, size_t* used) {
    std::vector<Variable> found;
    if (!in.take("(")) return found;
    for (; !in.take(")"); in.take(",")) found.push_back(declare(in.declaration(), space, used));
    return found;
  }

  void function(const std::string& name, bool is_entry) {
    Cursor in(module_.tokens, module_.functions.at(name));
    Interface& made = interfaces_[name] = {kernel.code.size()};
    scopes_.assign(1, {});
    made.results = parameters(in, kLocal, &kernel.local_bytes);
    in.next();
    if (is_entry) kernel.parameters = parameters(in, kParameters, &kernel.parameter_bytes);
    if (!is_entry) made.parameters = parameters(in, kLocal, &kernel.local_bytes);
    while (!in.take("{")) {
      const std::string& directive = in.next();
      if (directive != ".maxntid" && directive != ".reqntid") continue;
      std::array<unsigned, 3> block{unsigned(in.number()), 1, 1};
      for (int axis = 1; in.take(","); ++axis) block.at(axis) = in.number();
      kernel.max_threads = std::min(1024u, block[0] * block[1] * block[2]);
      if (directive == ".reqntid") kernel.required_block = block;
    }
    while (!scopes_.empty()) statement(in);
    kernel.code.push_back({"ret", op_ret});
  }

  void link(size_t position) {
    const Call call = calls_.at(position);
    if (!module_.functions.count(call.callee)) {
      kernel.code[position].operation = op_unknown;
      kernel.code[position].text = "a call of " + call.callee;
      return;
    }
    if (!interfaces_.count(call.callee)) function(call.callee, false);
    const Interface& callee = interfaces_.at(call.callee);
    Instruction& made = kernel.code[position];
    made.target = callee.start;
    for (size_t i = 0; i < call.arguments.size(); ++i) {
      const Variable& from = call.arguments[i];
      made.arguments.push_back({callee.parameters.at(i).address, from.address, from.size});
    }
    for (size_t i = 0; i < call.results.size(); ++i) {
      const Variable& to = call.results[i];
      made.results.push_back({to.address, callee.results.at(i).address, to.size});
    }
  }

  void close_scope() {
    const Scope scope = std::move(scopes_.back());
    scopes_.pop_back();
    for (const auto& [position, label] : scope.branches) {
      if (scope.labels.count(label)) {
        kernel.code[position].target = scope.labels.at(label);
      } else {
        scopes_.at(scopes_.size() - 1).branches.push_back({position, label});
      }
    }
  }

  void statement(Cursor& in) {
    if (in.take("{")) return scopes_.push_back({});
    if (in.take("}")) return close_scope();
    if (in.peek(1) == ":") {
      scopes_.back().labels[in.next()] = kernel.code.size();
      return void(in.next());
    }
    if (in.take(".reg")) {
      do registers(in);
      while (in.take(","));
    } else if (in.take(".local") || in.take(".param")) {
      declare(in.declaration(), kLocal, &kernel.local_bytes);
    } else if (in.take(".shared")) {
      declare(in.declaration(), 0, &kernel.shared_bytes);
    } else if (in.peek()[0] != '.' && in.peek() != ";") {
      instruction(in);
    }
    in.skip_past(";");
  }

  void registers(Cursor& in) {
    const std::string name = in.declaration().name;
    auto& names = scopes_.back().names;
    if (!in.take("<")) return void(names[name] = {int(kernel.registers++)});
    for (size_t i = 0, count = in.number(); i < count; ++i) {
      names[name + std::to_string(i)] = {int(kernel.registers++)};
    }
    in.next();
  }

  void instruction(Cursor& in) {
    Instruction made;
    if (in.take("@")) made.guard = operand(in, 0);
    decode(in.next(), &made);
    if (made.operation == op_bra) {
      scopes_.back().branches.push_back({kernel.code.size(), in.next()});
    } else if (made.operation == op_call) {
      Call& call = calls_[kernel.code.size()];
      call.results = passed(in);
      in.take(",");
      call.callee = in.next();
      if (in.take(",")) call.arguments = passed(in);
    } else {
      for (; made.operation != op_unknown && in.peek() != ";"; in.take(",")) {
        const size_t position = made.operands.size();
        std::vector<Operand>& parts = made.operands.emplace_back();
        const bool is_vector = in.take("{"), is_address = in.take("[");
        do parts.push_back(operand(in, position));
        while (in.take(is_vector ? "," : "|"));
        if (is_vector || is_address) in.next();
      }
    }
    kernel.code.push_back(std::move(made));
  }

  std::vector<Variable> passed(Cursor& in) {
    std::vector<Variable> found;
    if (!in.take("(")) return found;
    for (; !in.take(")"); in.take(",")) found.push_back(variables_.at(in.next()));
    return found;
  }

  static void decode(const std::string& text, Instruction* made) {
#define X(name) {#name, op_##name},
    static const std::map<std::string, Operation> operations{PTX_OPERATIONS(X)};
#undef X
#define X(name) {#name, is_##name},
    static const std::map<std::string, Modifier> modifiers{PTX_MODIFIERS(X)};
#undef X
    made->text = text;
    for (size_t at = 0, end; at < text.size(); at = end + 1) {
      end = std::min(text.find('.', at), text.size());
      const std::string word = text.substr(at, std::min(end, text.find(':', at)) - at);
      if (at == 0) {
        if (operations.count(word)) made->operation = operations.at(word);
      } else if (const Type type = parse_type(word); type.kind) {
        made->last_type = type;
        if (!made->type.kind) made->type = type;
      } else if (modifiers.count(word)) {
        made->modifiers |= 1ull << modifiers.at(word);
      } else if (word[0] == 'e' && std::isdigit(word[1])) {
        made->operation = op_unknown;  // a float of 8 bits or fewer
      }
    }
  }

  Operand operand(Cursor& in, size_t position) {
    const bool is_negated = in.take("!");
    const bool is_number = std::isdigit(in.peek()[0]) || in.peek() == "-";
    Operand found = is_number ? Operand{kZero, in.number()} : named(in.next(), position);
    if (in.take("+")) found.constant += in.number();
    found.is_negated = is_negated;
    return found;
  }

  Operand named(const std::string& name, size_t position) {
    for (auto scope = scopes_.rbegin(); scope != scopes_.rend(); ++scope) {
      if (scope->names.count(name)) return scope->names.at(name);
    }
    if (module_.globals.count(name)) return {kZero, module_.globals.at(name).address};
    if (module_.shared.count(name)) {
      const Declaration variable = Cursor(module_.tokens, module_.shared.at(name)).declaration();
      if (!variable.size) return dynamic_uses_.push_back({kernel.code.size(), position}), Operand{};
      if (!shared_.count(name)) shared_[name] = place(&kernel.shared_bytes, variable);
      return {kZero, shared_.at(name)};
    }
    static const std::map<std::string, Special> axes{
        {"%tid.", kTid}, {"%ntid.", kNtid}, {"%ctaid.", kCtaid}, {"%nctaid.", kNctaid}};
    if (auto found = axes.find(name.substr(0, name.size() - 1)); found != axes.end()) {
      return {found->second + (name.back() - 'x')};
    }
    if (name == "%laneid" || name == "_") return {name == "_" ? kSink : kLane};
    if (name == "WARP_SZ") return {kZero, 32};
    throw Fault("the stand-in doesn't know PTX's " + name);
  }

  const Module& module_;
  std::vector<Scope> scopes_;
  std::map<std::string, Variable> variables_;
  std::map<std::string, Interface> interfaces_;
  std::map<std::string, size_t> shared_;
  std::map<size_t, Call> calls_;
  std::vector<std::pair<size_t, size_t>> dynamic_uses_;
};

}  // namespace

Module::Module(const std::string& text, const Allocate& allocate) : tokens(tokenize(text)) {
  for (Cursor in(tokens, 0); in.at < tokens.size();) {
    const std::string& word = in.next();
    if (word == ".entry" || word == ".func") {
      const size_t start = in.at;
      if (in.take("(")) in.skip_past(")");
      const std::string& name = in.next();
      while (in.peek() != "{" && in.peek() != ";") in.next();
      if (!in.take("{")) continue;
      functions[name] = start;
      for (int depth = 1; depth; in.next()) depth += (in.peek() == "{") - (in.peek() == "}");
    } else if (word == ".shared") {
      const size_t start = in.at;
      shared[in.declaration().name] = start;
    } else if (word == ".global" || word == ".const") {
      const Declaration variable = in.declaration();
      std::string contents;
      while (!in.take(";")) {
        if (std::isdigit(in.peek()[0]) || in.peek() == "-") {
          const uint64_t value = in.number();
          contents.append(reinterpret_cast<const char*>(&value), variable.item);
        } else {
          in.next();
        }
      }
      contents.resize(std::max(variable.size, contents.size()));
      globals[variable.name] = {allocate(contents), contents.size()};
    }
  }
}

Kernel Module::kernel(const std::string& name) const { return Reader(*this, name).kernel; }

}  // namespace ptx
