// What one call's arguments make of its signature's variables.
#pragma once

#include "launcher.h"

namespace dlhub {

// A kernel with more variables than this is checked by the Python plan.
constexpr int kMaxVariables = 64;

class Bindings {
 public:
  bool bind_size(int variable, int64_t size) {
    if (!claim(variable)) return values_[variable].size == size;
    values_[variable].size = size;
    return true;
  }
  // Binds the dtype, the run of axes and the plain sizes. False if they contradict what is bound.
  bool bind(const Parameter& parameter, const Tensor& tensor) {
    if (!parameter.is_simple) return bind_any(parameter, tensor);
    const int64_t* size = tensor.shape;
    if (parameter.simple_sizes.size() != static_cast<size_t>(tensor.ndim)) return false;
    for (const Term& term : parameter.simple_sizes) {
      if (!bind_term(term, *size++)) return false;
    }
    return parameter.dtype == tensor.dtype;
  }
  // Whether `bind` met arithmetic, which `solve` and `confirm` deal with once all is bound.
  bool has_arithmetic() const { return has_arithmetic_; }
  void solve(const Parameter& parameter, const Tensor& tensor);
  bool confirm(const Parameter& parameter, const Tensor& tensor) const;
  // Of the first `count` variables, which are all sizes: whether none is 1 or equals another.
  bool differ(int count) const {
    for (int i = 0; i < count; ++i) {
      if (!is_bound(i) || values_[i].size == 1) return false;
      for (int j = 0; j < i; ++j) {
        if (values_[i].size == values_[j].size) return false;
      }
    }
    return true;
  }
  // Fills in an output's dtype, rank and shape. False if the inputs don't fix them.
  bool predict(const Parameter& parameter, DLTensor* output) const;

 private:
  union Binding {
    int64_t size;
    DLDataType dtype;
    struct {
      const int64_t* sizes;
      int count;
    } axes;
  };

  bool is_bound(int variable) const { return bound_ >> variable & 1; }
  // True the first time.
  bool claim(int variable) { return !is_bound(variable) && (bound_ |= uint64_t{1} << variable); }
  bool bind_term(const Term& term, int64_t size) {
    return term.operation == Term::kConstant ? term.operand == size : bind_size(term.operand, size);
  }
  bool bind_any(const Parameter& parameter, const Tensor& tensor);
  bool evaluate(const Expression& expression, int64_t* value) const;

  uint64_t bound_ = 0;
  bool has_arithmetic_ = false;
  Binding values_[kMaxVariables];
};

}  // namespace dlhub
