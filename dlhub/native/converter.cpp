#include "converter.h"

#include "cast.h"
#include "descriptor.h"
#include "host.h"

namespace dlhub {
namespace {

// Past these, a structure may repeat or hold itself, which the plan knows how to walk.
constexpr int kMaxDepth = 32;
constexpr int64_t kMaxEmptyContainers = 1024;

bool is_plain_value(PyObject* value) {
  return value == Py_None || PyLong_CheckExact(value) || PyFloat_CheckExact(value) ||
         PyUnicode_CheckExact(value) || PyBool_Check(value);
}

bool is_array(PyObject* value) { return route_for_type(Py_TYPE(value)) || as_descriptor(value); }

bool is_sequence(PyObject* value) { return PyList_CheckExact(value) || PyTuple_CheckExact(value); }

// Whether every integer fits.
bool transfer(const Tensor& destination, const Tensor& source) {
  bool fits = true;
  without_gil_if_long(source.nbytes(), [&] {
    if (destination.dtype == source.dtype) return copy_elements(destination, source);
    fits = cast_elements(destination, source);
  });
  return fits;
}

}  // namespace

bool Converter::configure(PyObject* const* args, size_t count, PyObject* keywords, size_t leading) {
  static PyObject *to_name = PyUnicode_InternFromString("to"),
                  *out_name = PyUnicode_InternFromString("out"),
                  *stream_name = PyUnicode_InternFromString("stream");
  const size_t named = keywords ? PyTuple_GET_SIZE(keywords) : 0;
  if (count - leading > 1 || 2 * named >= Recipe::Key::kMost) return false;
  PyObject* to = count > leading ? args[leading] : nullptr;
  Recipe::Key key;
  key.count = 1;
  for (size_t i = 0; i < named; ++i) {
    PyObject *name = PyTuple_GET_ITEM(keywords, i), *value = args[count + i];
    if (name == to_name) {
      if (std::exchange(to, value)) return false;
    } else if (name == out_name) {
      out_ = value == Py_None ? nullptr : value;
    } else if (name == stream_name) {
      if (value != Py_None) return false;
    } else {
      key.items[key.count++] = name;
      key.items[key.count++] = value;
    }
  }
  if (!to) return false;
  const bool is_example =
      !PyUnicode_CheckExact(to) && !PyModule_Check(to) && Py_TYPE(to) != Recipe::framework_class;
  if (is_example) {
    Route* route = route_for_type(Py_TYPE(to));
    Reading example;
    if (!route || !route->read(to, &example) || !example.on_host()) return false;
  }
  key.items[0] = is_example ? reinterpret_cast<PyObject*>(Py_TYPE(to)) : to;
  if (!(recipe_ = Recipe::find(key, to, is_example))) return false;
  like_ = is_example && recipe_->follows_example ? to : recipe_->like;
  return true;
}

Route* route_for_target(PyObject* to) {
  if (Route* named = route_for_name(to)) return named;
  Converter converter;
  if (!converter.configure(&to, 1, nullptr, 0)) return nullptr;
  Route* route = converter.target();
  return route->has_several_places && route_for_type(Py_TYPE(to)) ? nullptr : route;
}

bool Converter::decide(PyObject* array, bool in_container, Decision* decision) const {
  Reading& reading = decision->reading;
  if (!read_array(array, &reading, &decision->source) || !reading.on_host() ||
      reading.dtype.bits < 8 || reading.dtype.lanes != 1) {
    return false;
  }
  Route* target = recipe_->target;
  decision->at_home = decision->source == target && target->has_arrays && !as_descriptor(array);
  if (decision->at_home && like_ && target->has_several_places) return false;
  const Rule rule = recipe_->rule(reading.dtype, decision->at_home, in_container);
  if (!rule.is_native) return false;
  decision->dtype = rule.dtype;
  if (!target->can_wrap_on_host(rule.dtype) &&
      !target->can_wrap_on_host(decision->dtype = rule.narrowed)) {
    return false;
  }
  const bool casts = !(decision->dtype == reading.dtype);
  decision->align = rule.needs.align;
  decision->copies = recipe_->must_copy || casts || misfit(reading, rule.needs);
  return (!decision->copies || recipe_->may_copy) &&
         (!casts || can_cast(reading.dtype, decision->dtype));
}

PyObject* Converter::share(PyObject* array, const Decision& decision) const {
  if (decision.at_home) return Py_NewRef(array);
  const Reading& reading = decision.reading;
  if (!as_descriptor(array)) pin(decision.source, array);
  Ref owner(reading.owner ? Py_NewRef(reading.owner.get()) : decision.source->hold(array, reading));
  PyObject* shared = owner ? target()->wrap(reading, owner.get(), like_) : nullptr;
  return shared ? shared : (decline(), nullptr);
}

PyObject* Converter::duplicate(const Decision& decision, Reading* copy) const {
  DLTensor prototype = decision.reading;
  prototype.dtype = decision.dtype;
  copy->owner = Ref(allocate_like(prototype, 0, decision.align, copy));
  PyObject* made = copy->owner && transfer(*copy, decision.reading)
                       ? target()->wrap(*copy, copy->owner.get(), like_)
                       : nullptr;
  return made ? made : (decline(), nullptr);
}

PyObject* Converter::convert(PyObject* value) {
  if (out_) return fill(value) ? Py_NewRef(out_) : (decline(), nullptr);
  if (is_array(value)) return walk_array(value, false);
  PyObject* converted = is_plain_value(value) ? nullptr : walk(root_ = value, 0);
  return converted ? converted : (decline(), nullptr);
}

PyObject* Converter::walk(PyObject* value, int depth) {
  if (is_plain_value(value)) return Py_NewRef(value);
  if (is_array(value)) return walk_array(value, true);
  if (depth == kMaxDepth) return nullptr;
  const int64_t before = arrays_;
  Ref made(walk_container(value, depth));
  if (!made) return nullptr;
  if (arrays_ > before) {
    return !depth || is_vetting() || note(value, made.get()) ? made.release() : nullptr;
  }
  return ++empty_containers_ > kMaxEmptyContainers + arrays_ ? nullptr : Py_NewRef(value);
}

// What it gives for a container that holds no array is not used.
PyObject* Converter::walk_container(PyObject* container, int depth) {
  if (is_sequence(container)) {
    Ref list(PySequence_List(container));
    if (!list || !walk_items(list.get(), depth)) return nullptr;
    return PyList_CheckExact(container) ? list.release() : PyList_AsTuple(list.get());
  }
  if (PyDict_CheckExact(container)) {
    Ref dict(PyDict_Copy(container));
    PyObject *key, *item;
    for (Py_ssize_t position = 0; dict && PyDict_Next(dict.get(), &position, &key, &item);) {
      Ref made(walk(item, depth + 1));
      if (!made || PyDict_SetItem(dict.get(), key, made.get()) != 0) return nullptr;
    }
    return dict.release();
  }
  Ref parts(PyObject_CallOneArg(opener_, container));
  if (parts.get() == Py_None && depth > 0) return parts.release();
  if (parts && is_array(parts.get())) {
    return recipe_->may_copy ? walk_array(parts.get(), depth) : nullptr;
  }
  PyObject *keys, *children, *assemble;
  const int64_t before = arrays_;
  if (!parts || !PyTuple_Check(parts.get()) ||
      !PyArg_ParseTuple(parts.get(), "OO!O", &keys, &PyList_Type, &children, &assemble) ||
      !walk_items(children, depth)) {
    return nullptr;
  }
  if (arrays_ == before || is_vetting()) Py_RETURN_NONE;
  return PyObject_CallOneArg(assemble, children);
}

bool Converter::walk_items(PyObject* list, int depth) {
  for (Py_ssize_t i = 0; i < PyList_GET_SIZE(list); ++i) {
    PyObject* made = walk(PyList_GET_ITEM(list, i), depth + 1);
    if (!made || PyList_SetItem(list, i, made) != 0) return false;
  }
  return true;
}

PyObject* Converter::walk_array(PyObject* array, bool in_container) {
  Decision decision;
  if (!decide(array, in_container, &decision)) return nullptr;
  // A long copy would be made twice if a later leaf declined.
  if (in_container && stage_ == kUnvetted && decision.copies &&
      decision.reading.nbytes() > kBriefCopy) {
    stage_ = kVetting;
    const int64_t before = arrays_;
    if (!Ref(walk(root_, 0))) return nullptr;
    stage_ = kVetted, arrays_ = before;
  }
  return take(array, decision);
}

PyObject* Converter::take(PyObject* array, const Decision& decision) {
  ++arrays_;
  if (is_vetting()) return Py_NewRef(array);
  Reading copy;
  return decision.copies ? duplicate(decision, &copy) : share(array, decision);
}

struct Converter::Filling {
  Filling() {}  // leaves the tensors' room uninitialised
  Ref array, out;
  Decision decision;
  Reading place;
};

bool Converter::pair_up(PyObject* value, PyObject* out, int depth, Fillings* fillings) const {
  if (depth && is_plain_value(value)) return is_plain_value(out);
  if (is_array(value)) {
    Filling& filling = *fillings->emplace_back(std::make_unique<Filling>());
    filling.array = Ref::borrow(value), filling.out = Ref::borrow(out);
    Route* route = route_for_type(Py_TYPE(out));
    const Reading &source = filling.decision.reading, &place = filling.place;
    if (route != target() || !decide(value, depth, &filling.decision) ||
        !route->read(out, &filling.place) || !place.on_host()) {
      return false;
    }
    const Rule rule = recipe_->rule(source.dtype, true, depth);
    return place.dtype == rule.dtype && same_shape(place, source) && !place.has(kReadOnly) &&
           !misfit(place, rule.needs) && !may_overlap_itself(place) &&
           !(route->traces && (route->is_tracing() || route->is_tracked(out)));
  }
  const bool are_dicts = PyDict_CheckExact(value) && PyDict_CheckExact(out);
  if (!are_dicts && !(is_sequence(value) && is_sequence(out))) return false;
  Ref keys(are_dicts ? PyDict_Keys(value) : nullptr);
  const Py_ssize_t count = PyObject_Size(value), before = fillings->size();
  if (depth == kMaxDepth || count != PyObject_Size(out) || (are_dicts && !keys)) return false;
  for (Py_ssize_t i = 0; i < count; ++i) {
    const auto item = [&](PyObject* of) {
      return Ref(keys ? PyObject_GetItem(of, PyList_GET_ITEM(keys.get(), i))
                      : PySequence_GetItem(of, i));
    };
    const Ref mine = item(value), theirs = mine ? item(out) : Ref();
    if (!theirs || !pair_up(mine.get(), theirs.get(), depth + 1, fillings)) return false;
  }
  return static_cast<Py_ssize_t>(fillings->size()) > before;
}

bool Converter::fill(PyObject* value) const {
  Fillings fillings;
  if (!recipe_->may_copy || !target()->has_arrays || !pair_up(value, out_, 0, &fillings)) {
    return false;
  }
  std::vector<Span> spans;
  spans.reserve(2 * fillings.size());
  for (const auto& filling : fillings) {
    const Tensor &source = filling->decision.reading, &place = filling->place;
    spans.push_back({source.low, source.high, false});
    spans.push_back({place.low, place.high, true});
    bool fits = true;
    if (!(place.dtype == source.dtype)) {
      without_gil_if_long(source.nbytes(), [&] { fits = elements_fit(source, place.dtype); });
    }
    if (!fits) return false;
  }
  if (any_marked_overlaps(&spans)) return false;
  for (const auto& filling : fillings) {
    transfer(filling->place, filling->decision.reading);
    target()->mark_written(filling->out.get());
  }
  return true;
}

}  // namespace dlhub
