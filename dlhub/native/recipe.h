// What the Python plan decided for one spelling of `convert`, remembered by what it depends on.
#pragma once

#include <memory>
#include <vector>

#include "route.h"

namespace dlhub {

// What becomes of the host arrays of one dtype. _exchange/recipes.py has each field's meaning.
struct Rule {
  DLDataType given;
  bool at_home, in_container;
  bool is_native = false;
  DLDataType dtype{}, narrowed{};
  Needs needs;
};

class Recipe {
 public:
  // The target, and then the name and the value of each option.
  struct Key {
    static constexpr size_t kMost = 24;
    PyObject* items[kMost];
    size_t count = 0;
  };

  // Null, with no error, if the plan must be made in Python. `to` is what the caller passed, and
  // the key has its type if it is an example array.
  static std::shared_ptr<Recipe> find(const Key& key, PyObject* to, bool is_example);
  static void forget_all();
  static inline PyObject* maker = nullptr;
  static inline PyTypeObject* framework_class = nullptr;  // dlhub's own way to say `to`

  // It asks Python once for each combination.
  Rule rule(DLDataType given, bool at_home, bool in_container);

  Route* target = nullptr;
  int must_copy = 0, may_copy = 0, follows_example = 0;
  PyObject* like = nullptr;  // says on which of the target's host devices; may be null

 private:
  bool matches(const Key& key, bool is_example, bool by_value) const;

  bool is_example_ = false;
  std::vector<Ref> key_;
  Ref fields_;  // owns `like` and `ask_`
  PyObject* ask_ = nullptr;
  std::vector<Rule> rules_;
};

}  // namespace dlhub
