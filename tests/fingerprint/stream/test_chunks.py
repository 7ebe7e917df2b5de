import numpy as np
from hypothesis import given
from hypothesis import strategies as st

from tests.support.matrices import lay_out, normal
from weightprint.fingerprint.stream.chunks import JOINED_GAP, ChunkPolicy, plan_chunks

ROOMY = ChunkPolicy(8 << 20, 8 << 20)


def reads(matrices, unchosen=(), pace=ROOMY):
    return [span for chunk in plan_chunks(matrices, unchosen, pace) for span, _ in chunk.reads]


def three(gap):
    return lay_out({name: normal(4, 4) for name in "abc"}, gap=gap)[1]


def test_near_ranges_are_joined_and_far_ones_are_not():
    assert len(reads(three(JOINED_GAP - 1)[::-1])) == 1
    assert len(reads(three(JOINED_GAP))) == 3


def test_no_range_crosses_a_tensor_that_was_left_out():
    a, b, c = three(gap=0)
    assert len(reads([a, c])) == 1
    assert reads([a, c], b.spans) == [*a.spans, *c.spans]


@given(
    st.lists(st.tuples(st.integers(1, 20_000), st.integers(1, 3)), min_size=1, max_size=6),
    st.integers(0, 3000),
    st.integers(1, 200_000),
)
def test_every_block_finds_its_bytes_within_the_buffer(shapes, gap, size):
    arrays = {str(n): normal(*shape, dtype=np.float16, seed=n) for n, shape in enumerate(shapes)}
    content, matrices = lay_out(arrays, gap=gap)
    found = dict.fromkeys(arrays, b"")
    for chunk in plan_chunks(matrices, (), ChunkPolicy(size, size)):
        assert chunk.buffer_bytes == size or len(chunk.blocks) == 1
        buffer = memoryview(bytearray(chunk.buffer_bytes))
        for span, place in chunk.reads:
            buffer[place] = content[span.offset : span.offset + span.length]
        for block, (place,) in zip(chunk.blocks, chunk.places, strict=True):
            found[block.matrix.name] += buffer[place]
    assert found == {name: array.tobytes() for name, array in arrays.items()}
