#include "bindings.h"

#include <algorithm>

namespace dlhub {
namespace {

constexpr int kMaxTerms = 64;  // MAX_SIZE_TERMS in _limits.py

int64_t size_for(const Parameter& parameter, const Tensor& tensor, int position) {
  const int run = tensor.ndim - static_cast<int>(parameter.sizes.size());
  return tensor.shape[position >= parameter.axes_at ? position + run : position];
}

bool apply(Term::Operation operation, int64_t right, int64_t* left) {
  switch (operation) {
    case Term::kAdd:
      return !__builtin_add_overflow(*left, right, left);
    case Term::kSubtract:
      return !__builtin_sub_overflow(*left, right, left);
    case Term::kMultiply:
      return !__builtin_mul_overflow(*left, right, left);
    case Term::kMinimum:
      *left = std::min(*left, right);
      return true;
    case Term::kMaximum:
      *left = std::max(*left, right);
      return true;
    default:
      if (right <= 0) return false;
      *left = *left / right - (*left % right < 0);
      return true;
  }
}

}  // namespace

bool Bindings::bind_any(const Parameter& parameter, const Tensor& tensor) {
  if (const int variable = parameter.dtype_variable; variable >= 0) {
    if (claim(variable)) values_[variable].dtype = tensor.dtype;
    if (!(values_[variable].dtype == tensor.dtype)) return false;
  } else if (parameter.dtype.bits && !(parameter.dtype == tensor.dtype)) {
    return false;
  }
  const int named = parameter.sizes.size(), run = tensor.ndim - named;
  if (parameter.axes_at < 0 ? run != 0 : run < 0) return false;
  if (const int variable = parameter.axes_variable; variable >= 0) {
    const int64_t* sizes = tensor.shape + parameter.axes_at;
    auto& axes = values_[variable].axes;
    if (claim(variable)) axes = {sizes, run};
    if (!std::equal(sizes, sizes + run, axes.sizes, axes.sizes + axes.count)) return false;
  }
  for (int i = 0; i < named; ++i) {
    const Expression& expression = parameter.sizes[i];
    has_arithmetic_ |= expression.size() > 1;
    if (expression.size() == 1 && !bind_term(expression[0], size_for(parameter, tensor, i))) {
      return false;
    }
  }
  return true;
}

// Solves on the line through the values at 0 and 1. `confirm` catches a remainder.
void Bindings::solve(const Parameter& parameter, const Tensor& tensor) {
  for (size_t i = 0; i < parameter.sizes.size(); ++i) {
    for (const Term& term : parameter.sizes[i]) {
      if (term.operation != Term::kLinearVariable || !claim(term.operand)) continue;
      int64_t &unknown = values_[term.operand].size, offset, slope;
      int64_t rest = size_for(parameter, tensor, i);
      const bool solved = (unknown = 0, evaluate(parameter.sizes[i], &offset)) &&
                          (unknown = 1, evaluate(parameter.sizes[i], &slope)) &&
                          apply(Term::kSubtract, offset, &slope) &&
                          apply(Term::kSubtract, offset, &rest) &&
                          apply(Term::kDivide, slope, &rest) && rest >= 0;
      unknown = rest;
      if (!solved) bound_ &= ~(uint64_t{1} << term.operand);
    }
  }
}

bool Bindings::confirm(const Parameter& parameter, const Tensor& tensor) const {
  for (size_t i = 0; i < parameter.sizes.size(); ++i) {
    int64_t size;
    if (parameter.sizes[i].size() > 1 &&
        (!evaluate(parameter.sizes[i], &size) || size != size_for(parameter, tensor, i))) {
      return false;
    }
  }
  return true;
}

bool Bindings::predict(const Parameter& parameter, DLTensor* output) const {
  const int dtype = parameter.dtype_variable, axes = parameter.axes_variable;
  if (dtype >= 0 && !is_bound(dtype)) return false;
  output->dtype = dtype >= 0 ? values_[dtype].dtype : parameter.dtype;
  if (parameter.axes_at >= 0 && (axes < 0 || !is_bound(axes))) return false;
  const int named = parameter.sizes.size(), run = axes < 0 ? 0 : values_[axes].axes.count;
  if ((output->ndim = named + run) > kMaxRank) return false;
  if (run) std::copy_n(values_[axes].axes.sizes, run, output->shape + parameter.axes_at);
  for (int i = 0; i < named; ++i) {
    int64_t* size = &output->shape[i >= parameter.axes_at ? i + run : i];
    if (!evaluate(parameter.sizes[i], size) || *size <= 0) return false;
  }
  return true;
}

bool Bindings::evaluate(const Expression& expression, int64_t* value) const {
  int64_t stack[kMaxTerms];
  int depth = 0;
  for (const Term& term : expression) {
    if (term.operation >= Term::kAdd) {
      --depth;
      if (!apply(term.operation, stack[depth], &stack[depth - 1])) return false;
    } else if (depth == kMaxTerms ||
               (term.operation != Term::kConstant && !is_bound(term.operand))) {
      return false;
    } else {
      stack[depth++] =
          term.operation == Term::kConstant ? term.operand : values_[term.operand].size;
    }
  }
  if (depth) *value = stack[0];
  return depth;
}

}  // namespace dlhub
