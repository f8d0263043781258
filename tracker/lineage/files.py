"""Reads the digests of the tensors in checkpoint files, with no torch, and sees what is damaged."""

import io
import json
import math
import pickle
import zipfile
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, field
from itertools import islice
from pathlib import Path
from typing import IO, Any

import msgspec
import numpy as np

from tracker.analysis import phrases
from tracker.analysis.majority import group_by
from tracker.errors import UsageError
from tracker.lineage.pickles import InertUnpickler, TensorView
from tracker.runners.probe.checksums.arrays import measure_arrays

MAX_FILES = 20_000
_MAX_EXPANDED_BYTES = 64 << 20  # of a tensor that repeats its storage's values
_ZIP, _LEGACY = b"PK\x03\x04", b"\x8a\x0a\x6c\xfc\x9c\x46\xf9\x20\x6a\xa8\x50\x19"
_SUFFIXES = {".pt", ".pth", ".ckpt", ".safetensors"}
# A damaged pickle or header can fail in any of these ways.
_MALFORMED = (
    *(pickle.UnpicklingError, zipfile.BadZipFile, EOFError, ValueError, TypeError, LookupError),
    *(AttributeError, OverflowError, MemoryError, NotImplementedError, msgspec.DecodeError),
)


class _Damaged(Exception):
    """Its message completes a sentence about the file."""


@dataclass
class CheckpointFile:
    """A file, or the folder of `torch.distributed.checkpoint`."""

    path: Path
    bytes: int | None = None
    digests: set[int] = field(default_factory=set)
    damage: list[str] = field(default_factory=list)

    def read(self, name: str, digests: Iterable[int]) -> None:
        """Keeps what comes before the damage, which may still show who wrote it."""
        try:
            self.digests.update(digests)
        except _Damaged as damage:
            self.damage.append(f"{name} {damage}.")
        except _MALFORMED:
            self.damage.append(f"{name} is damaged or cut short.")


def read_checkpoint(path: Path) -> list[CheckpointFile]:
    """The file at `path`, or every checkpoint file in the folder."""
    if path.suffix == ".distcp" or path.name == ".metadata":
        path = path.parent
    paths = sorted(islice(path.rglob("*"), MAX_FILES + 1)) if path.is_dir() else [path]
    if len(paths) > MAX_FILES:
        raise UsageError(f"{path} holds over {MAX_FILES:,} files. Give one checkpoint's folder.")
    paths = [one for one in paths if one.is_file()]
    folders = {one.parent for one in paths if one.suffix == ".distcp" or one.name == ".metadata"}
    files = [_read_distributed(folder) for folder in sorted(folders)]
    files += filter(None, (_read_file(one) for one in paths if one.suffix != ".distcp"))
    if not files:
        raise UsageError(
            f"{path} {'holds' if path.is_dir() else 'is'} no checkpoint of torch.save, safetensors "
            "or torch.distributed.checkpoint."
        )
    for index in (one for one in paths if one.name.endswith(".index.json")):
        beside = next((file for file in files if file.path.parent == index.parent), files[0])
        beside.read(index.name, _indexed(index))
    return files


def _read_file(path: Path) -> CheckpointFile | None:
    file = CheckpointFile(path, path.stat().st_size)
    with path.open("rb") as stream:
        if reader := _reader(stream):
            file.read(path.name, reader(stream))
        elif path.suffix in _SUFFIXES and not any(stream.read(16)):
            file.damage.append(f"{path.name} is empty, or begins with zeros.")
    return file if file.digests or file.damage else None


def _reader(stream: IO[bytes]) -> Callable[[IO[bytes]], Iterator[int]] | None:
    start = stream.read(32)
    stream.seek(0)
    if start.startswith(_ZIP):
        return _zip
    if start[5:9] == b"\0\0\0{":
        return _safetensors
    return _legacy if _LEGACY in start else None


def _zip(stream: IO[bytes]) -> Iterator[int]:
    """What `torch.save` writes: a pickle, and a member for each storage."""
    with zipfile.ZipFile(stream) as archive:
        members = {one.filename.partition("/")[2]: one for one in archive.infolist()}
        if "data.pkl" not in members:
            return

        def read(name: str) -> bytes:
            member = members[name]
            if member.compress_type != zipfile.ZIP_STORED:
                raise UsageError("the checkpoint has been compressed, which torch.save never does.")
            if not member.CRC:  # torch can be told to write none
                del member.CRC
            return archive.read(member)

        unpickler = InertUnpickler(io.BytesIO(read("data.pkl")))
        unpickler.load()
        failed = 0
        for key, views in group_by(unpickler.tensors, lambda view: view.storage.key).items():
            try:
                yield from _digests(read(f"data/{key}"), views)
            except zipfile.BadZipFile:
                failed += len(views)
        if failed:
            raise _Damaged(
                f"is damaged: the bytes of {phrases.count(failed, 'tensor')} have changed"
            )


def _legacy(stream: IO[bytes]) -> Iterator[int]:
    """torch's format before 1.6: five pickles, then each storage after its number of elements."""
    pickles = [InertUnpickler(stream) for _ in range(5)]
    *_, keys = [one.load() for one in pickles]
    views = group_by(pickles[3].tensors, lambda view: view.storage.key)
    for key in keys:
        size = int.from_bytes(_exactly(stream, 8), "little") * pickles[3].storages[key].itemsize
        yield from _digests(_exactly(stream, size), views.get(key, []))


class _Entry(msgspec.Struct):
    shape: list[int]
    data_offsets: tuple[int, int]


def _safetensors(stream: IO[bytes]) -> Iterator[int]:
    header = json.loads(_exactly(stream, int.from_bytes(stream.read(8), "little")))
    header.pop("__metadata__", None)
    entries, start = msgspec.convert(header, dict[str, _Entry]).values(), stream.tell()
    for entry in sorted(entries, key=lambda entry: entry.data_offsets):
        first, end = entry.data_offsets
        stream.seek(start + first)
        itemsize = max(1, (end - first) // max(1, math.prod(entry.shape)))
        yield _digest(np.frombuffer(_exactly(stream, end - first), f"V{itemsize}"))


def _read_distributed(folder: Path) -> CheckpointFile:
    checkpoint = CheckpointFile(folder)
    places: list[dict[str, Any]] = []

    def list_items(metadata: Path) -> Iterator[int]:
        unpickler = InertUnpickler(io.BytesIO(metadata.read_bytes()))
        unpickler.load()
        places.extend(s for s in unpickler.states if isinstance(s, dict) and "relative_path" in s)
        yield from ()

    # Ranks that save without collectives write one each.
    for metadata in (found := sorted(folder.glob("*.metadata"))):
        checkpoint.read(metadata.name, list_items(metadata))
    if not found:
        checkpoint.damage.append(f"{folder.name} has no .metadata, so its save never finished.")
    if any(place.get("transform_descriptors") for place in places):
        raise UsageError(f"{folder} was written with a compression or encryption extension.")
    for name, items in group_by(
        places, lambda place: Path(str(place["relative_path"])).name
    ).items():
        checkpoint.read(name, _distcp(folder / name, items))
    return checkpoint


def _distcp(path: Path, items: list[dict[str, Any]]) -> Iterator[int]:
    """What `torch.save` wrote for each item, one after another."""
    if not path.is_file():
        raise _Damaged("is missing")
    with path.open("rb") as stream:
        if _reader(stream) is _safetensors:
            yield from _safetensors(stream)
            return
        for item in items:
            stream.seek(item["offset"])
            yield from _zip(io.BytesIO(_exactly(stream, item["length"])))


def _indexed(index: Path) -> Iterator[int]:
    """Hugging Face lists the files of a large model."""
    names = set(json.loads(index.read_bytes()).get("weight_map", {}).values())
    if missing := sorted(name for name in names if not (index.parent / name).is_file()):
        raise _Damaged(f"lists files that are missing: {phrases.listed(missing)}")
    yield from ()


def _exactly(stream: IO[bytes], size: int) -> bytes:
    position = stream.tell()
    if not 0 <= size <= stream.seek(0, io.SEEK_END) - position:
        raise _Damaged("is cut short")
    stream.seek(position)
    return stream.read(size)


def _digests(storage: bytes, views: list[TensorView]) -> Iterator[int]:
    for _, itemsize, offset, shape, strides in views:
        if (size := math.prod(shape) * itemsize) == 0:
            yield 0
        elif size <= max(len(storage), _MAX_EXPANDED_BYTES):
            steps = [stride * itemsize for stride in strides]
            yield _digest(np.ndarray(shape, f"V{itemsize}", storage, offset * itemsize, steps))


def _digest(values: np.ndarray) -> int:
    """It depends on the size of the elements, and not on their type."""
    kind = f"int{8 * min(values.itemsize, 8)}"
    return measure_arrays([(values.ravel().view(kind), kind)]).digests[0]
