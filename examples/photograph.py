"""Normalise and blur a photograph with TVM kernels, from NumPy, torch and JAX in turn."""

import argparse
import functools
import timeit
from importlib.resources import files
from pathlib import Path
from typing import Any

import jax.numpy as jnp
import numpy as np
import torch
from PIL import Image, ImageOps
from torch.nn import functional
from tvm import te

import dlhub

MEAN = np.float32([0.485, 0.456, 0.406])
STD = np.float32([0.229, 0.224, 0.225])
RADIUS = 2


def load_photograph(path: Path | None = None) -> np.ndarray:
    """RGB pixels, read-only. By default NASA's portrait of Eileen Collins, from scikit-image."""
    with Image.open(path or str(files("skimage.data") / "astronaut.png")) as image:
        return np.asarray(ImageOps.exif_transpose(image).convert("RGB"))


def _image(name: str, dtype: str = "float32") -> te.Tensor:
    return te.placeholder((te.var("h", "int64"), te.var("w", "int64"), 3), dtype, name)


def _statistics() -> list[te.Tensor]:
    return [te.placeholder((3,), name=name) for name in ("mean", "std")]


def _kernel(name: str, tensors: list[te.Tensor], **options: Any) -> dlhub.Kernel:
    return dlhub.kernel(te.create_prim_func(tensors).with_attr("global_symbol", name), **options)


def normalise_kernel() -> dlhub.Kernel:
    """Compiled for any strides, so that it reads a crop where it lies."""
    pixels, (mean, std) = _image("pixels", "uint8"), _statistics()
    normal = te.compute(
        pixels.shape,
        lambda y, x, c: (pixels[y, x, c].astype("float32") / 255 - mean[c]) / std[c],
        "normal",
    )
    return _kernel("normalise", [pixels, mean, std, normal], strided=True)


def blur_kernel() -> dlhub.Kernel:
    """A box blur that repeats the edges."""
    sharp, width = _image("sharp"), 2 * RADIUS + 1
    dy, dx = te.reduce_axis((0, width)), te.reduce_axis((0, width))

    def clamped(index: Any, axis: int) -> Any:
        return te.max(te.min(index - RADIUS, sharp.shape[axis] - 1), 0)

    def average(y: Any, x: Any, c: Any) -> Any:
        return te.sum(sharp[clamped(y + dy, 0), clamped(x + dx, 1), c] / width**2, axis=[dy, dx])

    return _kernel("blur", [sharp, te.compute(sharp.shape, average, "blurred")])


def restore_kernel() -> dlhub.Kernel:
    normal, (mean, std) = _image("normal"), _statistics()

    def level(y: Any, x: Any, c: Any) -> Any:
        value = te.round((normal[y, x, c] * std[c] + mean[c]) * 255)
        return te.max(te.min(value, 255.0), 0.0).astype("uint8")

    return _kernel("restore", [normal, mean, std, te.compute(normal.shape, level, "pixels")])


def reference_blur(image: np.ndarray) -> np.ndarray:
    padded = np.pad(image, [(RADIUS, RADIUS), (RADIUS, RADIUS), (0, 0)], mode="edge")
    windows = np.lib.stride_tricks.sliding_window_view(padded, (2 * RADIUS + 1,) * 2, (0, 1))
    return windows.mean(axis=(-2, -1))


def torch_normalise(pixels: torch.Tensor, mean: torch.Tensor, std: torch.Tensor) -> torch.Tensor:
    return (pixels / 255 - mean) / std


def torch_blur(sharp: torch.Tensor) -> torch.Tensor:
    padded = functional.pad(sharp[None].permute(0, 3, 1, 2), [RADIUS] * 4, mode="replicate")
    return functional.avg_pool2d(padded, 2 * RADIUS + 1, stride=1)[0].permute(1, 2, 0)


def torch_restore(normal: torch.Tensor, mean: torch.Tensor, std: torch.Tensor) -> torch.Tensor:
    return ((normal * std + mean) * 255).round().clamp(0, 255).to(torch.uint8)


def compare_with_torch(photograph: np.ndarray) -> None:
    """Prints each kernel's time on the whole photograph, beside the same work in torch."""
    torch.set_num_threads(dlhub.get_num_threads())
    image, statistics = torch.tensor(photograph), (torch.tensor(MEAN), torch.tensor(STD))
    print(f"\nTimes with {dlhub.get_num_threads()} threads:\n{'':10}{'dlhub':>11}{'torch':>11}")
    for name, kernel, peer, others in (
        ("normalise", normalise_kernel(), torch_normalise, statistics),
        ("blur", blur_kernel(), torch_blur, ()),
        ("restore", restore_kernel(), torch_restore, statistics),
    ):
        calls = [functools.partial(each, image, *others) for each in (kernel, peer)]
        image, expected = (call() for call in calls)
        torch.testing.assert_close(image, expected, rtol=0, atol=1 if image.itemsize == 1 else 1e-5)
        ours, theirs = (min(timeit.repeat(call, number=1, repeat=20)) * 1e3 for call in calls)
        print(f"{name:10}{ours:8.2f} ms{theirs:8.2f} ms")


def run(title: str, kernel: dlhub.Kernel, *args: Any, **options: Any) -> Any:
    print(f"\n{title}\n{kernel.explain(*args, **options)}")
    return kernel(*args, **options, copy=True)


def hand_over(title: str, array: Any, to: str, **options: Any) -> Any:
    print(f"\n{title}\n{dlhub.explain(array, to, **options)}")
    return dlhub.convert(array, to, **options)


def process(photograph: np.ndarray) -> np.ndarray:
    """Gives the middle of the photograph, blurred."""
    height, width, _ = photograph.shape
    bgr = photograph[height // 8 : height - height // 8, width // 8 : width - width // 8, ::-1]
    mean, std = MEAN[::-1], STD[::-1]
    print(f"Decoded:               {dlhub.view(photograph)}")
    print(f"Cropped, and as BGR:   {dlhub.view(bgr)}")

    normal = run("1. Normalise, from NumPy", normalise_kernel(), bgr, mean, std)
    tensor = hand_over("2. NumPy to torch", normal, "torch")
    blurred = run("3. Blur torch's transpose", blur_kernel(), tensor.transpose(0, 1))
    in_jax = jnp.swapaxes(hand_over("4. torch to JAX", blurred, "jax"), 0, 1)
    restored = run("5. Restore, from JAX", restore_kernel(), in_jax, mean, std)
    pixels = hand_over("6. JAX to NumPy", restored, "numpy")

    expected = (bgr / np.float32(255) - mean) / std
    np.testing.assert_allclose(normal, expected, atol=1e-5)
    torch.testing.assert_close(blurred.transpose(0, 1), torch.tensor(reference_blur(expected)))
    np.testing.assert_allclose(pixels, reference_blur(bgr), atol=0.501)
    print("\nEvery result matches the NumPy reference.")
    return pixels[..., ::-1]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("image", nargs="?", type=Path, help="a photograph; by default a sample")
    parser.add_argument("--output", type=Path, default=Path("build/demo.png"))
    arguments = parser.parse_args()
    try:
        photograph = load_photograph(arguments.image)
    except OSError as error:
        parser.error(f"can't read {arguments.image} as an image: {error}")
    result = Image.fromarray(process(photograph))
    compare_with_torch(photograph)
    arguments.output.parent.mkdir(parents=True, exist_ok=True)
    result.save(arguments.output)
    print(f"\nWrote {arguments.output}")


if __name__ == "__main__":
    main()
