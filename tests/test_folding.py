"""The fold, against a reference in fractions, the safetensors library and the published vectors."""

import hashlib
import json
import math
import os
import signal
import threading
from fractions import Fraction
from functools import cache

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from safetensors.torch import save, save_file

from replay.checkpoints.checkpoint import Checkpoint
from replay.checkpoints.folders import hash_files
from replay.checkpoints.tensors import StoredTensor, read_tensors
from replay.errors import InputError
from replay.folding import blocks
from replay.folding.adapter import InvalidFoldError, LowRank, pair_factors
from replay.folding.fold import Folded, fold, require_fit
from replay.folding.layout import shard_of_part, shards_of, split_into_parts
from replay.folding.product import exact_product, fast_product
from replay.hashing import digest, sha256
from replay.progress import Progress
from tests.helpers import SHARED, load, needs_shared, python

PT = {"format": "pt"}
PART_BYTES = 30_000
FIRST, SECOND, THIRD = (f"model-0000{number}-of-00003.safetensors" for number in (1, 2, 3))
SHAPES = {
    FIRST: {"layers.2.up.weight": (97, 70), "layers.10.up.weight": (40, 130), "layers.2.norm": (70,), "é": (3,)},
    SECOND: {"embed.weight": (300, 33), "empty": (0, 4), "scalar": (), "row.weight": (1, 90), "conv": (5, 1, 4)},
    THIRD: {"column.weight": (50, 1), "wide.weight": (3, 1500)},
}
NO_VECTOR_INSTRUCTIONS = {
    "ATEN_CPU_CAPABILITY": "default",
    "MKL_ENABLE_INSTRUCTIONS": "SSE4_2",
    "MKL_CBWR": "COMPATIBLE",
    "NPY_DISABLE_CPU_FEATURES": " ".join(np._core._multiarray_umath.__cpu_dispatch__),
    "OPENBLAS_CORETYPE": "Nehalem",
}


def floats(bits):
    return np.array(bits, np.uint32).view(np.float32)


def bits(values):
    return values.view(np.uint32).tolist()


def normal(seed, *shape):
    return np.asarray(np.random.default_rng(seed).standard_normal(shape), np.float32)


def nearest_fp32(value):
    """A fraction other than 0, rounded once, ties to even."""
    exponent = abs(value.numerator).bit_length() - value.denominator.bit_length()
    if abs(value) < Fraction(2) ** exponent:
        exponent -= 1
    step = Fraction(2) ** (max(exponent, -126) - 23)
    return math.copysign(float(round(value / step) * step), -1 if value < 0 else 1)


def reference_product(b_OR, a_RI):
    out_OI = np.empty((len(b_OR), a_RI.shape[1]), np.float32)
    for row, column in np.ndindex(out_OI.shape):
        total = 0.0
        for b, a in zip(b_OR[row].tolist(), a_RI[:, column].tolist(), strict=True):
            true_sum = Fraction(b) * Fraction(a) + Fraction(total)
            # A sum of 0 is exact in doubles, which give it the right sign.
            total = nearest_fp32(true_sum) if true_sum else b * a + total
        out_OI[row, column] = total
    return out_OI


@cache
def library_keeps_the_order():
    b_OR, a_RI = normal(1, 256, 16), normal(2, 16, 256)
    return bits((torch.from_numpy(b_OR) @ torch.from_numpy(a_RI)).numpy()) == bits(exact_product(b_OR, a_RI))


def skip_unless_fast_is_right():
    if not library_keeps_the_order():
        pytest.skip("torch's product sums in another order on this processor")


@pytest.fixture(params=[False, True], ids=["fast", "exact"])
def exact(request):
    if not request.param:
        skip_unless_fast_is_right()
    return request.param


@pytest.fixture
def product(exact):
    return exact_product if exact else fast_product


@pytest.fixture(autouse=True)
def small_blocks(monkeypatch):
    monkeypatch.setattr(blocks, "BLOCK", 1000)


def opened(folder):
    names = [path.name for path in folder.iterdir()]
    return shards_of(Checkpoint(folder, hash_files(folder, names, Progress())))


def write_shards(folder, files, dtype=torch.float32):
    folder.mkdir()
    for name, tensors in files.items():
        save_file({key: torch.from_numpy(values).to(dtype) for key, values in tensors.items()}, folder / name)
    return opened(folder)


def key(weight, side):
    return f"base_model.model.{weight.removesuffix('.weight')}.lora_{side}.weight"


def write_adapter(path, pairs, scale):
    tensors = {}
    for weight, (b_OR, a_RI) in pairs.items():
        tensors[key(weight, "A")] = torch.from_numpy(a_RI)
        tensors[key(weight, "B")] = torch.from_numpy(b_OR)
    save_file(tensors, path)
    return LowRank(pair_factors(read_tensors(path, "")), scale)


def run(shards, adapters, **options):
    return fold(shards, adapters, **{"threads": 2, "progress": Progress(), "part_bytes": PART_BYTES} | options)


def library_parts(shard, tensors):
    parts = [{}]
    for name in sorted(tensors):
        if parts[-1] and sum(values.nbytes for values in (*parts[-1].values(), tensors[name])) > PART_BYTES:
            parts.append({})
        parts[-1][name] = tensors[name]
    return {shard.replace(".safe", f".part{number:02}.safe"): part for number, part in enumerate(parts)}


def library_bytes(tensors, dtype):
    return save({name: torch.from_numpy(values).to(dtype) for name, values in tensors.items()}, PT)


class Case:
    """Three shards and two adapters, with the fold done plainly in memory."""

    def __init__(self, folder, dtype=torch.float32):
        self.folder = folder
        self.values = {
            shard: {name: torch.from_numpy(normal(len(name), *shape)).to(dtype).float().numpy() for name, shape in each}
            for shard, each in ((shard, shapes.items()) for shard, shapes in SHAPES.items())
        }
        self.shards = write_shards(folder / "source", self.values, dtype)
        shapes = {name: shape for each in SHAPES.values() for name, shape in each.items()}
        targets = [name for name in shapes if name.endswith(".weight") and name != "embed.weight"]
        self.pairs = [
            {name: (normal(rank, shapes[name][0], rank), normal(rank + 1, rank, shapes[name][1])) for name in names}
            for rank, names in ((16, targets), (3, targets[1:]))
        ]
        self.adapters = [
            write_adapter(folder / f"adapter{number}", self.pairs[number], scale)
            for number, scale in enumerate((0.3, 20 / 3))
        ]

    def after(self, applied):
        files = {shard: dict(tensors) for shard, tensors in self.values.items()}
        for pairs, adapter in zip(self.pairs[:applied], self.adapters, strict=False):
            for tensors in files.values():
                for name in tensors.keys() & pairs.keys():
                    tensors[name] = tensors[name] + np.float32(adapter.scale) * exact_product(*pairs[name])
        return files

    def parts_after(self, applied):
        return {
            name: part
            for shard, each in self.after(applied).items()
            for name, part in library_parts(shard, each).items()
        }

    def expected(self, applied=2):
        return Folded(
            {name: sha256(library_bytes(each, torch.bfloat16)) for name, each in self.after(applied).items()},
            {name: sha256(library_bytes(each, torch.float32)) for name, each in self.parts_after(applied).items()},
        )


@pytest.fixture
def case(tmp_path):
    return Case(tmp_path)


# The product


def fp32_bits(exponents):
    """Mantissas near 1 and 2 make products that fall just beside a power of two, and so sums beside a midpoint."""
    mantissas = st.sampled_from([0, 1, 2, 2**22, 2**23 - 2, 2**23 - 1]) | st.integers(0, 2**23 - 1)
    return st.builds(lambda s, e, m: s << 31 | e << 23 | m, st.integers(0, 1), st.sampled_from(exponents), mantissas)


@st.composite
def factor_pairs(draw):
    exponents = draw(st.sampled_from([[127, 115, 103], [0, 1, 127, 104], [52, 63, 64], [76, 77, 64], range(160)]))
    rows, rank, columns = draw(st.tuples(st.integers(1, 3), st.integers(1, 5), st.integers(1, 3)))
    size = rank * (rows + columns)
    values = floats(draw(st.lists(fp32_bits(exponents), min_size=size, max_size=size)))
    return values[: rows * rank].reshape(rows, rank), values[rows * rank :].reshape(rank, columns)


@settings(max_examples=300)
@given(factor_pairs())
def test_the_exact_product_agrees_with_fractions(pair):
    assert bits(exact_product(*pair)) == bits(reference_product(*pair))


def beside_midpoints(exponent):
    """Totals near 2^exponent, each followed by a term that is half its last place but for 2^-46 of that, or less."""
    rng = np.random.default_rng(abs(exponent))
    last_place = max(exponent, -126) - 23
    steps = 2 ** (exponent - last_place)
    totals = rng.integers(steps, 2 * steps, 24) * rng.choice([-1, 1], 24) * 2.0**last_place
    nudges = np.array([0, 1, 2, 3, -1, -2]) * 2.0**-23
    half = 2.0 ** ((last_place - 1) // 2)
    b_OR = np.stack([totals, np.resize(1 + np.abs(nudges[1:]), 24) * half], axis=1)
    seconds = np.concatenate([1 - nudges, nudges - 1]) * 2.0 ** (last_place - 1) / half
    return b_OR.astype(np.float32), np.stack([np.ones(12), seconds]).astype(np.float32)


@pytest.mark.parametrize("exponent", [100, 0, -70, -77, -78, -100, -126, -127, -135])
def test_sums_beside_a_midpoint_round_once(product, exponent):
    b_OR, a_RI = beside_midpoints(exponent)
    rounded_twice = (b_OR[:, :1].astype(float) + b_OR[:, 1:].astype(float) * a_RI[1]).astype(np.float32)
    expected = bits(reference_product(b_OR, a_RI))
    assert bits(rounded_twice) != expected
    assert bits(product(b_OR, a_RI)) == expected


def test_a_sum_starts_at_plus_zero(product):
    assert bits(product(np.float32([[-0.0], [-1]]), np.float32([[1, 0]]))) == [[0, 0], [0xBF800000, 0]]


@pytest.mark.parametrize("rank", [1, 8, 64])
def test_the_fast_product_is_right_at_every_size(rank):
    skip_unless_fast_is_right()
    for rows in (1, 2, 3, 31, 32, 33, 85):
        for columns in (1, 8, 63, 64, 65, 1153):
            b_OR, a_RI = normal(rows, rows, rank), normal(columns, rank, columns)
            assert np.array_equal(fast_product(b_OR, a_RI), exact_product(b_OR, a_RI)), (rows, columns)


TORCH_SETTINGS = """
import numpy as np, torch
from replay.folding.product import fast_product

b, a = np.random.default_rng(0).standard_normal((2, 200, 200), np.float32)
plain = fast_product(b, a)
matmul = torch.backends.mkldnn.matmul
seen = set()
mm = torch.mm
torch.mm = lambda *args, out: seen.add((torch.get_num_threads(), matmul.fp32_precision)) or mm(*args, out=out)
torch.set_num_threads(3)

torch.backends.fp32_precision = "tf32"
assert np.array_equal(fast_product(b, a), plain)
assert matmul.fp32_precision == "tf32"
torch.backends.fp32_precision = "none"
assert matmul.fp32_precision == "none"

torch.set_float32_matmul_precision("medium")
with torch.autocast("cpu"):
    assert np.array_equal(fast_product(b, a), plain)
assert (torch.get_float32_matmul_precision(), matmul.fp32_precision, torch.get_num_threads()) == ("medium", "bf16", 3)
assert seen == {(1, "ieee")}
"""


def test_the_fast_product_neither_heeds_nor_changes_torch_settings():
    ran = python("-c", TORCH_SETTINGS)
    assert ran.returncode == 0, ran.stderr


def test_subnormals_are_kept_when_the_caller_flushes_them(tmp_path, exact, product):
    b_OR, a_RI = floats([[3], [0x80000700]]), np.float32([[1, 64]])
    shards = write_shards(tmp_path / "source", {FIRST: {"m.weight": floats([[1, 0x18000], [2, 3]])}})
    adapter = write_adapter(tmp_path / "adapter", {"m.weight": (b_OR, a_RI)}, 1.0)
    expected = bits(reference_product(b_OR, a_RI)), run(shards, [adapter], exact=True)
    if not torch.set_flush_denormal(True):
        pytest.skip("this processor cannot flush subnormal numbers")
    try:
        assert (bits(product(b_OR, a_RI)), run(shards, [adapter], exact=exact)) == expected
        assert bits(b_OR + b_OR)[0] == [0]
    finally:
        torch.set_flush_denormal(False)


# The fold


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16], ids=str)
@pytest.mark.parametrize("applied", [0, 1, 2])
def test_files_are_those_of_the_safetensors_library(tmp_path, exact, dtype, applied):
    case = Case(tmp_path, dtype)
    folded = run(case.shards, case.adapters[:applied], exact=exact, head_out=tmp_path / "head")
    assert folded == case.expected(applied)
    assert len(folded.master_files) > len(folded.head_files)
    assert {path.name: sha256(path.read_bytes()) for path in (tmp_path / "head").iterdir()} == folded.head_files


@pytest.mark.parametrize("threads", [1, 2, 3, 16])
def test_results_do_not_depend_on_threads(case, exact, threads):
    assert run(case.shards, case.adapters, exact=exact, threads=threads) == case.expected()


def test_two_folds_through_a_master_equal_one_of_both_adapters(case):
    master = write_shards(case.folder / "master", case.parts_after(1))
    assert list(master) == [FIRST, SECOND, THIRD]
    assert run(master, case.adapters[1:], exact=True) == case.expected()
    assert run(case.shards, case.adapters[::-1], exact=True) != case.expected()


def test_one_shard_can_be_redone(case):
    folded = run({SECOND: case.shards[SECOND][::-1]}, case.adapters, exact=True, threads=4)
    whole = case.expected()
    assert folded.head_files == {SECOND: whole.head_files[SECOND]}
    assert folded.master_files == {
        name: sha for name, sha in whole.master_files.items() if shard_of_part(name) == SECOND
    }
    assert run({}, case.adapters) == Folded({}, {})


EXACT_FOLD = """
import json, sys
from pathlib import Path
from replay.checkpoints.checkpoint import Checkpoint
from replay.checkpoints.tensors import read_tensors
from replay.folding.adapter import LowRank, pair_factors
from replay.folding.fold import fold
from replay.folding.layout import shards_of
from replay.progress import Progress

folder, part_bytes, scales = Path(sys.argv[1]), int(sys.argv[2]), map(float, sys.argv[3:])
shards = shards_of(Checkpoint(folder / "source", {path.name: "" for path in (folder / "source").iterdir()}))
adapters = [LowRank(pair_factors(read_tensors(folder / f"adapter{n}", "")), scale) for n, scale in enumerate(scales)]
fold(shards, [], threads=2, progress=Progress())
folded = fold(shards, adapters, exact=True, part_bytes=part_bytes, threads=2, progress=Progress())
assert "torch" not in sys.modules
print(json.dumps(vars(folded)))
"""


def test_the_exact_fold_needs_neither_vector_instructions_nor_torch(case):
    case.pairs[1] = {"layers.2.up.weight": tuple(map(np.resize, beside_midpoints(0), [(97, 2), (2, 70)]))}
    case.adapters[1] = write_adapter(case.folder / "adapter1", case.pairs[1], 1.0)
    scales = [adapter.scale for adapter in case.adapters]
    ran = python("-c", EXACT_FOLD, case.folder, PART_BYTES, *scales, env=os.environ | NO_VECTOR_INSTRUCTIONS)
    assert ran.returncode == 0, ran.stderr
    assert Folded(**json.loads(ran.stdout)) == case.expected()


def test_a_fold_leaves_torch_its_threads(case):
    before = torch.get_num_threads()
    torch.set_num_threads(3)
    try:
        run(case.shards, case.adapters)
        seen = [torch.get_num_threads()]
        later = threading.Thread(target=lambda: seen.append(torch.get_num_threads()))
        later.start()
        later.join()
        assert seen == [3, 3]
    finally:
        torch.set_num_threads(before)


def test_factors_are_read_once_and_only_for_the_shards_given(case, monkeypatch):
    read = []
    whole = StoredTensor.whole
    monkeypatch.setattr(StoredTensor, "whole", lambda tensor: read.append(tensor.name) or whole(tensor))
    run({THIRD: case.shards[THIRD]}, case.adapters[:1], threads=3)
    assert sorted(read) == [key(weight, side) for weight in SHAPES[THIRD] for side in "AB"]


class Watcher(Progress):
    def __init__(self, on_advance=lambda: None):
        self.totals, self.amounts, self.on_advance = [], [], on_advance

    def start(self, label, total):
        self.totals.append(total)

    def advance(self, amount):
        self.amounts.append(amount)
        self.on_advance()


def test_progress_counts_the_bytes_of_the_source(case):
    run(case.shards, case.adapters, progress=(watcher := Watcher()))
    total = sum(values.nbytes for tensors in case.values.values() for values in tensors.values())
    assert (watcher.totals, sum(watcher.amounts)) == ([total], total)


def test_ctrl_c_stops_every_thread_within_a_block_and_leaves_no_file(case, monkeypatch):
    stop, first = threading.Event(), threading.Lock()
    monkeypatch.setattr("replay.folding.fold.Event", lambda: stop)
    all_at_work = threading.Barrier(2)

    def interrupt():
        all_at_work.wait(30)
        if first.acquire(blocking=False):
            signal.raise_signal(signal.SIGINT)
        assert stop.wait(30)

    handler = signal.signal(signal.SIGINT, signal.default_int_handler)
    try:
        with pytest.raises(KeyboardInterrupt):
            run(case.shards, case.adapters, progress=(watcher := Watcher(interrupt)), head_out=case.folder / "head")
    finally:
        signal.signal(signal.SIGINT, handler)
    assert len(watcher.amounts) == 2
    assert not list((case.folder / "head").iterdir())


@pytest.mark.parametrize(
    ("weight", "b", "scale"),
    [(0, np.nan, 1), (0, -np.inf, 1), (0, 3e38, 2), (3e38, 3e38, 1), (np.inf, 0, 1), (0, 1e10, 1e30)],
)
@pytest.mark.filterwarnings("error")
def test_a_non_finite_result_is_invalid_and_its_shard_is_not_kept(tmp_path, exact, weight, b, scale):
    weight_OI, b_OR = np.zeros((200, 70), np.float32), np.zeros((200, 1), np.float32)
    weight_OI[150], b_OR[150] = weight, b
    shards = write_shards(tmp_path / "source", {FIRST: {"m.weight": weight_OI}})
    adapter = write_adapter(tmp_path / "adapter", {"m.weight": (b_OR, np.ones((1, 70), np.float32))}, scale)
    with pytest.raises(InvalidFoldError, match=r"m\.weight is not finite at \[150, 0\]"):
        run(shards, [adapter], exact=exact, threads=4, head_out=tmp_path / "head")
    assert not list((tmp_path / "head").iterdir())


def test_untouched_tensors_round_alike_by_either_method(tmp_path, exact):
    rounding = {0x3F808000: 0x3F80, 0x3F818000: 0x3F82, 0x3F808001: 0x3F81, 0x00018000: 2, 0x80000000: 0x8000}
    rounding |= {0x7F7FFFFF: 0x7F80, 0xFF800000: 0xFF80, 0x7FFFFFFF: 0x7FC0, 0xFF800001: 0x7FC0}
    one = np.ones((1, 1), np.float32)
    shards = write_shards(tmp_path / "source", {FIRST: {"m.weight": one, "odd": floats(list(rounding) * 9)}})
    adapter = write_adapter(tmp_path / "adapter", {"m.weight": (one, one.copy())}, 1.0)
    run(shards, [adapter], exact=exact, head_out=tmp_path / "head")
    assert read_tensors(tmp_path / "head" / FIRST, "")["odd"].bits().tolist() == list(rounding.values()) * 9


def test_large_finite_weights_are_valid(tmp_path, exact):
    weight_OI, zeros_OI = np.full((4, 4), 3e38, np.float32), np.zeros((4, 4), np.float32)
    shards = write_shards(tmp_path / "source", {FIRST: {"m.weight": weight_OI}})
    adapter = write_adapter(tmp_path / "adapter", {"m.weight": (zeros_OI, zeros_OI.copy())}, 1.0)
    assert run(shards, [adapter], exact=exact) == run(shards, [])


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
def test_a_source_need_not_be_aligned_and_is_left_as_it_was(tmp_path, exact, dtype):
    case = Case(tmp_path, dtype)
    for path in (tmp_path / "source").iterdir():
        raw = path.read_bytes()
        length = int.from_bytes(raw[:8], "little")
        path.write_bytes((length + 1).to_bytes(8, "little") + raw[8 : 8 + length] + b" " + raw[8 + length :])
    shards = opened(tmp_path / "source")
    assert run(shards, case.adapters, exact=exact) == case.expected()
    assert opened(tmp_path / "source") == shards


def test_a_source_that_was_cut_short_is_refused(case):
    os.truncate(case.folder / "source" / SECOND, 20_000)
    with pytest.raises(InputError, match="is cut short"):
        run(case.shards, case.adapters, threads=5)


def test_a_source_of_integers_is_refused(tmp_path):
    shards = write_shards(tmp_path / "source", {FIRST: {"ids": normal(0, 3)}}, torch.int32)
    with pytest.raises(InputError, match="ids is I32"):
        run(shards, [])


def test_a_shard_is_never_written_outside_its_folder(case):
    with pytest.raises(InputError, match="not a plain file name"):
        run({"../x.safetensors": case.shards[FIRST]}, [], head_out=case.folder / "head")


# Adapters and layout


@pytest.mark.parametrize(
    ("tensors", "words"),
    [
        ({key("m", "A"): (2, 3)}, "m.lora_A.weight has no lora_B"),
        ({key("m", "B"): (3, 2)}, "m.lora_B.weight has no lora_A"),
        ({key("m", "A"): (2, 3), key("m", "B"): (3, 4)}, "m.lora_B.weight has shape [3, 4], which does not multiply"),
        ({key("m", "A"): (2,), key("m", "B"): (3, 2)}, "m.lora_A.weight has shape [2]"),
        ({key("m", "A"): (0, 3), key("m", "B"): (3, 0)}, "m.lora_A.weight has shape [0, 3]"),
        ({"base_model.model.m.lora_A.bias": (2, 3)}, "m.lora_A.bias is not a LoRA factor"),
        ({"two\nlines": (2, 3)}, "two\\nlines is not a LoRA factor"),
        ({key("half", "A"): (2, 3)}, "half.lora_A.weight is BF16"),
    ],
)
def test_a_malformed_adapter_is_invalid(tmp_path, tensors, words):
    dtype = torch.bfloat16 if "BF16" in words else torch.float32
    save_file({name: torch.zeros(shape, dtype=dtype) for name, shape in tensors.items()}, tmp_path / "adapter")
    with pytest.raises(InvalidFoldError) as caught:
        pair_factors(read_tensors(tmp_path / "adapter", ""))
    assert words in str(caught.value)


def test_an_adapter_must_fit_the_head(case):
    require_fit(case.shards, case.adapters[0])
    pair = normal(0, 70, 2), normal(1, 2, 97)
    with pytest.raises(InvalidFoldError, match=r"other\.weight, which the head lacks"):
        require_fit(case.shards, write_adapter(case.folder / "other", {"other.weight": pair}, 1.0))
    turned = write_adapter(case.folder / "turned", {"layers.2.up.weight": pair}, 1.0)
    for attempt in (lambda: require_fit(case.shards, turned), lambda: run(case.shards, [turned])):
        with pytest.raises(InvalidFoldError, match=r"\[97, 70\] in the head, but \[70, 97\] in the adapter"):
            attempt()


def test_a_part_may_be_exactly_full_and_a_larger_tensor_has_its_own(tmp_path):
    sizes = {"a": 9, "b": 2, "c": 3, "d": 1}
    shards = write_shards(tmp_path / "source", {"x.safetensors": {name: normal(0, n) for name, n in sizes.items()}})
    parts = split_into_parts("x.safetensors", shards["x.safetensors"], part_bytes=20)
    assert [[tensor.name for tensor in part] for part in parts.values()] == [["a"], ["b", "c"], ["d"]]
    assert list(parts) == [f"x.part0{number}.safetensors" for number in range(3)]
    assert {shard_of_part(name) for name in (*parts, "x.part100.safetensors", "x.safetensors")} == {"x.safetensors"}


def test_a_source_holds_each_tensor_once_and_at_least_one(tmp_path):
    with pytest.raises(InputError, match="w is also in"):
        write_shards(tmp_path / "twice", {FIRST: {"w": normal(0, 2)}, SECOND: {"w": normal(0, 2)}})
    with pytest.raises(InputError, match="no tensors"):
        write_shards(tmp_path / "none", {})


# The published vectors


@cache
def vectors():
    return load(SHARED / "spec/vectors-v2-training.json")["fold"]


def grid(rows, columns, salt):
    positions = np.arange(rows * columns).reshape(rows, columns)
    return (((positions * 2654435761 + salt * 40503) % 65521 - 32760) / 32768).astype(np.float32)


def published_hash(case, product):
    rank = case["rank"]
    change_OI = product(grid(case["rows"], rank, rank + 1) / 1024, grid(rank, case["columns"], rank))
    change_OI *= np.float32(case["scale"])
    return hashlib.sha256(change_OI).hexdigest()[:16]


@needs_shared
def test_the_published_hashes(exact, product):
    cases = vectors()["published_hashes"]["cases"]
    if exact:
        cases = sorted(cases, key=lambda case: case["rows"] * case["columns"] * case["rank"])[:3]
    assert [published_hash(case, product) for case in cases] == [case["hash"] for case in cases]


@needs_shared
def test_the_rounding_vectors(product):
    for case in vectors()["rounding"]:
        b, a, expected = (
            [[int(word, 16) for word in row] for row in case[f"{name}_bits"]] for name in ("b", "a", "product")
        )
        assert bits(product(floats(b), floats(a))) == expected, case["what"]


@needs_shared
def test_the_file_vectors(tmp_path, exact):
    files = vectors()["files"]
    (shard,) = (name for name in files["head"] if name.endswith(".safetensors"))
    tensors = {name: grid(*arguments) for name, arguments in files["tensors_as_grid_arguments"].items()}
    shards = write_shards(tmp_path / "genesis", {shard: tensors}, torch.bfloat16)
    stated = files["adapter"]
    b_OR, a_RI = (grid(*json.loads(f"[{stated[side][2:].partition(')')[0]}]")) for side in "ba")
    pairs = {stated["weight"]: (b_OR / 1024, a_RI)}
    adapter = write_adapter(tmp_path / "adapter", pairs, stated["lora_alpha"] / stated["r"])
    for applied, stage in enumerate(("genesis", "after_one_fold", "after_folding_it_again")):
        folded = run(shards, [adapter] * applied, exact=exact, part_bytes=files["part_bytes"])
        assert folded.master_files == files[stage]["master_files"]
        assert digest(folded.master_files) == files[stage]["master_digest"]
        if applied:
            assert folded.head_files == {shard: files[stage]["base_files"][shard]}


def test_a_part_that_no_adapter_touches_keeps_its_hash_only_if_it_is_written_as_we_would(tmp_path):
    from safetensors.numpy import save_file

    name, tensors = "model.part00.safetensors", {"embed.weight": np.ones((3, 4), np.float32)}

    def folded(metadata):
        save_file(tensors, tmp_path / name, metadata)
        shards = shards_of(Checkpoint(tmp_path, {name: "as stored"}))
        return fold(shards, [], threads=1, progress=Progress()).master_files[name]

    rewritten = folded({"format": "np"})
    assert folded({"format": "pt"}) == "as stored"
    assert rewritten == hashlib.sha256((tmp_path / name).read_bytes()).hexdigest()
