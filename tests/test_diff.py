"""`replay diff`: values of every type, and no claim of identity that is not true."""

import json
import math

import numpy as np
import pytest
import torch
from safetensors.torch import save_file

from replay.checkpoints.tensors import read_tensors

EMBEDDING, OUTPUT = "model.embed_tokens.weight", "lm_head.weight"
pytestmark = pytest.mark.all_cores


@pytest.fixture
def diff(cli, tmp_path):
    """Compares folders that hold these tensors. A lone tensor is named w, and text is a side file."""

    def run(*sides, flags=("--json",)):
        for letter, side in zip("abc", sides, strict=False):
            (folder := tmp_path / letter).mkdir(exist_ok=True)
            entries = side if isinstance(side, dict) else {"w": side}
            tensors = {name: each.clone() for name, each in entries.items() if not isinstance(each, str)}
            save_file(tensors, folder / "model.safetensors")
            for name in entries.keys() - tensors.keys():
                (folder / name).parent.mkdir(exist_ok=True)
                (folder / name).write_text(entries[name])
        base = ["--base", tmp_path / "c"] if len(sides) == 3 else []
        ran = cli("diff", tmp_path / "a", tmp_path / "b", *base, "--source", tmp_path, *flags)
        assert "NaN," not in ran.out and "Infinity" not in ran.out
        return ran

    return run


def of(dtype, *values):
    return torch.tensor(values, dtype=torch.float32 if dtype.is_floating_point and dtype.itemsize < 8 else dtype).to(
        dtype
    )


@pytest.mark.parametrize(
    ("first", "second", "shown", "gap"),
    [
        (of(torch.float8_e4m3fn, 1, 1.5), of(torch.float8_e4m3fn, 1, -1.5), "1.5, found -1.5", 3),
        (of(torch.float8_e5m2, 1, 1.5), of(torch.bfloat16, 1, -2), "1.5, found -2", 3.5),
        (of(torch.float8_e8m0fnu, 1, 4), of(torch.float8_e8m0fnu, 1, 0.5), "4, found 0.5", 3.5),
        (of(torch.int8, 1, -1), of(torch.int8, 1, 1), "-1, found 1", 2),
        (of(torch.int8, 1, -1), of(torch.uint8, 1, 255), "-1, found 255", 256),
        (of(torch.int16, 1, -300), of(torch.int32, 1, 300), "-300, found 300", 600),
        (of(torch.int64, 1, 2**62), of(torch.int64, 1, 2**62 + 1), f"{2**62}, found {2**62 + 1}", 1),
        (of(torch.int64, 1, 2**53 + 1), of(torch.float64, 1, 2**53), f"{2**53 + 1}, found", 1),
        (of(torch.int64, 1, -(2**63)), of(torch.uint64, 1, 2**63), f"found {2**63}", 2**64),
        (of(torch.bool, 1, 1), of(torch.bool, 1, 0), "1, found 0", 1),
        (of(torch.complex64, 1, 3j), of(torch.complex64, 1, 4), "3j, found (4+0j)", 5),
        (of(torch.bfloat16, 1, 1), of(torch.float32, 1, 1 + 2**-20), "1, found 1.00000095", 2**-20),
        (of(torch.float64, 1, 1), of(torch.float64, 1, 1 + 2**-50), "1.0, found 1.0000000000000009", 2**-50),
        (of(torch.bfloat16, 1, 2), of(torch.bfloat16, 1, math.nan), "2, found nan", None),
        (of(torch.float16, 1, math.inf), of(torch.float32, 1, -math.inf), "inf, found -inf", None),
        (of(torch.float64, 1, 1e308), of(torch.float64, 1, -1e308), "1e+308, found -1e+308", None),
    ],
)
def test_values_are_compared_as_numbers(diff, first, second, shown, gap):
    ran = diff(first, second, first)
    (row,) = ran.report["diff"]["tensors"]
    assert (ran.code, row["differing"], row["moved"], row["largest_gap"]) == (1, 1, 1, gap)
    assert row["example"].startswith("w[1] expected ") and shown in row["example"]
    assert (ran.report["weights"]["update_cosine"] is None) == (gap is None)


@pytest.mark.parametrize(
    ("dtype", "raw", "values"),
    [("F4", [0xB3, 0x70], [1.5, -1.5, 0, 6]), ("F6_E2M3", [0x0C, 0x0B, 0x7C], [1.5, -1.5, 0, 7.5])],
)
def test_packed_floats_are_read(tmp_path, dtype, raw, values):
    header = json.dumps({"w": {"dtype": dtype, "shape": [4], "data_offsets": [0, len(raw)]}}).encode()
    (file := tmp_path / "w.safetensors").write_bytes(len(header).to_bytes(8, "little") + header + bytes(raw))
    tensor = read_tensors(file, "")["w"]
    np.testing.assert_array_equal(tensor.values(), values)
    np.testing.assert_array_equal(tensor.values(1, 4), values[1:])


def test_nan_is_shown_before_any_other_gap(diff):
    first = {"many": torch.zeros(3), "w": torch.zeros(3)}
    ran = diff(first, {"many": torch.ones(3), "w": torch.tensor([1, math.nan, 0])}, flags=())
    assert "1 of them by NaN or an infinity" in ran.out and "NaN or infinite" in ran.out
    assert ran.out.index("w[1] expected 0, found nan") < ran.out.index("many[0]")


ONES = torch.ones(2, 2)
TIED = {"config.json": '{"tie_word_embeddings": true}'}


@pytest.mark.parametrize(
    ("first", "second", "check_id", "words"),
    [
        (ONES, ONES.bfloat16(), "diff.storage", "F32 in A and BF16 in B"),
        (ONES * 0, ONES * -0.0, "diff.storage", "-0 against 0"),
        (ONES * math.nan, (ONES * math.nan).half(), "diff.storage", "both hold NaN"),
        ({"w": ONES, "mtp.fc.weight": ONES}, ONES, "diff.storage", "mtp.fc.weight"),
        (TIED | {EMBEDDING: ONES, OUTPUT: ONES}, TIED | {EMBEDDING: ONES}, "diff.storage", OUTPUT),
        (TIED | {OUTPUT: ONES}, TIED | {EMBEDDING: ONES}, "diff.storage", OUTPUT),
        *(
            ({"w": ONES, name: "{}"}, {"w": ONES, name: "[]"}, "diff.files", f"other files differ: {name}")
            for name in ("config.json", "adapter_config.json", "README.md", "1_Pooling/config.json", "x.safetensors")
        ),
        (ONES, {"w": ONES, "._model.safetensors": "sidecar"}, "diff.files", "in B, ignored"),
    ],
)
def test_equal_values_are_not_identical_files(diff, first, second, check_id, words):
    ran = diff(first, second)
    assert (ran.code, ran.report["verdict"], ran.report["diff"]["differing"]) == (0, "consistent", 0)
    assert (ran.check(check_id)["status"], "identical" in ran.out) == ("warn", False)
    assert words in ran.check(check_id)["detail"]


def test_two_folders_need_no_source(cli, tmp_path, monkeypatch):
    monkeypatch.setenv("REPLAY_SOURCE", str(tmp_path / "gone"))
    save_file({"w": torch.ones(2)}, tmp_path / "model.safetensors")
    assert cli("diff", tmp_path, tmp_path).code == 0


def test_equal_folders_are_exact(diff):
    side = {"w": ONES, "README.md": "the same"}
    report = diff(side, side).report
    assert (report["verdict"], report["summary"]) == ("exact", ["The files are identical."])


@pytest.mark.parametrize(
    ("first", "second"),
    [
        (ONES, torch.ones(4)),
        ({EMBEDDING: ONES, OUTPUT: ONES}, {EMBEDDING: ONES}),
        (TIED | {EMBEDDING: ONES, OUTPUT: 2 * ONES}, TIED | {EMBEDDING: ONES}),
    ],
)
def test_a_tensor_that_the_model_would_miss_is_a_difference(diff, first, second):
    ran = diff(first, second)
    assert (ran.code, "missing, extra or of another shape" in ran.report["summary"][0]) == (1, True)


def test_updates_are_compared_on_a_base_of_another_type(diff):
    base = of(torch.bfloat16, 1, 1, 1, math.nan)
    weights = diff(of(torch.float32, 1, 2, 2, math.nan), of(torch.float16, 1, 2, 1, math.nan), base).report["weights"]
    assert (weights["moved"], weights["differing"], weights["update_cosine"]) == (2, 1, pytest.approx(0.5**0.5))
    diff(ONES, ONES, base).assert_refused("give --base their common head")
