// The way of a plain bridged call's arguments into its function.
#include <set>

#include "converter.h"
#include "descriptor.h"
#include "host.h"

namespace dlhub {
namespace {

// A conversion that leaves the function's own arrays alone, and notes what the function may change.
class Entry : public Converter {
 public:
  Entry(bool keeps_writes, PyObject* opener) : keeps_writes_(keeps_writes) { opener_ = opener; }

  // _native.pyi says what it gives.
  PyObject* enter(PyObject* values) {
    const Ref entered(convert(values));
    // A write through another argument would look like one to a copy.
    if (!entered || !arrays_ || any_marked_overlaps(&spans_)) return nullptr;
    const bool is_placed = caller_->has_several_places && caller_ != target();
    const Ref copies = listed(copies_), containers = listed(containers_),
              arrays = listed(containers_.empty() ? containers_ : crossed_);
    if (!copies || !containers || !arrays) return nullptr;
    return PyTuple_Pack(7, entered.get(), caller_->framework,
                        is_placed ? first_.get() : caller_->framework, copies.get(),
                        containers.get(), arrays.get(), saved_ ? saved_.get() : Py_None);
  }

 private:
  using Pairs = std::vector<std::pair<Ref, Ref>>;

  PyObject* take(PyObject* array, const Decision& decision) override {
    Route* route = decision.source;
    const Reading& reading = decision.reading;
    if (as_descriptor(array) || route->is_lending() ||
        (route->traces && (route->is_tracing() || route->is_tracked(array)))) {
      return nullptr;
    }
    if (is_vetting()) return decision.at_home ? Py_NewRef(array) : Converter::take(array, decision);
    if (!caller_ || route->precedence > caller_->precedence) {
      caller_ = route;
      first_ = Ref::borrow(array);
    }
    const bool is_watched = keeps_writes_ && decision.copies && !decision.at_home;
    if (keeps_writes_) spans_.push_back({reading.low, reading.high, is_watched});
    if (decision.at_home) return Py_NewRef(array);
    if (keeps_writes_ && !decision.copies && route->may_be_saved(array)) {
      if (!saved_) saved_ = Ref(PyList_New(0));
      if (!saved_ || PyList_Append(saved_.get(), array) != 0) return nullptr;
    }
    Ref made(is_watched ? watched_copy(array, decision) : Converter::take(array, decision));
    if (made) crossed_.emplace_back(Ref::borrow(array), Ref::borrow(made.get()));
    return made.release();
  }

  void pin(Route* route, PyObject* array) const override { route->pin_for_call(array); }

  PyObject* watched_copy(PyObject* array, const Decision& decision) {
    ++arrays_;
    Reading copy;
    Ref made(decision.dtype == decision.reading.dtype ? duplicate(decision, &copy) : nullptr);
    const Ref owner(made ? decision.source->owner_of(array, decision.reading) : nullptr);
    Ref views(owner ? Py_BuildValue("NN", make_view(decision.reading, owner.get()),
                                    make_view(copy, copy.owner.get()))
                    : nullptr);
    if (!views) return nullptr;
    copies_.emplace_back(Ref::borrow(array), std::move(views));
    return made.release();
  }

  // One that comes twice must be made once, which the plan sees to.
  bool note(PyObject* original, PyObject* made) override {
    containers_.emplace_back(Ref::borrow(original), Ref::borrow(made));
    return seen_.insert(original).second;
  }

  static Ref listed(const Pairs& pairs) {
    Ref list(PyTuple_New(pairs.size()));
    for (size_t i = 0; list && i < pairs.size(); ++i) {
      PyObject* pair = PyTuple_Pack(2, pairs[i].first.get(), pairs[i].second.get());
      if (!pair) return Ref();
      PyTuple_SET_ITEM(list.get(), i, pair);
    }
    return list;
  }

  const bool keeps_writes_;
  Route* caller_ = nullptr;
  Ref first_, saved_;
  std::vector<Span> spans_;
  Pairs copies_, containers_, crossed_;
  std::set<PyObject*> seen_;
};

// Takes (values, keeps_writes, opener, to, **options). None leaves the call to the plan.
PyObject* try_enter(PyObject*, PyObject* const* args, Py_ssize_t count, PyObject* keywords) {
  if (count != 4) Py_RETURN_NONE;
  Entry entry(args[1] == Py_True, args[2]);
  PyObject* entered = entry.configure(args, count, keywords, 3) ? entry.enter(args[0]) : nullptr;
  return entered ? entered : (decline(), Py_NewRef(Py_None));
}

PyMethodDef functions[] = {
    {"try_enter", method(try_enter), METH_FASTCALL | METH_KEYWORDS, nullptr},
    {},
};

}  // namespace

bool add_bridge_functions(PyObject* module) {
  return PyModule_AddFunctions(module, functions) == 0;
}

}  // namespace dlhub
