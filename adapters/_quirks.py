"""TensorFlow and ONNX Runtime, which need more than DLPack says. Neither is imported here."""

import sys
from collections.abc import Callable
from types import ModuleType

from dlhub._arrays.needs import Flag
from dlhub._arrays.quirks import Quirks, packages_of
from dlhub._arrays.view import View, owner_of, redescribe, to_capsule, with_flag
from dlhub._base.aliases import Array
from dlhub._base.dtypes import STANDARD_DTYPES
from dlhub._base.errors import ExchangeError

# Exporting any other aborts the process.
_TENSORFLOW_DTYPES = frozenset(map(str, STANDARD_DTYPES)) | {"float16", "bfloat16"}


def _is_dense_in_tensorflow(cls: type) -> bool:
    return "tensorflow" in packages_of(cls) and hasattr(cls, "__array__")


def _read_tensorflow(array: Array, read: Callable[[Array], View]) -> View:
    tensorflow = sys.modules["tensorflow"]
    if _is_dense_in_tensorflow(type(array)) and not isinstance(array, tensorflow.Tensor):
        array = tensorflow.convert_to_tensor(array)  # a variable
    if array.dtype.name not in _TENSORFLOW_DTYPES:
        raise ExchangeError(f"must have a dtype that DLPack has, got {array.dtype.name}. Cast it")
    if not hasattr(array, "__dlpack__"):
        raise ExchangeError(
            f"must be a dense eager tensor, got a {type(array).__name__}. Convert it outside "
            "tf.function, and make it dense first"
        )
    # Its legacy capsule can't say so, and equal constants share one buffer.
    return with_flag(read(array), Flag.READ_ONLY)


def _tensorflow_importer(tensorflow: ModuleType) -> Callable[[View], Array]:
    return lambda view: tensorflow.experimental.dlpack.from_dlpack(
        to_capsule(view, versioned=False)
    )


def _read_onnxruntime(array: Array, read: Callable[[Array], View]) -> View:
    view = read(array)  # its capsule doesn't keep the NumPy array that it was made from
    return redescribe(view, owner=(owner_of(view), array))


QUIRKS = {
    "tensorflow": Quirks(
        _read_tensorflow, _tensorflow_importer, alignment=64, also_owns=_is_dense_in_tensorflow
    ),
    "onnxruntime": Quirks(_read_onnxruntime, lambda module: module.OrtValue.from_dlpack),
}
