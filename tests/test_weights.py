import numpy as np
from hypothesis import given
from hypothesis import strategies as st

from quantkit.formats.checkpoint import is_finite
from quantkit.weights import BFLOAT16, QuantizedWeight, Scheme, pack, unpack

seeds = st.integers(0, 2**32 - 1)


def test_the_first_code_is_in_the_lowest_bits():
    assert pack(np.arange(8), 4).tolist() == [0x76543210]
    assert pack(np.arange(1, 5), 8).tolist() == [0x04030201]


@given(st.sampled_from([4, 8]), st.integers(1, 5), st.integers(1, 70), seeds)
def test_unpack_undoes_pack(bits, rows, columns, seed):
    codes = np.random.default_rng(seed).integers(2**bits, size=(rows, columns))
    assert np.array_equal(unpack(pack(codes, bits), bits)[:, :columns], codes)


@given(st.sampled_from([2, 3, 4, 8]), seeds)
def test_unpack_reads_one_stream_of_bits(bits, seed):
    codes = np.random.default_rng(seed).integers(2**bits, size=64).tolist()
    stream = sum(code << bits * index for index, code in enumerate(codes))
    assert unpack(np.frombuffer(stream.to_bytes(8 * bits, "little"), np.int32), bits).tolist() == codes


def test_dequantize_applies_zeros_signed_scales_and_order():
    scheme = Scheme(4, 4, symmetric=False, act_order=True)
    scales, zeros = np.array([[0.5, -2]], np.float16), np.array([[0, 15]], np.uint8)
    weight = QuantizedWeight(scheme, pack(np.arange(8)[None], 4), scales, zeros, np.arange(8)[::-1])
    assert weight.dequantize().tolist() == [[16, 18, 20, 22, 1.5, 1, 0.5, 0]]


def test_is_finite_agrees_with_numpy_on_every_16_bit_float():
    for dtype in (np.dtype(np.float16), BFLOAT16):
        values = np.arange(2**16, dtype=np.uint16).view(dtype)
        with np.errstate(invalid="ignore"):
            finite = np.isfinite(values.astype(np.float32))
        assert is_finite(values[finite])
        assert not any(is_finite(np.array([1, value], dtype)) for value in values[~finite])
