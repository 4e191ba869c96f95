// A library that exports nothing, and registers a global function and a class, as xgrammar's does.
#include <tvm/ffi/container/tensor.h>
#include <tvm/ffi/reflection/registry.h>

namespace ffi = tvm::ffi;

namespace {

struct Scaler : ffi::Object {
  explicit Scaler(double factor) : factor(factor) {}

  void apply(ffi::TensorView x, ffi::TensorView y) const {
    for (int64_t i = 0; i < x.numel(); ++i) {
      static_cast<float*>(y.data_ptr())[i] = factor * static_cast<float*>(x.data_ptr())[i];
    }
  }

  double factor;
  TVM_FFI_DECLARE_OBJECT_INFO_FINAL("third_party.Scaler", Scaler, ffi::Object);
};

void negate(ffi::TensorView x, ffi::TensorView y) { Scaler(-1).apply(x, y); }

}  // namespace

TVM_FFI_STATIC_INIT_BLOCK() {
  ffi::reflection::GlobalDef().def("third_party.negate", negate);
  ffi::reflection::ObjectDef<Scaler>()
      .def(ffi::reflection::init<double>())
      .def("apply", &Scaler::apply);
}
