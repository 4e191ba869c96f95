// Carrying out a Recipe on host arrays. It only confirms: any doubt declines to the Python plan.
#pragma once

#include <memory>

#include "recipe.h"

namespace dlhub {

// Whatever returns an object here declines with null and no error.
class Converter {
 public:
  // Takes `to` and the options of a vectorcall of `convert`, which follow `leading` others.
  bool configure(PyObject* const* args, size_t count, PyObject* keywords, size_t leading);

  // An array or a container of them, converted; or `out`, filled with them.
  PyObject* convert(PyObject* value);

  Route* target() const { return recipe_->target; }

  // Gives a container's `Parts`, a copy as an array, None for a value that passes through, or
  // False for one that is the plan's.
  static inline PyObject* default_opener = nullptr;

 protected:
  // What becomes of one array.
  struct Decision {
    Reading reading;
    Route* source;
    DLDataType dtype;
    int64_t align;
    bool at_home, copies;
  };

  // A decided array's replacement. While `is_vetting`, the walk is a trial that must make nothing.
  virtual PyObject* take(PyObject* array, const Decision& decision);
  // Learns of a container, other than the outermost, that was made anew. False declines.
  virtual bool note(PyObject* /*original*/, PyObject* /*made*/) { return true; }
  virtual void pin(Route* route, PyObject* array) const { route->pin(array); }

  PyObject* share(PyObject* array, const Decision& decision) const;
  // `copy` comes to describe the new memory.
  PyObject* duplicate(const Decision& decision, Reading* copy) const;
  bool is_vetting() const { return stage_ == kVetting; }

  PyObject* opener_ = default_opener;
  int64_t arrays_ = 0;  // a container is kept as it is unless its leaves add to this

 private:
  struct Filling;
  using Fillings = std::vector<std::unique_ptr<Filling>>;

  bool decide(PyObject* array, bool in_container, Decision* decision) const;
  PyObject* walk(PyObject* value, int depth);
  PyObject* walk_container(PyObject* container, int depth);
  bool walk_items(PyObject* list, int depth);
  PyObject* walk_array(PyObject* array, bool in_container);
  bool pair_up(PyObject* value, PyObject* out, int depth, Fillings* fillings) const;
  bool fill(PyObject* value) const;

  Recipe::Handle recipe_;
  PyObject *like_ = nullptr, *out_ = nullptr, *root_ = nullptr;
  int64_t empty_containers_ = 0;
  enum { kUnvetted, kVetting, kVetted } stage_ = kUnvetted;
};

// The route that a kernel's `to=` names, or null if the plan must find it.
Route* route_for_target(PyObject* to);

bool add_convert_functions(PyObject* module);
bool add_bridge_functions(PyObject* module);

}  // namespace dlhub
