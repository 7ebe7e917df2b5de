"""Small writers of PyTorch's files. benchmarks/containers_writers.py checks against torch's."""

import io
import pickle
import struct
import zipfile
from dataclasses import dataclass

import numpy as np

STORAGES = {
    **{"float64": "Double", "float32": "Float", "float16": "Half", "bfloat16": "BFloat16"},
    **{"int64": "Long", "uint8": "Byte", "bool": "Bool"},
}
MAGIC = 0x1950A86A20F9469CFC6C


@dataclass(frozen=True)
class Name:
    dotted: str


@dataclass(frozen=True, eq=False)
class Call:
    dotted: str
    args: tuple = ()
    state: object = None


@dataclass(frozen=True, eq=False)
class Storage:
    array: np.ndarray


class Writer:
    """Pickles an array as torch does a tensor: as a view of the array that owns its memory."""

    def __init__(self):
        self.storages = {}

    def dumps(self, value):
        return b"\x80\x02" + self.opcodes(value) + b"."

    def opcodes(self, value):
        match value:
            case Name(dotted):
                return b"c%s\n%s\n" % tuple(dotted.encode().rsplit(b".", 1))
            case Call(dotted, args, state):
                built = b"" if state is None else self.opcodes(state) + b"b"
                return self.opcodes(Name(dotted)) + self.opcodes(args) + b"R" + built
            case np.ndarray():
                return self.opcodes(tensor(value))
            case Storage(array):
                key, _ = self.storages.setdefault(id(array), (str(len(self.storages)), array))
                kind = STORAGES.get(array.dtype.name)
                name = f"torch.{kind}Storage" if kind else "torch.storage.UntypedStorage"
                count = array.size if kind else array.nbytes
                return self.opcodes(("storage", Name(name), key, "cpu", count)) + b"Q"
            case dict():
                return b"}(" + b"".join(self.opcodes(x) for p in value.items() for x in p) + b"u"
            case tuple() | list():
                end = b"t" if isinstance(value, tuple) else b"l"
                return b"(" + b"".join(map(self.opcodes, value)) + end
            case str():
                return b"X" + struct.pack("<I", len(value.encode())) + value.encode()
        return pickle.dumps(value, 2)[2:-1]


def tensor(array):
    owner = array if array.base is None else array.base
    offset = (array.ctypes.data - owner.ctypes.data) // array.itemsize
    strides = tuple(stride // array.itemsize for stride in array.strides)
    args = (Storage(owner), offset, array.shape, strides, False, Call("collections.OrderedDict"))
    if array.dtype.name in STORAGES:
        return Call("torch._utils._rebuild_tensor_v2", args)
    return Call("torch._utils._rebuild_tensor_v3", (*args, Name(f"torch.{array.dtype.name}")))


def archive(members, compression=zipfile.ZIP_STORED):
    content = io.BytesIO()
    with zipfile.ZipFile(content, "w", compression) as written:
        for name, data in members.items():
            written.writestr(zipfile.ZipInfo(f"archive/{name}"), data, compression)
    return content.getvalue()


def zipped(value, members=None, **options):
    writer = Writer()
    pickled = writer.dumps(value)
    data = {f"data/{key}": array.tobytes("A") for key, array in writer.storages.values()}
    return archive({"data.pkl": pickled, **data, **(members or {})}, **options)


def legacy(value, little_endian=True):
    writer = Writer()
    pickles = [
        writer.dumps(part) for part in (MAGIC, 1001, {"little_endian": little_endian}, value)
    ]
    storages = dict(writer.storages.values())
    data = (struct.pack("<Q", array.size) + array.tobytes("A") for array in storages.values())
    return b"".join([*pickles, writer.dumps(list(storages)), *data])


def distributed(tensors, ranks=3, axis=0, edit=lambda chunks: chunks):
    """The files of a folder. `tensors` maps each path of keys to an array."""

    def record(kind, **fields):
        return Call(f"torch.distributed.checkpoint.metadata.{kind}", (), fields)

    def size(values):
        return Call("torch.Size", (tuple(values),))

    files, entries, places = {f"__{rank}_0.distcp": b"" for rank in range(ranks)}, {}, {}
    for path, array in tensors.items():
        key, chunks, start = ".".join(path), [], [0] * array.ndim
        for file, part in zip(files, np.array_split(array, ranks, axis), strict=True):
            data = zipped(part.copy())
            place = {"relative_path": file, "offset": len(files[file]), "length": len(data)}
            places[record("MetadataIndex", fqn=key, offset=size(start))] = record("Info", **place)
            chunks.append(record("Chunk", offsets=size(start), sizes=size(part.shape)))
            files[file] += data
            start[axis] += part.shape[axis]
        entries[key] = record("Tensor", size=size(array.shape), chunks=edit(chunks))
    paths = {".".join(path): path for path in tensors}
    root = record("Metadata", state_dict_metadata=entries, planner_data=paths, storage_data=places)
    return files | {".metadata": b"\x80\x03" + Writer().dumps(root)[2:]}
