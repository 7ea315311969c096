"""Codes that the release stored still decode, and the same vectors still get the same bytes."""

import pytest
import torch

from tests.released import cases


def fixture(name):
    tensors = cases.stored("codes.safetensors")
    return tensors[f"x/{cases.QUANTIZERS[name][1]}"], tensors[f"codes/{name}"], tensors[f"decoded/{name}"]


@pytest.mark.parametrize("name", cases.QUANTIZERS)
def test_stored_codes_decode_to_the_stored_vectors(name):
    quantizer, (x, codes, decoded) = cases.quantizer(name), fixture(name)
    assert (quantizer.dim, quantizer.bytes_per_vector) == (x.shape[1], codes.shape[1])
    # A trellis's levels are trained, so another processor can move them a little.
    tolerance = (1e-3 if name.startswith("Trellis") else 1e-5) * decoded.norm(dim=1)
    assert ((quantizer.decode(codes) - decoded).norm(dim=1) <= tolerance).all()
    queries = torch.nn.functional.normalize(cases.normal("queries", 3, quantizer.dim))
    assert ((quantizer.inner_product(queries, codes) - queries @ decoded.T).abs() <= tolerance).all()


def test_encoding_gives_the_stored_bytes():
    changed = []
    for name in cases.QUANTIZERS:
        quantizer, (x, codes, decoded) = cases.quantizer(name), fixture(name)
        encoded = quantizer.encode(x)
        assert encoded.dtype == torch.uint8 and encoded.shape == codes.shape, name
        for row in (encoded != codes).any(dim=1).nonzero().flatten().tolist():
            changed.append((name, row))
            error = (quantizer.decode(encoded[row]) - x[row]).norm()
            assert x[row].any(), f"{name} stores the zero vector in other bytes"
            assert error == pytest.approx(float((decoded[row] - x[row]).norm()), rel=0.05), (name, row)
    # On another processor a coordinate at the edge between two levels may round the other way.
    assert len(changed) <= 2, changed
