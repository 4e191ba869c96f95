#include "recipe.h"

#include "descriptor.h"

namespace dlhub {
namespace {

constexpr size_t kMaxRecipes = 64;
// Guarded by the GIL. One that is used moves towards the front.
auto& recipes = *new std::vector<Recipe::Handle>;
uint64_t era = 0;

// It will be kept and compared, so it must neither change nor hold memory.
bool is_fit_for_a_key(PyObject* item) {
  return !route_for_type(Py_TYPE(item)) && !as_descriptor(item) &&
         (PyObject_Hash(item) != -1 || decline());
}

Ref ask_python(const Recipe::Key& key, PyObject* to) {
  Ref options(PyDict_New());
  for (size_t i = 1; options && i < key.count; i += 2) {
    if (PyDict_SetItem(options.get(), key.items[i], key.items[i + 1]) != 0) return Ref();
  }
  return Ref(options ? PyObject_CallFunctionObjArgs(Recipe::maker, to, options.get(), nullptr)
                     : nullptr);
}

}  // namespace

bool Recipe::matches(const Key& key, bool is_example, bool by_value) const {
  if (key.count != key_.size() || is_example != is_example_) return false;
  for (size_t i = 0; i < key.count; ++i) {
    PyObject *mine = key_[i].get(), *theirs = key.items[i];
    if (mine == theirs) continue;
    if (!by_value || Py_TYPE(mine) != Py_TYPE(theirs)) return false;
    if (PyObject_RichCompareBool(mine, theirs, Py_EQ) != 1) return decline();
  }
  return true;
}

Recipe::Handle Recipe::find(const Key& key, PyObject* to, bool is_example) {
  for (size_t i = 0; i < recipes.size(); ++i) {
    if (!recipes[i]->matches(key, is_example, false)) continue;
    if (i) std::swap(recipes[i], recipes[i - 1]), --i;
    return recipes[i]->if_native();
  }
  for (size_t i = 0; i < recipes.size(); ++i) {
    const Handle recipe(recipes[i].get());  // comparing may run Python, which may forget it
    if (recipe->matches(key, is_example, true)) return recipe->if_native();
  }
  if (!std::all_of(key.items, key.items + key.count, is_fit_for_a_key)) return {};

  const uint64_t began = era;
  const Handle recipe(new Recipe);
  recipe->fields_ = ask_python(key, to);
  PyObject* fields = recipe->fields_.get();
  if (!fields || (fields != Py_None &&
                  !PyArg_ParseTuple(fields, "O&pppOO", parse_route, &recipe->target,
                                    &recipe->must_copy, &recipe->may_copy, &recipe->follows_example,
                                    &recipe->like, &recipe->ask_))) {
    return decline(), Handle();
  }
  if (recipe->target && !recipe->target->framework) recipe->target = nullptr;  // not installed
  if (recipe->like == Py_None) recipe->like = nullptr;
  recipe->is_example_ = is_example;
  for (size_t i = 0; i < key.count; ++i) recipe->key_.push_back(Ref::borrow(key.items[i]));
  if (era == began) {
    if (recipes.size() < kMaxRecipes) recipes.emplace_back();
    const auto least_used = std::exchange(recipes.back(), Handle(recipe.get()));
  }
  return recipe->if_native();
}

void Recipe::forget_all() {
  ++era;
  const auto forgotten = std::exchange(recipes, {});
}

Rule Recipe::rule(DLDataType given, bool at_home, bool in_container) {
  for (const Rule& rule : rules_) {
    if (rule.given == given && rule.at_home == at_home && rule.in_container == in_container) {
      return rule;
    }
  }
  Rule rule{given, at_home, in_container};
  Ref answer(PyObject_CallFunction(ask_, "(iii)ii", given.code, given.bits, given.lanes, at_home,
                                   in_container));
  if (!answer) return decline(), rule;
  rule.is_native = answer.get() != Py_None &&
                   (PyArg_ParseTuple(answer.get(), "O&O&O&", parse_dtype, &rule.dtype, parse_dtype,
                                     &rule.narrowed, parse_needs, &rule.needs) ||
                    decline());
  rules_.push_back(rule);
  return rule;
}

}  // namespace dlhub
