"""A small writer of ONNX files. benchmarks/containers_writers.py checks against onnx itself."""

TYPES = {"float32": 1, "uint8": 2, "int8": 3, "int64": 7, "float16": 10, "float8_e4m3fn": 17}


def varint(value):
    return bytes([value & 0x7F | 0x80]) + varint(value >> 7) if value > 0x7F else bytes([value])


def field(number, value):
    if isinstance(value, int):
        return varint(number << 3) + varint(value)
    data = value.encode() if isinstance(value, str) else value
    return varint(number << 3 | 2) + varint(len(data)) + data


def tensor(name, array, data_field=9, **external):
    head = b"".join(field(1, n) for n in array.shape) + field(2, TYPES[array.dtype.name])
    entries = b"".join(field(13, field(1, k) + field(2, str(v))) for k, v in external.items())
    data = entries + field(14, 1) if external else field(data_field, array.tobytes())
    return head + field(8, name) + data


def node(operator, inputs, output, name="", attribute=b""):
    edges = b"".join(field(1, value) for value in inputs) + field(2, output)
    return edges + field(3, name) + field(4, operator) + field(5, attribute)


def graph(tensors=(), nodes=()):
    return b"".join([*(field(1, one) for one in nodes), *(field(5, one) for one in tensors)])


def model(tensors=(), nodes=()):
    return field(1, 8) + field(2, "tests") + field(7, graph(tensors, nodes))
