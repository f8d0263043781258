"""A file read without torch gives the digests that the probe takes of its tensors."""

import os
import pickle
import random
import zipfile

import pytest
import safetensors.torch
import torch

from tracker.errors import UsageError
from tracker.lineage.files import read_checkpoint
from tracker.runners.probe.checksums.dispatch import measure

DTYPES = "float32 bfloat16 float16 float64 float8_e4m3fn complex64 int64 uint8 bool"


@pytest.fixture
def tensors():
    values = torch.rand(6, 700, generator=torch.Generator().manual_seed(0)) * 9
    return {name: (values * 1).to(getattr(torch, name)) for name in DTYPES.split()}


def digests(tensors):
    return set(measure(list(tensors)).digests)


def read(path):
    (file,) = read_checkpoint(path)
    return file.digests, file.damage


def legacy(tensors, path):
    tensors.pop("float8_e4m3fn", None)
    torch.save(tensors, path, _use_new_zipfile_serialization=False)


WRITERS = [torch.save, safetensors.torch.save_file, legacy]


@pytest.mark.parametrize("write", WRITERS)
def test_every_dtype_has_the_probes_digest(tmp_path, tensors, write):
    write(tensors, tmp_path / "no-suffix")
    assert read(tmp_path / "no-suffix") == (digests(tensors.values()), [])


def test_views_and_whole_modules_are_read(tmp_path, tensors):
    base, module = (
        tensors["float32"],
        torch.nn.Conv2d(3, 4, 2).to(memory_format=torch.channels_last),
    )
    marked = base * 2
    marked.note = "a tensor with an attribute is pickled in another way"
    views = [base.T, base[2:4, ::3], base[0, 0], base[:0], base[0].expand(3, -1), marked]
    torch.save({"views": views, "module": module, "set": {1}}, tmp_path / "a.pt")
    assert read(tmp_path / "a.pt") == (digests([*views, *module.parameters()]), [])


def test_a_file_without_crcs_is_not_damaged(tmp_path, tensors):
    with torch.utils.serialization.config.patch({"save.compute_crc32": False}):
        torch.save(tensors, tmp_path / "a.pt")
    assert read(tmp_path / "a.pt") == (digests(tensors.values()), [])


def test_no_code_in_the_file_is_run(tmp_path, tensors):
    class MakesFolder:
        def __reduce__(self):
            return os.mkdir, (str(tmp_path / "made"),)

    torch.save({"code": MakesFolder(), **tensors}, tmp_path / "a.pt")
    (tmp_path / "dcp").mkdir()
    (tmp_path / "dcp" / ".metadata").write_bytes(pickle.dumps(MakesFolder()))
    assert read(tmp_path / "a.pt") == (digests(tensors.values()), [])
    assert read(tmp_path / "dcp") == (set(), [])
    assert not (tmp_path / "made").exists()


@pytest.mark.parametrize("write", WRITERS)
def test_a_file_cut_anywhere_is_damaged_and_a_changed_one_never_crashes(tmp_path, tensors, write):
    path, chance = tmp_path / "a.pt", random.Random(0)
    write({key: value[0, :5].clone() for key, value in tensors.items()}, path)
    whole = path.read_bytes()
    for size in [0, *range(20, len(whole), 37)]:
        path.write_bytes(whole[:size])
        assert read(path)[1], size
    for _ in range(300):
        changed = bytearray(whole)
        changed[chance.randrange(20, len(whole))] = chance.randrange(256)
        path.write_bytes(changed)
        try:
            assert any(read(path))
        except UsageError as error:
            assert "checkpoint" in str(error)


def test_other_files_are_refused(tmp_path):
    (tmp_path / "notes.txt").write_text("no weights here")
    with zipfile.ZipFile(tmp_path / "a.zip", "w") as archive:
        archive.write(tmp_path / "notes.txt")
    for path in (tmp_path, *tmp_path.iterdir()):
        with pytest.raises(UsageError, match="no checkpoint"):
            read_checkpoint(path)


def test_a_file_that_an_index_lists_must_be_there(tmp_path, tensors):
    safetensors.torch.save_file(tensors, tmp_path / "1.safetensors")
    index = '{"weight_map": {"a": "1.safetensors", "b": "2.safetensors"}}'
    (tmp_path / "model.safetensors.index.json").write_text(index)
    (damage,) = read(tmp_path)[1]
    assert damage.endswith("missing: 2.safetensors.")
