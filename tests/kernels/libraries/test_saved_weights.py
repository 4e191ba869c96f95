"""A library's weights: held once, mapped if the file is read-only, and of any size."""

import gc
import pickle
import shutil
import struct
import subprocess
import weakref
from pathlib import Path

import numpy as np
import pytest
from numpy.testing import assert_allclose

import dlhub
from dlhub._compiler.models.weights import ModelWeight
from dlhub._libraries.elf import Elf
from support.models import dense

A, B = np.random.default_rng(0).random((2, 40, 40), "f") / 10
X = np.eye(40, dtype="f")


@pytest.fixture(scope="module")
def saved(tmp_path_factory):
    path = tmp_path_factory.mktemp("weights") / "saved.so"
    dlhub.save(path, {"first": dense(A), "second": dense(B)}, target="native")
    return path


@pytest.fixture
def path(saved, tmp_path):
    gc.collect()  # or an equal library that is still loaded would be taken
    return Path(shutil.copy(saved, tmp_path))


def check(library):
    assert_allclose([library.first(X), library.second(X)], np.tanh([A, B]), rtol=1e-5)


def is_mapped(path):
    gc.collect()
    return str(path) in Path("/proc/self/maps").read_text()


def test_a_file_that_can_be_written_may_be_overwritten_while_it_is_loaded(path):
    library = dlhub.load(path)
    path.write_bytes(b"")
    check(library)


def test_a_read_only_file_is_mapped_and_may_be_replaced(path):
    path.chmod(0o444)
    library = dlhub.load(path)
    assert is_mapped(path)
    dlhub.save(path, {"first": dense(B), "second": dense(A)}, target="native")
    assert_allclose(dlhub.load(path).first(X), np.tanh(B), rtol=1e-5)
    check(library)
    check(pickle.loads(pickle.dumps(library)))
    del library
    assert not is_mapped(path)


def test_weights_may_lie_past_4_gib(path):
    """The file is sparse. Its second model's weights are moved, and its manifest with them."""
    content, far = path.read_bytes(), 5 << 30
    code_size, size = struct.unpack("<QQ", content[-32:-16])
    described = bytes(Elf("", content).data("dlhub_manifest"))
    moved = described.replace(b"[[%d, " % (size // 2), b"[[%d, " % far).replace(b", ", b",")
    assert b"%d" % far in moved
    block = content[-32 - size : -32]
    with path.open("wb") as file:
        file.write(content[:-32].replace(described, moved.ljust(len(described))))
        file.seek(far - size, 1)
        file.write(block[size // 2 :] + struct.pack("<QQ", code_size, far + size // 2))
        file.write(content[-16:])
    path.chmod(0o444)
    check(dlhub.load(path))


@pytest.mark.parametrize("damage", ["truncate", "strip"])
def test_a_file_that_has_lost_its_weights_is_refused(path, damage):
    subprocess.run([damage, *(["-s", "-100"] if damage == "truncate" else []), path], check=True)
    with pytest.raises(dlhub.Error, match="its weights are missing"):
        dlhub.load(path)


def test_saving_lays_out_one_weight_at_a_time(tmp_path, monkeypatch):
    made, lay_out = [], ModelWeight.laid_out

    def noting(weight):
        assert not any(each() is not None for each in made)
        made.append(weakref.ref(array := np.from_dlpack(lay_out(weight))))
        return array

    monkeypatch.setattr(ModelWeight, "laid_out", noting)
    dlhub.save(tmp_path / "deep.so", {"deep": dense(A, B, A + B)}, target="native")
    assert len(made) == 3
