"""MindSpore's files, against its schema. test_frameworks.py has MindSpore itself judge them."""

import math
import zlib

import pytest
import torch

import chatglm
from formats import as_plain, assert_same_tensors, convert, refusal
from program import succeeded, the_error
from tiny_models import read_json, read_tensors, write_checkpoint

# Protobuf's own encoding of the tensor w, Float16 [[1, 2]].
VECTOR = bytes.fromhex("0a180a0177121308010802 1207466c6f61743136 1a04003c0040")
TYPES = {"Float16": torch.float16, "Float32": torch.float32, "BFloat16": torch.bfloat16}


def varint(number):
    return bytes([number]) if number < 128 else bytes([number & 127 | 128]) + varint(number >> 7)


def field(key, content):
    return bytes([key]) + varint(len(content)) + content


def record(name, dims, kind, data):
    return field(10, field(10, name) + field(18, dims + field(18, kind) + field(26, data)))


def fields(data):
    at = 0
    while at < len(data):
        key, number, shift = data[at], 0, 0
        while shift == 0 or data[at] >= 128:
            at += 1
            number, shift = number | (data[at] & 127) << shift, shift + 7
        at += 1 + (0 if key == 8 else number)
        yield key, number if key == 8 else data[at - number : at]


def read(path):
    tensors = {}
    for _, value in fields(path.read_bytes()):
        (_, name), (_, proto) = fields(value)
        *dims, kind, data = (content for _, content in fields(proto))
        flat = torch.frombuffer(bytearray(data), dtype=TYPES[kind.decode()])
        tensors[name.decode()] = flat.reshape(dims)
    return tensors


def to_mindspore(program, source, *options, flags=(), **more):
    words = [word for option in options for word in ("--option", option)]
    return convert(program, source, "mindspore", *words, *flags, name="model.ckpt", **more)


@pytest.fixture(scope="module")
def source(tmp_path_factory):
    folder = tmp_path_factory.mktemp("chatglm")
    single = chatglm.write_chatglm(folder / "float")
    tensors = {name: tensor.bfloat16() for name, tensor in read_tensors(single).items()}
    return write_checkpoint(
        folder / "model", read_json(single / "config.json"), tensors, 2, "torch_dtype"
    )


def test_the_vector_and_its_crc(program, tmp_path):
    tensors = {"w": torch.tensor([[1, 2]], dtype=torch.float16)}
    source = write_checkpoint(tmp_path / "model", {}, tensors)
    assert to_mindspore(program, source).read_bytes() == VECTOR
    checked = to_mindspore(program, source, "crc=true")
    assert checked.read_bytes() == VECTOR + b"crc_num" + (0x85CEEAE5).to_bytes(10, "big")
    assert_same_tensors(as_plain(program, checked), tensors)


def test_slices_scalars_and_other_records_are_read(program, tmp_path):
    matrix = torch.rand(3, 200)
    data, one = matrix.numpy().tobytes(), torch.tensor(1.0)
    packed = field(10, varint(3) + varint(200))
    content = b"".join(
        record(b"sliced", packed, b"Float32", part) for part in (data[:1001], data[1001:])
    )
    for name, dims, kind in [
        (b"old", b"\x08\0", b"Float32"),
        (b"new", b"", b"Float32"),
        (b"wide", b"", b"BFloat16"),
    ]:
        content += record(name, dims, kind, one.numpy().tobytes())
    content += record(b"text", b"\x08\0", b"str", b"a\0\0\0") + record(
        b"random_op", b"", b"UInt8", b"abc"
    )
    (tmp_path / "a.ckpt").write_bytes(content)
    expected = {"sliced": matrix, "old": one, "new": one, "wide": one}
    assert_same_tensors(as_plain(program, tmp_path / "a.ckpt"), expected)


def test_chatglm_gets_the_old_converters_result(program, source):
    output = to_mindspore(program, source, ranks=2)
    assert output.read_bytes() == to_mindspore(program, source).read_bytes()
    found, tensors = read(output), read_tensors(source)
    renamed = {
        n.replace("word_embeddings.weight", "embedding_table"): t.half() for n, t in tensors.items()
    }
    assert_same_tensors(found, renamed)
    block = ["input_layernorm.weight", f"{chatglm.FUSED}.weight", f"{chatglm.FUSED}.bias"]
    block += ["self_attention.dense.weight", "post_attention_layernorm.weight"]
    block += ["mlp.dense_h_to_4h.weight", "mlp.dense_4h_to_h.weight"]
    order = ["embedding.embedding_table", "rotary_pos_emb.inv_freq"]
    order += [f"encoder.layers.{i}.{name}" for i in range(2) for name in block]
    order += ["encoder.final_layernorm.weight", "output_layer.weight"]
    assert list(found) == [f"transformer.{name}" for name in order]

    def lines(of):
        return [f"{name} {tensor.shape} {tensor.dtype}" for name, tensor in of.items()]

    assert output.with_name("check_pt_ckpt.txt").read_text().splitlines() == lines(found)
    del tensors[chatglm.INV_FREQ]
    assert sorted(output.with_name("pt_ckpt.txt").read_text().splitlines()) == sorted(
        lines(tensors)
    )


def test_the_later_names(program, source):
    expected, size = {}, chatglm.CONFIG["kv_channels"]
    for name, tensor in read_tensors(source).items():
        if chatglm.FUSED in name:
            for part, rows in zip("qkv", tensor.split([4 * size, 2 * size, 2 * size]), strict=True):
                heads = rows.unflatten(0, (-1, size))
                turned = torch.cat([heads[:, 0::2], heads[:, 1::2]], 1).flatten(0, 1)
                expected[name.replace("query_key_value", f"w{part}")] = (
                    rows if part == "v" else turned
                )
        elif "dense_h_to_4h" in name:
            for side, rows in zip(("left", "right"), tensor.chunk(2), strict=True):
                expected[name.replace("h_to_4h", side)] = rows
        elif name != chatglm.INV_FREQ:
            expected[name.replace("word_embeddings.weight", "embedding_weight")] = tensor
    options = ["names=later", "qkv_concat=false", "mlp_concat=false", "use_rearrange_rope=true"]
    assert_same_tensors(
        read(to_mindspore(program, source, *options, flags=["--dtype", "bfloat16"])), expected
    )
    assert len(read(to_mindspore(program, source, "names=later"))) == len(read_tensors(source)) - 1


def test_what_cannot_be_written_is_named(program, source, tmp_path):
    def refused(folder, *flags, name="a.ckpt"):
        return refusal(program, folder, "mindspore", *flags, name=name)

    assert "end in .ckpt" in refused(source, name="model")
    assert "later names only" in refused(source, "--option", "qkv_concat=false")
    assert "did you mean 'format_options.crc'" in refused(source, "--option", "crk=true")
    empty = write_checkpoint(tmp_path / "empty", {}, {"w": torch.empty(0)})
    assert "'w' is F32 [0]" in refused(empty)

    tensors, name = read_tensors(source), "transformer.output_layer.weight"
    tensors[name][5, 5] = math.pow(2, 17)
    large = write_checkpoint(tmp_path / "large", read_json(source / "config.json"), tensors)
    assert f"'{name}' holds 131072, which is too large for float16" in refused(large)

    earlier = to_mindspore(program, source)
    beside = ["convert", source, earlier.with_name("b.ckpt"), "--to", "mindspore"]
    assert "an earlier conversion" in the_error(program.run(*beside))
    succeeded(program.run(*beside, "--overwrite"))
    (tmp_path / "pt_ckpt.txt").write_text("Mine.")
    assert "in the way" in the_error(
        program.run("convert", source, tmp_path / "a.ckpt", "--to", "mindspore")
    )


DAMAGED = {
    "is truncated": VECTOR[:-1],
    "shape calls for 8": record(b"w", b"\x08\2", b"Float32", b"half"),
    "does not match its CRC": VECTOR + b"crc_num" + (zlib.crc32(VECTOR) ^ 1).to_bytes(10, "big"),
    "is encrypted": bytes(range(200, 100, -1)),
    "hash-table": field(10, field(10, b"w") + field(26, b"")),
    "Int4": record(b"w", b"", b"Int4", b"a"),
    "which no tensor may be": record("café".encode("latin-1"), b"", b"Bool", b"\1"),
    'named "__metadata__"': record(b"__metadata__", b"", b"Bool", b"\1"),
    "twice": VECTOR + record(b"v", b"", b"Bool", b"\1") + VECTOR,
}


@pytest.mark.parametrize(("message", "content"), DAMAGED.items(), ids=DAMAGED)
def test_what_cannot_be_read_is_named(program, tmp_path, message, content):
    (tmp_path / "a.ckpt").write_bytes(content)
    assert message in refusal(program, tmp_path / "a.ckpt", "hf")
