// Says which of a warp's lanes go first when they have taken different branches, so that they meet
// again where a GPU's would: after an `if`, at the end of an iteration, and after a loop.
#pragma once

#include <algorithm>

#include "ptx.h"

namespace ptx {

// Ranks the instructions in a topological order in which each loop is one unbroken run.
class Order {
 public:
  explicit Order(const Kernel& kernel) : code_(kernel.code), nodes_(code_.size()) {
    std::vector<size_t> all(code_.size());
    for (size_t i = 0; i < all.size(); ++i) all[i] = i;
    rank(all);
  }

  bool goes_back(size_t from, size_t to) const { return nodes_[to].rank <= nodes_[from].rank; }

  // The lowest goes first. A lane that goes back to a loop's head waits for the rest of the loop.
  size_t priority(size_t from, size_t to) const {
    return goes_back(from, to) ? nodes_[to].rank_of_return : nodes_[to].rank;
  }

 private:
  struct Node {
    size_t rank = 0, rank_of_return = 0, visit = 0;
    bool is_open = false;  // in the part that is being ranked, and in no component yet
  };
  using Components = std::vector<std::vector<size_t>>;

  std::vector<size_t> successors(size_t at) const {
    const Instruction& in = code_[at];
    const bool leaves = in.operation == op_bra || in.operation == op_ret || in.operation == op_exit;
    std::vector<size_t> found;
    if (in.operation == op_bra) found.push_back(in.target);
    if (!leaves || in.guard.index != kZero) found.push_back(at + 1);
    return found;
  }

  // A strongly connected component is a loop. Without its head, it falls apart into inner ones.
  void rank(const std::vector<size_t>& part) {
    for (size_t at : part) nodes_[at].visit = 0, nodes_[at].is_open = true;
    Components components;
    std::vector<size_t> stack;
    for (size_t at : part) {
      if (!nodes_[at].visit) visit(at, &stack, &components);
    }
    for (auto each = components.rbegin(); each != components.rend(); ++each) {
      Node& head = nodes_[each->front()];
      head.rank = ++ranks_;
      rank({each->begin() + 1, each->end()});
      head.rank_of_return = ++ranks_;
    }
  }

  // Tarjan's algorithm, which finds the last component first.
  size_t visit(size_t at, std::vector<size_t>* stack, Components* components) {
    const size_t depth = stack->size();
    size_t lowest = nodes_[at].visit = depth + 1;
    stack->push_back(at);
    for (size_t next : successors(at)) {
      if (!nodes_[next].is_open) continue;
      const size_t seen = nodes_[next].visit;
      lowest = std::min(lowest, seen ? seen : visit(next, stack, components));
    }
    if (lowest <= depth) return lowest;
    components->emplace_back(stack->begin() + depth, stack->end());
    for (size_t member : components->back()) nodes_[member].is_open = false;
    return stack->resize(depth), lowest;
  }

  const std::vector<Instruction>& code_;
  std::vector<Node> nodes_;
  size_t ranks_ = 0;
};

}  // namespace ptx
