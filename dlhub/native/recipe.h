// What the Python plan decided for one spelling of `convert`, remembered by what it depends on.
#pragma once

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
  // Keeps a recipe. The GIL guards the count, which is cheaper than a shared_ptr's.
  class Handle {
   public:
    Handle() = default;
    explicit Handle(Recipe* recipe) : recipe_(recipe) { ++recipe->users_; }
    Handle(Handle&& other) noexcept : recipe_(std::exchange(other.recipe_, nullptr)) {}
    Handle& operator=(Handle&& other) noexcept { return std::swap(recipe_, other.recipe_), *this; }
    ~Handle() {
      if (recipe_ && !--recipe_->users_) delete recipe_;
    }
    Recipe* get() const { return recipe_; }
    Recipe* operator->() const { return recipe_; }
    explicit operator bool() const { return recipe_; }

   private:
    Recipe* recipe_ = nullptr;
  };

  // The target, and then the name and the value of each option.
  struct Key {
    static constexpr size_t kMost = 24;
    PyObject* items[kMost];
    size_t count = 0;
  };

  // Null, with no error, if the plan must be made in Python. `to` is what the caller passed, and
  // the key has its type if it is an example array.
  static Handle find(const Key& key, PyObject* to, bool is_example);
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

  Handle if_native() { return target ? Handle(this) : Handle(); }

  int64_t users_ = 0;
  bool is_example_ = false;
  std::vector<Ref> key_;
  Ref fields_;  // owns `like` and `ask_`
  PyObject* ask_ = nullptr;
  std::vector<Rule> rules_;
};

}  // namespace dlhub
