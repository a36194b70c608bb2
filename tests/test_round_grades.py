"""`verify grades ROUND`: the reply files, their golds, and each reply's grade."""

import gzip
import json
import shutil

import pytest

from replay.isolation import Lost
from replay.publishers.affine_lora.replies import graders
from simulator.rounds import histories
from simulator.rounds.plans import entrants
from simulator.wire import hashed
from tests.helpers import DELETE, change, edit, other_hex
from tests.round_batches import (
    REPLIES,
    assert_check,
    audit,
    grade_in_process,
    hide_math_verify,
    one_round,
    read_rows,
    republish_rows,
)

CHECKS = ("grades.files", "grades.golds", "grades.regraded")


@pytest.fixture(scope="module")
def published(tmp_path_factory):
    return one_round(tmp_path_factory.mktemp("grades"), replies=True, entrants=entrants("wins", "cap_rate", "errors"))


@pytest.fixture
def site(published, tmp_path):
    return shutil.copytree(published.site, tmp_path / "site")


@pytest.fixture
def latex_site(tmp_path):
    return one_round(tmp_path / "latex", replies=True, options={"latex": True}).site


@pytest.fixture
def verify(cli):
    def run(source, *flags, number=1):
        return cli("verify", "grades", number, "--source", source, "--threads", 1, "--json", *flags)

    return run


def alter(site, letter, name="entries/1", **values):
    """Change the first row with this letter and a box, or with no use for one. Returns the row."""
    rows = read_rows(site, name)
    row = next(row for row in rows if row["outcome"] == letter and (row["extracted_answer"] or letter in "CE"))
    for key, value in values.items():
        change(row, key, value(row) if callable(value) else value)
    republish_rows(site, rows, name)
    return row


def boxing(answer):
    return lambda row: f"<think>so</think>\\boxed{{{answer.replace('GOLD', row['gold_answer'])}}}"


def assert_found(ran, code, check_id, *words):
    check = ran.check(check_id)
    assert (ran.code, check["status"] == "fail", check["status"] == "pass") == (code, code == 1, False), check
    assert all(word in check["detail"] for word in words), check


def test_every_honest_reply_is_regraded_but_the_errors(verify, site):
    ran = verify(site)
    rows = [row for name in ("head", "winner", "entries/0", "entries/1", "entries/2") for row in read_rows(site, name)]
    letters = {letter: sum(row["outcome"] == letter for row in rows) for letter in "PFC"}
    assert (ran.code, [ran.check(check_id)["status"] for check_id in CHECKS]) == (0, ["pass"] * 3)
    assert (ran.report["grades"]["replies"], ran.report["grades"]["letters"]) == (len(rows), letters)
    assert "marked as errors cannot be checked" in ran.check("grades.regraded")["detail"]


def test_the_misgraded_reply_is_caught_in_its_own_round_only(verify, tmp_path):
    site = histories.plain(tmp_path, "reply-misgraded").site
    runs = [verify(site, number=number) for number in range(1, 7)]
    assert [ran.code for ran in runs] == [0, 0, 0, 1, 0, 3]
    assert {(row["published"], row["regraded"]) for row in runs[3].report["grades"]["differing"]} == {("P", "F")}
    assert_check(audit(site, 4), "grades.regraded", "fail", "is marked P and grades F")
    assert audit(site, 4, "documents").verdict == "consistent"


@pytest.mark.parametrize(
    ("letter", "values", "code", "check_id", "words"),
    [
        ("P", {"outcome": "F"}, 1, "files", "outcome expected P, found F"),
        ("P", {"outcome": "E"}, 1, "files", "outcome expected P, found E"),
        ("P", {"task_id": "math:other"}, 1, "files", "task_id expected"),
        ("P", {"outcome": "PF"}, 3, "files", "found PF"),
        ("P", {"outcome": ""}, 3, "files", "outcome expected P"),
        ("P", {"task_id": ""}, 3, "files", "task_id is blank"),
        ("P", {"task_pos": 60}, 3, "files", "no task or sample"),
        ("P", {"sample_index": -1}, 3, "files", "no task or sample"),
        ("P", {"model_version_id": "0" * 64}, 3, "files", "model_version_id expected"),
        ("P", {"task_pos": "3"}, 3, "files", "task_pos"),
        ("P", {"outcome": DELETE}, 3, "files", "outcome is missing"),
        ("P", {"prompt": "text"}, 3, "files", "prompt"),
        ("F", {"gold_answer": "-5000"}, 1, "golds", "gives too"),
        ("P", {"prompt.1.content": "An easier one."}, 3, "golds", "another prompt"),
        ("P", {"completion_text": boxing("GOLD1")}, 1, "regraded", "is marked P and grades F"),
        ("P", {"completion_text": "No box."}, 1, "regraded", "it boxes nothing"),
        ("F", {"completion_text": boxing("GOLD")}, 1, "regraded", "is marked F and grades P"),
        ("P", {"finish_reason": "length"}, 1, "regraded", "ended at the token cap"),
        ("P", {"finish_reason": None, "capped": True}, 1, "regraded", "ended at the token cap"),
        ("C", {"finish_reason": "stop", "capped": False}, 1, "regraded", "is marked C and grades F"),
        ("C", {"finish_reason": "stop"}, 3, "regraded", "why it ended"),
        ("C", {"finish_reason": "max_tokens", "capped": False}, 3, "regraded", "why it ended"),
        ("C", {"finish_reason": DELETE, "capped": DELETE}, 3, "regraded", "why it ended"),
        ("P", {"completion_text": None}, 3, "regraded", "no text"),
        ("F", {"completion_text": DELETE}, 3, "regraded", "no text"),
        ("P", {"gold_answer": DELETE}, 3, "regraded", "no gold"),
        ("P", {"gold_answer": ""}, 3, "regraded", "no gold"),
        ("P", {"completion_text": boxing("x<GOLD")}, 3, "regraded", "only in outline"),
    ],
)
def test_a_false_row_accuses_and_a_malformed_one_does_not(
    verify, site, monkeypatch, letter, values, code, check_id, words
):
    grade_in_process(monkeypatch)
    alter(site, letter, "head" if letter == "F" else "entries/1", **values)
    assert_found(verify(site), code, f"grades.{check_id}", words)


@pytest.mark.parametrize(
    ("letter", "values"),
    [
        ("E", {"completion_text": boxing("GOLD"), "finish_reason": "stop"}),
        ("C", {"completion_text": boxing("GOLD")}),
        ("C", {"finish_reason": DELETE}),
        ("P", {"gold_answer": lambda row: int(row["gold_answer"]), "new_key": [1]}),
    ],
)
def test_what_an_honest_row_may_hold(verify, site, letter, values):
    alter(site, letter, "entries/2" if letter == "E" else "entries/1", **values)
    assert verify(site).code == 0


@pytest.mark.parametrize("line", [b"{cut sho", b"[1]", b"null", b"\xff\xfe\xfa"])
def test_a_line_that_is_no_row_is_named_and_hides_no_earlier_lie(verify, site, line):
    republish_rows(site, [*read_rows(site), line])
    assert_found(verify(site), 3, "grades.files", "winner.jsonl.gz", "line 61")
    alter(site, "P", completion_text="No box.")
    assert_found(verify(site), 1, "grades.regraded", "entries/1")


def test_a_gold_or_a_problem_that_is_not_the_pools(verify, site):
    """Every model was held to it, and a task's body may have been corrected since."""
    files = {name: read_rows(site, name) for name in ("head", "winner", "entries/0", "entries/1", "entries/2")}

    def everywhere(path, value):
        for name, rows in files.items():
            for row in rows:
                if row["task_pos"] == 0:
                    change(row, path, value)
            republish_rows(site, rows, name)

    everywhere("prompt.1.content", "Reworded.")
    assert_found(verify(site), 0, "grades.golds", "the pool's text")
    everywhere("gold_answer", "-5000")
    check = verify(site).check("grades.golds")
    assert (check["status"], check["undecided"], "found -5000" in check["detail"]) == ("warn", True, True)


def test_missing_rows_and_files_are_ordinary_and_are_not_counted(verify, site):
    whole = verify(site).report["grades"]["replies"]
    republish_rows(site, read_rows(site)[10:])
    assert verify(site).check("grades.files")["status"] == "pass"
    (site / REPLIES / "entries/0.jsonl.gz").unlink()
    ran = verify(site)
    assert_found(ran, 0, "grades.files", "entries/0.jsonl.gz is not served")
    assert ran.report["grades"]["replies"] == whole - 70


@pytest.mark.parametrize(("pattern", "words"), [("*.gz", "no reply could be read"), ("meta.json", "early rounds")])
def test_with_no_replies_only_a_rounds_audit_can_pass(verify, site, pattern, words):
    for file in (site / REPLIES).rglob(pattern):
        file.unlink()
    assert_found(verify(site), 3, "grades.files", words)
    report = audit(site)
    assert (report.verdict, report.sections["grades"]["regraded"]) == ("consistent", 0)


def test_a_file_with_another_hash_accuses_only_as_the_site_serves_it(verify, site, serve):
    file, url = site / REPLIES / "winner.jsonl.gz", serve(site).url
    text = gzip.decompress(file.read_bytes())
    file.write_bytes(text)
    unpacked = verify(url)
    assert_found(unpacked, 3, "grades.files", "SHA-256 expected")
    assert unpacked.report["grades"]["regraded"] > verify(site).report["grades"]["regraded"]
    file.write_bytes(gzip.compress(text + b"\n"))
    assert_found(verify(site), 3, "grades.files", "SHA-256 expected")
    assert_found(verify(url), 1, "grades.files", "SHA-256 expected")


@pytest.mark.parametrize(
    ("path", "value", "code", "words"),
    [
        ("round_seed", other_hex, 0, "round_seed expected"),
        ("sha256", other_hex, 0, "sha256 expected"),
        ("schema", "sn120-v2-rollouts-gate-3", 3, "schema"),
        ("files", None, 3, "files is missing"),
        ("files.0.role", "judge", 3, "does not know"),
        ("files.0.role", "winner", 3, "model_version_id"),
        ("files.3.queue_pos", 0, 3, "model_version_id"),
        ("files.3.queue_pos", 9, 3, "no outcomes"),
    ],
)
def test_the_list_of_files_never_accuses(verify, site, path, value, code, words):
    edit(site / REPLIES / "meta.json", path, value)
    assert_found(verify(site), code, "grades.files", words)


@pytest.mark.parametrize(("path", "value"), [("files.0.key", DELETE), ("files.0.rows", "many"), ("files.0", None)])
def test_one_malformed_line_of_the_list_hides_no_lie_in_another_file(verify, site, path, value):
    alter(site, "P", completion_text="No box.")
    edit(site / REPLIES / "meta.json", path, value)
    assert_found(verify(site), 1, "grades.regraded", "entries/1")


def test_the_first_schema_names_files_by_role(verify, site):
    meta = json.loads((file := site / REPLIES / "meta.json").read_bytes())
    listed = meta["files"][:2]
    sha = hashed(json.dumps({each["role"]: each["sha256"] for each in listed}, sort_keys=True))
    file.write_text(json.dumps(meta | {"schema": "sn120-v2-rollouts-gate-1", "files": listed, "sha256": sha}))
    check = verify(site).check("grades.files")
    assert (check["status"], "in 2 files" in check["detail"]) == ("pass", True)


def test_a_sample_follows_its_seed_which_the_report_gives(verify, site):
    republish_rows(site, [row | {"completion_text": "No box."} for row in read_rows(site, "head")], "head")
    first = verify(site, "--sample", 150).report["grades"]
    assert (first["regraded"], first == verify(site, "--sample", 150, "--seed", first["seed"]).report["grades"]) == (
        150,
        True,
    )
    one, other = (verify(site, "--sample", 150, "--seed", seed).report["grades"]["differing"] for seed in (0, 1))
    assert one != other
    assert verify(site, "--sample", 10**6).report["grades"]["letters"] == verify(site).report["grades"]["letters"]


@pytest.mark.parametrize(("flag", "value"), [("--sample", 0), ("--timeout", 0), ("--timeout", "nan")])
def test_wrong_flags_get_one_line(verify, site, flag, value):
    verify(site, flag, value).assert_refused(flag)


def test_latex_golds_are_graded_in_a_worker(verify, latex_site):
    rows = read_rows(latex_site)
    row = next(row for row in rows if row["outcome"] == "P" and "frac" in row["gold_answer"])
    row["completion_text"] = "\\boxed{\\frac{1000}{3}}"
    republish_rows(latex_site, rows)
    ran = verify(latex_site)
    assert [(each["file"], each["task_pos"]) for each in ran.report["grades"]["differing"]] == [
        ("winner.jsonl.gz", row["task_pos"])
    ]
    assert_found(ran, 1, "grades.regraded", "is marked P and grades F")


def test_an_answer_that_outlasts_the_timeout_is_undecided(verify, site):
    alter(site, "P", completion_text=boxing("9^{9^{9^{9}}}"))
    assert_found(verify(site, "--timeout", 0.05), 3, "grades.regraded", "ran out of time")


def test_a_grader_that_crashes_or_is_another_version_never_accuses(verify, site, monkeypatch):
    alter(site, "P", completion_text=boxing("GOLD.5"))
    grade_in_process(monkeypatch)
    assert_found(verify(site), 1, "grades.regraded", "grades F")
    monkeypatch.setitem(graders.PUBLISHERS_VERSIONS, "sympy", "0.1")
    monkeypatch.setattr(graders, "_other_versions", graders._other_versions.__wrapped__)
    assert_found(verify(site), 3, "grades.regraded", "the publisher with 0.1")
    grade_in_process(monkeypatch, Lost(timed_out=False))
    assert_found(verify(site), 3, "grades.regraded", "crashed")


def test_without_math_verify_only_whole_numbers_are_regraded(verify, site, latex_site, monkeypatch):
    hide_math_verify(monkeypatch)
    assert verify(site).code == 0
    assert_found(verify(latex_site), 3, "grades.regraded", "pip install")
    report = audit(latex_site)
    assert_check(report, "grades.regraded", "warn", "pip install")
    assert report.verdict == "consistent"


def test_a_wrong_answer_in_a_text_wrapper_is_still_a_misgrade(verify, site, monkeypatch):
    grade_in_process(monkeypatch)
    alter(site, "P", completion_text=boxing("\\text{99999}"))
    assert_found(verify(site), 1, "grades.regraded", "99999")


def test_a_model_that_got_another_system_message_is_a_doubt(verify, site):
    alter(site, "P", prompt=lambda row: [{"role": "system", "content": row["gold_answer"]}, row["prompt"][1]])
    assert_found(verify(site), 3, "grades.golds", "another prompt")


def test_a_file_without_its_hash_is_regraded_from_the_site_but_not_from_a_copy(verify, site, serve):
    meta = next(site.rglob("meta.json"))
    listed = meta.read_bytes()
    alter(site, "P", completion_text=boxing("99999"))
    meta.write_bytes(listed)
    assert_found(verify(serve(site).url), 1, "grades.regraded", "99999")
    assert_found(verify(site), 3, "grades.files", "SHA-256 expected")


def test_a_reply_that_ends_at_once_is_a_wrong_answer(verify, site):
    alter(site, "F", name="head", completion_text="")
    assert verify(site).code == 0
