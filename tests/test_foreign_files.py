"""Other projects' PyTorch files give the tensors that `torch.load` gives, and run no code."""

import io
import os
import pickle
import pickletools
from argparse import Namespace

import numpy as np
import pytest
import torch

from repro.backend.foreign import read_foreign
from repro.errors import InputError

PICKLES_IN_OLD_FORMAT = 5


class MakesAFolder:
    def __init__(self, path):
        self.path = str(path)

    def __reduce__(self):
        return os.makedirs, (self.path,)


def saved(content, zipped=False):
    file = io.BytesIO()
    torch.save(content, file, _use_new_zipfile_serialization=zipped)
    return file.getvalue()


def with_pickle_replaced(content, position, replacement):
    """An old-format file's bytes, with another pickle in place of one of its five."""
    file = io.BytesIO(content)
    bounds = [0]
    for _ in range(PICKLES_IN_OLD_FORMAT):
        list(pickletools.genops(file))
        bounds.append(file.tell())
    return content[: bounds[position]] + replacement + content[bounds[position + 1] :]


@pytest.mark.parametrize("zipped", [True, False])
def test_tensors_and_meta_are_those_that_were_saved(zipped, tmp_path):
    table = torch.arange(24.0).view(4, 6)
    tensors = {
        "table": table,
        "view": table.T[1::2, 1:],
        "parameter": torch.nn.Parameter(table + 1),
        "half": table.half(),
        "bfloat": table.bfloat16(),
        "scalar": torch.tensor(7),
        "empty": torch.zeros(0, 3),
        "looks like the end of a zip file": torch.tensor([*b"PK\x05\x06", *[0] * 18]).byte(),
    }
    meta = {"CLASSES": ("café", "dog"), "config": "model = dict()"}
    others = [Namespace(rate=0.1), np.arange(3), {1, 2}]
    content = {"meta": meta, "state_dict": tensors, "others": others}
    (tmp_path / "a.pth").write_bytes(saved(content, zipped))

    tensors_read, meta_read = read_foreign(tmp_path / "a.pth")

    torch.testing.assert_close(tensors_read, tensors, rtol=0, atol=0)
    assert meta_read == meta


def test_an_old_file_that_is_cut_short_is_refused(tmp_path):
    content = saved({"weight": torch.ones(10)})
    for length in range(0, len(content), 7):
        (tmp_path / "a.pth").write_bytes(content[:length])
        with pytest.raises(InputError, match="damaged"):
            read_foreign(tmp_path / "a.pth")


@pytest.mark.parametrize("zipped", [True, False])
def test_code_among_the_content_is_never_run(zipped, command, tmp_path):
    content = {"state_dict": {}, "meta": MakesAFolder(tmp_path / "ran")}
    (tmp_path / "a.pth").write_bytes(saved(content, zipped))
    assert command("weights import a.pth model.safetensors").status == 2
    assert not (tmp_path / "ran").exists()


@pytest.mark.parametrize("protocol", [2, 5])
@pytest.mark.parametrize("position", range(PICKLES_IN_OLD_FORMAT))
def test_code_in_any_pickle_of_an_old_file_is_never_run(position, protocol, command, tmp_path):
    code = pickle.dumps(MakesAFolder(tmp_path / "ran"), protocol)
    content = with_pickle_replaced(saved({"weight": torch.ones(3)}), position, code)
    (tmp_path / "a.pth").write_bytes(content)
    assert command("weights import a.pth model.safetensors").status == 2
    assert not (tmp_path / "ran").exists()


def test_an_old_file_cannot_have_a_patch_written(tmp_path):
    """`torch.load` writes one for a "module" that asks for it and whose source has changed."""
    attributes = {"dump_patches": True, "__name__": str(tmp_path / "written")}
    state = pickle.dumps((None, attributes), protocol=0).removesuffix(pickle.STOP)
    module = b"ctorch._utils\n_rebuild_parameter\n" + state + pickle.BUILD
    reference = b"(Vmodule\n" + module + b"Vfile.py\nVother source\n" + pickle.TUPLE
    content = with_pickle_replaced(saved({}), 3, reference + pickle.BINPERSID + pickle.STOP)
    (tmp_path / "a.pth").write_bytes(content)
    with pytest.raises(InputError, match="damaged"):
        read_foreign(tmp_path / "a.pth")
    assert not (tmp_path / "written.patch").exists()
