"""`verify sampling` on text without a contract: free files, a round's batch and its replies."""

import random
import shutil
from dataclasses import replace

import pytest

from simulator.batches import make_task
from simulator.miner import FREE, GREEDY, Miner
from simulator.publisher import Publisher
from simulator.rounds.params import LIVE_SUPPORT, SYSTEM_TEXT
from simulator.rounds.plans import Plan, entrants
from simulator.rounds.replies import ReplyFile, write_replies
from simulator.rounds.run import Run
from simulator.rounds.sampling import Sampler
from tests.helpers import edit
from tests.sampled import CAP, RULES, ascii_head, findings, publish, sample

SIZE = 12
"""Of a group that is just long enough to test."""


@pytest.fixture(scope="module")
def head(tmp_path_factory):
    return ascii_head(tmp_path_factory.mktemp("ascii"))


def verified(cli, site, step, *options):
    return cli("verify", "sampling", step, "--source", site, "--json", *options)


def likenesses(report):
    return {pool["name"]: pool["likeness"] for pool in report["sampling"]["pools"]}


@pytest.fixture
def free_turn(head, tmp_path):
    """Publishes a free file with a group for each habit, sampled at the given temperature."""

    def publish_file(habits, *, temperature=1.0, stated=1.0, size=SIZE, length=CAP - 2, green=True):
        publisher = Publisher(tmp_path / "site", head, head)
        contract = publisher.contract_of(1, length, size, temperature=temperature)
        miner = Miner(head, contract)
        tasks = []
        for index, habit in enumerate(habits):
            task = miner.task(index, f"Add 7 to {index}.", [habit] * size)
            answers = [(reply.text, nonce == 0) for nonce, reply in enumerate(task.replies)]
            tasks.append(make_task(publisher.tokenizer, index, task.text, answers, CAP, 1.0))
        rules = replace(RULES, step="direction", support=(stated, 20, 0.95))
        publish(publisher, 1, tasks, None, rules, free_file=True, era="D", green=green)
        return publisher

    return publish_file


def test_free_sampling_is_like_the_head_and_a_replay_says_the_same(cli, free_turn):
    site = free_turn([FREE, FREE]).site
    ran = verified(cli, site, 1)
    assert (ran.code, ran.check("sampling.likeness")["status"]) == (0, "pass")
    assert likenesses(ran.report) == dict.fromkeys(("the batch", "group 0", "group 1"), "like")
    assert {row["tokens"] for row in ran.report["sampling"]["rows"]} == {CAP - 2}
    replayed = cli("turn", 1, "--source", site, "--json").report
    assert findings(replayed) == findings(ran.report)
    for ours, theirs in zip(replayed["sampling"]["pools"], ran.report["sampling"]["pools"], strict=True):
        assert ours == pytest.approx(theirs, abs=1e-3)


def test_one_greedy_group_among_many_is_named(cli, free_turn):
    ran = verified(cli, free_turn([FREE] * 3 + [GREEDY]).site, 1)
    found = likenesses(ran.report)
    assert [found[f"group {number}"] for number in range(4)] == ["like"] * 3 + ["unlike"]
    assert (ran.code, ran.check("sampling.likeness")["status"]) == (0, "warn")


@pytest.mark.parametrize(("stated", "expected"), [(0.3, "like"), (1.0, "unlike")])
def test_a_cooler_sampler_is_unlike_unless_the_recipe_says_so(cli, free_turn, stated, expected):
    ran = verified(cli, free_turn([FREE], temperature=0.3, stated=stated).site, 1)
    assert likenesses(ran.report) == {"the batch": expected}
    assert ("cooler" in ran.check("sampling.likeness")["detail"]) == (expected == "unlike")


def test_too_little_text_is_no_pass(cli, free_turn):
    ran = verified(cli, free_turn([FREE], size=4).site, 1)
    assert (ran.code, "too few" in ran.check("sampling.likeness")["detail"]) == (3, True)
    assert ran.report["scope"] == "too little text to test"


def test_a_withheld_batch_needs_the_miners_copy(cli, free_turn, tmp_path):
    publisher = free_turn([FREE], green=False)
    assert "--batch" in verified(cli, publisher.site, 1).check("sampling.likeness")["detail"]
    (own := tmp_path / "own.json").write_bytes(next(iter(publisher.uploads[1].values())))
    assert likenesses(verified(cli, publisher.site, 1, "--batch", own).report) == {"the batch": "like"}


def test_a_native_miner_who_ignores_the_contract_may_still_use_the_head(cli, head, tmp_path):
    publisher = Publisher(tmp_path / "site", head, head)
    contract = publisher.contract_of(1, CAP, SIZE)
    publish(publisher, 1, sample(publisher, contract, [FREE] * SIZE, 1).tasks, contract)
    report = verified(cli, publisher.site, 1).report
    assert (report["sampling"]["counts"]["not followed"], likenesses(report)) == (SIZE, {"the batch": "like"})


PROBLEMS = [f"Add 7 to {number}." for number in range(10, 34)]
LENGTH = 50


@pytest.fixture(scope="module")
def sampled_round(head, tmp_path_factory):
    """The head sampled the winner's batch, which trained an adapter that changes it a lot."""
    run = Run(
        tmp_path_factory.mktemp("round"), genesis=head, params={"max_train_token_steps": 10**5, "recipe": LIVE_SUPPORT}
    )
    rng = random.Random(0)
    sampler = Sampler(head)
    groups = sampler.groups({problem: [LENGTH] * 4 for problem in PROBLEMS[:6]}, rng)
    batch = {"groups": groups, "train": {"lora_lr": 1e-2, "steps": 2}}
    record = run.publish(Plan(entrants("wins", "weak"), batch=batch, batch_format="v3"))
    writers = {"head": sampler, "winner": Sampler(run.head_folder("r000001"))}
    texts = {name: each.outputs(PROBLEMS, [LENGTH] * len(PROBLEMS), rng) for name, each in writers.items()}
    return run, record, texts


@pytest.fixture
def with_replies(sampled_round, tmp_path):
    """The round's site, with the replies of the head and of the winner written by the models named here."""
    run, record, texts = sampled_round
    site = shutil.copytree(run.site, tmp_path / "site")

    def rows(writer):
        for place, (problem, text) in enumerate(zip(PROBLEMS, texts[writer], strict=True)):
            prompt = [{"role": "system", "content": SYSTEM_TEXT}, {"role": "user", "content": problem}]
            task = {"sample_index": 0, "task_pos": place, "task_id": str(place), "outcome": "F"}
            yield task | {"prompt": prompt, "completion_text": text}

    def write(head="head", winner="winner", alter=list):
        writers = {"head": head, "winner": winner}
        files = [ReplyFile(role, role, alter([*rows(writer)]), {}) for role, writer in writers.items()]
        write_replies(site, record, files)
        return site

    return write


def statuses(report):
    return {check["id"].removeprefix("sampling."): check["status"] for check in report["checks"]}


def test_a_round_that_its_models_wrote_passes(cli, with_replies):
    ran = verified(cli, with_replies(), "r000001")
    assert (ran.code, statuses(ran.report)) == (
        0,
        dict.fromkeys(("likeness", "head_replies", "winner_replies"), "pass"),
    )
    assert "the head's replies (24 of 24 replies)" in ran.report["scope"]


@pytest.mark.parametrize(
    ("swap", "warned"), [({"head": "winner"}, "head_replies"), ({"winner": "head"}, "winner_replies")]
)
def test_replies_of_another_model_are_described_and_never_a_mismatch(cli, with_replies, tmp_path, swap, warned):
    ran = verified(cli, with_replies(**swap), 1, "--html", tmp_path / "page.html")
    assert (ran.code, [name for name, status in statuses(ran.report).items() if status == "warn"]) == (0, [warned])
    page = (tmp_path / "page.html").read_text()
    assert all(each in page for each in ("<mark ", "some text is unlike its model", 'class="badge described"'))


def test_no_reply_drops_out_of_the_count(cli, with_replies):
    def with_more(rows):
        other_system = [{"role": "system", "content": f"{SYSTEM_TEXT} "}, rows[0]["prompt"][1]]
        forged = [row | {"prompt": other_system, "completion_text": "a" * LENGTH} for row in rows]
        spoiled = [{"completion_text": None}, {"prompt": []}, {"task_pos": "x"}]
        return [
            *rows,
            *forged,
            *(rows[0] | each for each in spoiled),
            rows[0] | {"outcome": "E", "completion_text": None},
        ]

    report = verified(cli, with_replies(alter=with_more), 1).report
    assert (statuses(report)["head_replies"], "(48 of 51 replies)" in report["scope"]) == ("warn", True)
    assert any("3 replies of the head's replies" in line for line in report["not_checked"])


def test_sft_rows_are_described_without_a_warning_or_a_pass(cli, head, tmp_path):
    run = Run(tmp_path, genesis=head, params={"max_train_token_steps": 10**5, "recipe": LIVE_SUPPORT})
    rows = [{"prompt": problem, "output": "so " * 17} for problem in PROBLEMS]
    run.publish(Plan(entrants("wins"), batch={"stages": [{"sft": rows}]}, replies=False))
    ran = verified(cli, run.site, 1)
    assert (ran.code, statuses(ran.report)["likeness"]) == (3, "skipped")
    assert any(line.startswith("The SFT rows") and "unlike" in line for line in ran.report["summary"])


def test_a_sample_is_drawn_from_each_of_a_rounds_corpora(cli, with_replies):
    report = verified(cli, with_replies(), 1, "--sample", 21).report
    assert [pool["texts"] for pool in report["sampling"]["pools"]] == [21, 21, 21]


def test_replies_that_are_not_served_are_ordinary_and_a_damaged_copy_is_not(cli, with_replies):
    site = with_replies()
    folder = site / "public/rollouts/gate/r000001"
    (folder / "winner.jsonl.gz").unlink()
    ran = verified(cli, site, 1)
    assert (ran.code, statuses(ran.report)["winner_replies"]) == (0, "skipped")
    edit(folder / "meta.json", "files.0.sha256", "0" * 64)
    assert verified(cli, site, 1).code == 3


def test_a_loser_can_test_their_own_batch(cli, sampled_round):
    run, record, _ = sampled_round
    loser = next(entry["uid"] for entry in record["entries"] if entry["status"] != "winner")
    report = verified(cli, run.site, 1, "--batch", run.batch_file("r000001", loser)).report
    assert (list(statuses(report)), f"UID {loser}" in report["subject"]) == (["likeness"], True)


def test_stages_and_sft_rows_are_pooled_apart(cli, rounds_run):
    report = verified(cli, rounds_run.site, 4, "--sample", 2).report
    names = [each["of"] for each in report["sampling"]["samplers"]]
    assert "stage 1 of the winner's batch" in names and any(name.startswith("the SFT rows") for name in names)
    assert verified(cli, rounds_run.site, 6).code == 3
