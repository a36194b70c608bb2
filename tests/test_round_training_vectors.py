"""The rules of a LoRA's training and of the lenient grader, against the shared vectors and against references."""

import hashlib
import json
import math
from itertools import islice
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from replay.audit.adapter.kl import Measured
from replay.engine.divergence import TileDivergence
from replay.models.config import read_architecture
from replay.models.layout import MULTIMODAL_PREFIX, Layout
from replay.publishers.affine_lora.batch.rewards import words
from replay.publishers.affine_lora.batch.rows import Target, advantages
from replay.publishers.affine_lora.batch.tokens import chat_prompt
from replay.publishers.affine_lora.replies import lenient
from replay.publishers.affine_lora.replies.audit import _grade_of
from replay.publishers.affine_lora.replies.files import Reply
from replay.publishers.affine_lora.replies.lenient import Question
from replay.schema import faults_of
from replay.training.derail import Derail
from replay.training.lora import adapted_weights, dealt_passes, seeded_start
from replay.training.losses.dual_clip import Support
from replay.training.losses.support_and_sft import SupportAndSft
from replay.training.optimizers.adamw import AdamW, furthest_move
from replay.training.rows import Row, Scores, TokenRow
from simulator.rounds import jobs
from simulator.rounds.params import SYSTEM_TEXT
from tests.helpers import SHARED, load, needs_shared

CHOICES = r"Pick: $\textbf{(A)}\ 3 \qquad \textbf{(B)}\ 11 \qquad \textbf{(C)}\ \frac{2}{7}$"


def vectors(name, file="training"):
    return load(SHARED / f"spec/vectors-v2-{file}.json")[name]


def graded(gold, text, problem=""):
    question = Question.of(gold, text, problem)
    return lenient.without_library(question) or lenient.grade(question)


@needs_shared
def test_the_graders_vectors():
    cases = vectors("grader", "rounds")["cases"]
    ours = []
    for case in cases:
        question = Question.of(case["gold"], case["text"], case["problem"])
        reply = Reply("file", 0, "task", 0, "P", case["capped"], case["gold"], 0, 0, question)
        ours.append(_grade_of(reply, {question: graded(case["gold"], case["text"], case["problem"])}))
    assert (len(cases), [grade.letter for grade in ours]) == (74, [case["outcome"] for case in cases])
    assert all(grade.doubt for grade in ours if grade.letter == "E" or grade.is_lenient)


@pytest.mark.parametrize(
    ("gold", "box", "letter", "is_sure"),
    [
        (r"\frac{3}{4}", "0.75", "P", True),
        (r"\frac{3}{4}", "0.7", "F", True),
        ("11", "B", "P", False),
        ("11", r"\textbf{(A)}\ 11", "P", False),
        ("11", "C", "F", False),
        ("(4, 9)", r"\begin{bmatrix} 4 \\ 9 \end{bmatrix}", "P", False),
        ("(1,8)", "1<y<8", "P", False),
        (r"(-\infty,7)\cup(7,\infty)", r"y \ne 7", "P", False),
        (r"\begin{pmatrix} 5 & 0 \\ 0 & 5 \end{pmatrix}", "5I", "P", False),
        ("-2i", "(1-i)^2", "P", False),
        ("-2i", "(1+i)^2", "F", False),
        ("", "4", "E", False),
    ],
)
def test_a_grade_that_a_rewrite_bears_on_is_never_sure(gold, box, letter, is_sure):
    grade = graded(gold, f"<think>hm</think>\\boxed{{{box}}}", CHOICES if gold == "11" else "")
    assert (grade.letter, grade.doubt is None) == (letter, is_sure)


@pytest.mark.parametrize(
    ("text", "letter"),
    [
        (r"\boxed{3} or \boxed{ 4 } then", "P"),
        (r"\boxed{4} or \boxed{3}", "F"),
        (r"<think>\boxed{4}</think> no box", "F"),
        (r"<think>\boxed{3}</think> a </think>\boxed{4}", "P"),
        (r"\boxed{4} \boxed{4", "F"),
        (r"\boxed{4} \boxed{ }", "F"),
    ],
)
def test_the_answer_is_the_last_box_after_the_thinking(text, letter):
    assert graded("4", text) == lenient.Grade(letter)


def test_a_lone_escaped_brace_leaves_the_grade_in_doubt():
    assert "escaped brace" in graded("4", r"\boxed{4 \{}").doubt


@settings(max_examples=60)
@given(st.integers(-(10**15), 10**15), st.sampled_from([0, 0, 1, -1, 10, 10**9]), st.sampled_from([1, 1, -1]))
def test_the_shortcut_for_whole_numbers_agrees_with_math_verify(gold, offset, sign):
    question = Question.of(str(gold), f"\\boxed{{{sign * gold + offset}}}", CHOICES)
    quick = lenient.without_library(question)
    if max(abs(gold), abs(sign * gold + offset)) >= 10**15:
        assert quick is None
    else:
        assert quick == lenient.grade(question)


@pytest.mark.parametrize("box", ["007", "+7", "7.0", "-0", "7,000", "1" * 16])
def test_other_spellings_of_a_number_are_left_to_math_verify(box):
    assert lenient.without_library(Question("7", box)) is None


@needs_shared
def test_the_vectors_of_words_prompts_and_advantages():
    (case,) = vectors("recitation_words", "rounds")
    assert words(case["text"]) == case["words"]
    prompts = vectors("prompt")
    assert [chat_prompt(case["prompt"], system_turn=True) for case in prompts["cases"]] == [
        case["text"] for case in prompts["cases"]
    ]
    assert chat_prompt(prompts["early_rounds"]["prompt"], system_turn=False) == prompts["early_rounds"]["text"]
    cases = vectors("advantage")
    assert [advantages(case["rewards"], case["group_size"]) for case in cases] == [case["advantage"] for case in cases]


def test_words_prompts_and_advantages():
    assert words("\uff21b \\Sqrt{x_2}+7.5") == ["ab", "\\sqrt", "x_2", "7", "5"]
    twice = f"{SYSTEM_TEXT}\n\n" * 2 + " why? "
    assert chat_prompt(twice, system_turn=True) == jobs.prompt_text(twice)
    assert chat_prompt(twice, system_turn=False) == f"<|im_start|>user\n{twice}<|im_end|><|im_start|>assistant\n"
    assert advantages([3.0, 1.0, 2.0, 2.0, 9.0], 2) == [1, -1, 0, 0, 0]
    assert advantages([3.0, 1.0, 8.0], 0) == [-1, -3, 4]


def described(target):
    return target.tokens, target.is_capped, target.is_truncated, target.is_dropped


@needs_shared
def test_the_vectors_of_room():
    room = vectors("room")
    limits = room["train_max_output_tokens"], room["train_max_context_tokens"]
    assert [described(Target.of(case["prompt_tokens"], case["output_tokens"], *limits)) for case in room["cases"]] == [
        (case["target_tokens"], case["capped"], case["truncated"], case["dropped"]) for case in room["cases"]
    ]


@pytest.mark.parametrize(
    ("prompt", "output", "expected"),
    [
        (5, 19, (20, False, False, False)),
        (5, 20, (20, True, False, False)),
        (15, 16, (15, True, True, False)),
        (29, 1, (1, True, False, False)),
        (30, 1, (0, False, False, True)),
        (5, 0, (0, False, False, True)),
    ],
)
def test_a_target_is_cut_to_its_room(prompt, output, expected):
    assert described(Target.of(prompt, output, 20, 30)) == expected


@needs_shared
def test_the_vectors_of_the_shuffle():
    cases = vectors("shuffle")
    ours = [dealt_passes(case["seed"], case["target_lengths"], case["minibatches"]) for case in cases]
    assert [list(islice(passes, len(case["passes"]))) for passes, case in zip(ours, cases, strict=True)] == [
        case["passes"] for case in cases
    ]


@given(st.integers(0, 2**64 - 1), st.lists(st.integers(1, 5), min_size=1, max_size=12), st.integers(1, 14))
def test_rows_are_dealt_as_the_simulator_deals_them(seed, lengths, minibatches):
    rows = tuple(jobs.Row((), (0,) * length, 1.0, capped=False, truncated=False) for length in lengths)
    stage = jobs.Stage(seed, jobs.Settings(1e-4, 1e-8, 3, minibatches, 0, 1.0, 1.0), rows)
    ours = [update for updates in islice(dealt_passes(seed, lengths, minibatches), 3) for update in updates]
    assert ours == list(stage.updates())


def miniature_config():
    links = load(SHARED / "sites/v2/public/read_links.json")
    url = next(file["url"] for file in links["checkpoints"][0]["base"]["files"] if file["name"] == "config.json")
    return SHARED / "sites/v2" / url.partition("?")[0].lstrip("/")


@needs_shared
@pytest.mark.parametrize("place", range(3))
def test_the_vectors_of_the_seeded_start(place):
    case = vectors("init")[place]
    config = SHARED / "real/head/config.json" if case["model"] == "real/head" else miniature_config()
    shapes = Layout(read_architecture(load(config), "config.json"), MULTIMODAL_PREFIX).shapes()
    names = adapted_weights(shapes, case["target_modules"])
    short = [name.partition("layers.")[2].removesuffix(".weight") for name in names]
    assert [name for name in short if name.startswith(("0.", "3."))] == case["order_in_layers_0_and_3"]
    parameters = sum(case["rank"] * sum(shapes[name]) for name in names)
    assert (len(names), parameters) == (case["modules"], case["parameters"])
    starts = list(seeded_start(case["seed"], case["rank"], [shapes[name][1] for name in names]))
    assert [f"{bits:08x}" for bits in starts[0].view(np.uint32)[0, :4]] == case["first_a_bits"]
    digests = [hashlib.sha256(b"".join(part)).hexdigest() for part in (starts[:1], starts[-1:], starts)]
    assert digests == [case["first_a_sha256"], case["last_a_sha256"], case["all_a_in_order_sha256"]]


@pytest.mark.parametrize("seed", [0, 2**32 - 1, 2**32 + 5, 2**63 - 1])
def test_the_seeded_start_is_torchs(seed):
    widths = [1, 7, 96, 1000, 3]
    generator = torch.Generator().manual_seed(seed)
    theirs = [(torch.rand(9, width, generator=generator) * 2 - 1) * (1 / math.sqrt(width)) for width in widths]
    assert [start.tobytes() for start in seeded_start(seed, 9, widths)] == [each.numpy().tobytes() for each in theirs]


def test_modules_are_drawn_by_layer_and_then_as_transformers_declares_them():
    order = ["2.linear_attn.out_proj", "2.linear_attn.in_proj_qkv", "2.mlp.up_proj", "10.mlp.up_proj"]
    names = [f"model.layers.{name}.weight" for name in order]
    others = ["model.layers.2.mlp.up_proj.bias", "model.layers.2.mlp.down_proj.weight", "visual.0.mlp.up_proj.weight"]
    shapes = dict.fromkeys(sorted(names + others), (4, 4))
    assert adapted_weights(shapes, ["up_proj", "in_proj_qkv", "out_proj"]) == names


@needs_shared
def test_the_vectors_of_adams_bound():
    bounds = vectors("adam")["bound_in_units_of_lr"]
    assert {updates: furthest_move(AdamW(1.0), int(updates)) for updates in bounds} == pytest.approx(bounds, rel=1e-9)


@pytest.mark.parametrize("updates", [1, 2, 8, 100])
def test_the_worst_gradients_reach_adams_bound_and_go_no_further(updates):
    """Cauchy-Schwarz is tight at every update for gradients that grow by beta2 / beta1."""
    weight = torch.zeros(1, dtype=torch.float64)
    adam = torch.optim.Adam([weight], lr=0.25, eps=1e-30)
    for update in range(updates):
        weight.grad = torch.tensor([(0.999 / 0.9) ** update], dtype=torch.float64)
        adam.step()
    assert furthest_move(AdamW(0.25), updates) == pytest.approx(-weight.item(), rel=1e-9)


@needs_shared
def test_the_vectors_of_an_adapters_files_fit_the_schemas():
    files = vectors("adapter_files")
    kinds = {"adapter_config": "adapter-config"} | dict.fromkeys(
        ("train_report_v3", "train_report_v4"), "lora-train-report"
    )
    assert [faults_of(kind, json.loads(files[name]), name) for name, kind in kinds.items()] == [{}, {}, {}]


@needs_shared
def test_the_vectors_of_the_objective():
    stated = vectors("objective")
    support = Support(stated["sample_temperature"], stated["support_top_k"], stated["support_top_p"])
    loss = SupportAndSft(0.2, 3.0, support, Derail(32, -3.0, 64), stated["sft_weight"])
    tokens = TokenRow.of(np.array([0]), np.array(stated["targets"]))

    def scores(logits):
        logits = torch.tensor(logits, dtype=torch.float64)
        logp = logits.log_softmax(1)[range(len(logits)), stated["targets"]]
        return Scores(logp.numpy(), *(each.numpy() for each in logits.topk(support.top_k)))

    scorer = SimpleNamespace(is_first_update=False, policy=lambda rows, *_: [scores(stated["old_logits"])] * len(rows))
    now = scores(stated["logits"])
    for case in stated["cases"]:
        row = Row(tokens, case.get("advantage") or 0.0, is_imitated=case["kind"] == "sft")
        found = loss.prepare([row], scorer)[0](now, 1 / stated["rows_in_update"])
        softmax = torch.tensor(stated["logits"], dtype=torch.float64).softmax(1).numpy()
        gradient = found.dlogp_K[:, None] * (np.eye(softmax.shape[1])[stated["targets"]] - softmax)
        np.add.at(gradient, (np.arange(len(gradient))[:, None], now.top_ids_KN), found.dtop_KN)
        assert found.loss == pytest.approx(case["loss"], rel=1e-6)
        np.testing.assert_allclose(gradient, case["gradient"], atol=1e-7)


@needs_shared
def test_the_vectors_of_the_kl():
    new, old = (torch.tensor(vectors("objective")[key]).float() for key in ("logits", "old_logits"))
    tiles = [TileDivergence(new[rows], old[rows], rounds=False) for rows in (slice(3), slice(3, None))]
    for tile in tiles:
        for vocabulary in torch.eye(new.shape[1]).split(2):
            tile.add([vocabulary, vocabulary])
    found = Measured("fp32", [tile.total() for tile in tiles], len(new)).section()
    assert all(found[key] == pytest.approx(value, rel=1e-6) for key, value in vectors("kl").items() if key != "inputs")
