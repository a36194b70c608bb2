"""The rules of trust on records: what is missing or damaged never accuses, buys a pass or erases a fault."""

import json
import shutil

import pytest

import replay
from replay.errors import InputError
from simulator.grpo_runs import BUGS
from tests.helpers import DELETE, change, edit, failed, load, undecided
from tests.test_trl_inputs import SHIPPED, index_paths, rewrite

STATE_FILES = ("weights-before", "weights-after", "gradient", "moments-before", "moments-after")


def rot(path):
    raw = path.read_bytes()
    path.write_bytes(raw[:-1] + bytes([raw[-1] ^ 0x40]))


DAMAGE = {
    "deleted": lambda path: path.unlink(),
    "cut": lambda path: path.write_bytes(path.read_bytes()[:40]),
    "rotten": rot,
}


@pytest.fixture
def folder(tmp_path):
    return shutil.copytree(SHIPPED, tmp_path / "record")


def flip_advantages(step):
    rewrite(step, "batch.safetensors", lambda tensors: tensors["0.advantages"].neg_())


def drop(step, key):
    rewrite(step, "batch.safetensors", lambda tensors: [tensors.pop(f"{number}.{key}") for number in "01"])


def test_no_deleted_field_accuses(folder):
    step = (folder / "2").rename(folder / "alone")
    shutil.rmtree(folder / "1")
    audited = 0
    for path in index_paths():
        # Without one of its entries, a list says something else.
        if isinstance(path[-1], int) or path[0] in ("model", "files"):
            continue
        index = load(SHIPPED / "2/step.json")
        change(index, list(path), DELETE)
        (step / "step.json").write_text(json.dumps(index))
        try:
            report = replay.audit_step(step, depth="documents")
        except InputError:
            continue
        assert failed(report) == set(), path
        audited += 1
    assert audited > 30


def test_a_missing_setting_of_the_optimizer_is_named_and_hides_no_other(folder):
    edit(folder / "2/step.json", "optimizer.groups.0.beta1", DELETE)
    check = replay.audit_step(folder / "2", depth="documents").check("optimizer.settings")
    assert (check.undecided, "beta1" in check.detail) == (True, True)
    edit(folder / "2/step.json", "optimizer.groups.0.eps", 0.1)
    assert failed(replay.audit_step(folder / "2", depth="documents")) == {"optimizer.settings"}


def test_a_short_step_is_excused_only_if_the_record_says_that_the_epoch_ended(folder):
    index = folder / "2/step.json"
    edit(index, "micro_batches.1", DELETE)
    found = []
    for accumulated in (2, 1, DELETE):
        edit(index, "accumulated", accumulated)
        check = replay.audit_step(index, depth="documents").check("loss.batch")
        found.append((check.status, check.undecided))
    assert found == [("fail", False), ("pass", False), ("warn", True)]


def test_tokens_with_no_hashes_are_not_claimed(folder):
    def says_so():
        report = replay.audit_step(folder / "2", depth="documents")
        return any("lacks their hashes" in line for line in report.not_checked)

    assert not says_so()
    edit(folder / "2/step.json", "generations.0.completion_sha256", DELETE)
    assert says_so()


@pytest.mark.parametrize("damage", DAMAGE)
@pytest.mark.parametrize("name", STATE_FILES)
def test_a_damaged_file_is_an_error_and_erases_no_fault(folder, name, damage):
    step = folder / "2"
    DAMAGE[damage](step / f"{name}.safetensors")
    for against in (None, SHIPPED / "2"):
        with pytest.raises(InputError, match=name):
            replay.audit_step(step, against, depth="weights")
    flip_advantages(step)
    for against, fault in ((None, "advantages.values"), (SHIPPED / "2", "against.advantages")):
        report = replay.audit_step(step, against, depth="weights")
        assert fault in failed(report)
        assert any(name in report.check(check_id).detail for check_id in undecided(report))


def test_a_rotten_name_in_a_header_does_not_accuse_the_decay(record):
    step = record({"max_steps": 1, "weight_decay": 0.1}) / "1"
    path = step / "weights-before.safetensors"
    path.write_bytes(path.read_bytes().replace(b"model.norm.weight", b"model.nnrm.weight"))
    assert undecided(replay.audit_step(step, depth="documents")) == {"optimizer.settings"}
    with pytest.raises(InputError, match="SHA-256"):
        replay.audit_step(step)


def test_lost_moments_are_a_doubt_if_the_step_before_is_damaged_or_may_have_overflowed(record):
    folder = record({}, BUGS["moments reset after each step"].plant)
    (folder / "1/step.json").write_text("{")
    assert replay.audit_step(folder / "2", depth="weights").verdict == "inconclusive"
    shutil.rmtree(folder / "1")
    assert replay.audit_step(folder / "2", depth="weights").verdict == "mismatch"
    edit(folder / "2/step.json", "settings.fp16", True)
    assert replay.audit_step(folder / "2", depth="weights").verdict == "inconclusive"


def test_reused_rollouts_pass_only_if_their_logprobs_were_compared(record):
    folder = record({"num_iterations": 2})

    def result():
        check = replay.audit_step(folder / "2", depth="documents").check("continuity.batch")
        return check.status, check.undecided

    assert result() == ("pass", False)
    drop(folder / "1", "old_per_token_logps")
    assert result() == ("skipped", False)
    rot(folder / "1/batch.safetensors")
    assert result() == ("skipped", True)


def test_a_comparison_says_what_only_one_record_holds(folder):
    drop(folder / "2", "per_token_logps")
    edit(folder / "2/step.json", "optimizer.gradient_norm", DELETE)
    for new, old, holder in ((folder, SHIPPED, "old"), (SHIPPED, folder, "new")):
        report = replay.audit_step(new / "2", old / "2")
        assert report.exit_code == 0
        assert report.check("against.loss").detail.startswith("what both records hold")
        for what in ("the log-probs of 8 rows", "the loss's slopes of 8 rows", "the norm before clipping"):
            assert f"{what}, which only the {holder} record holds" in report.not_checked
    assert "in step 2, the log-probs of 8 rows" in " ".join(replay.audit_step(folder, SHIPPED).not_checked)


def test_advantages_of_steps_that_share_no_row_are_not_called_the_same(folder):
    edit(folder / "2/step.json", "micro_batches", [{"process": 0}] * 2)
    report = replay.audit_step(folder / "2", SHIPPED / "1")
    assert (report.check("against.batch").status, report.check("against.advantages").status) == ("fail", "skipped")
    assert any(line.startswith("the rewards: ") for line in report.not_checked)
