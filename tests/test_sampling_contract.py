"""The checks of the sampling contract that need no model, and the context that archives and exports keep."""

import shutil
from dataclasses import replace

import pytest

from simulator.batches import make_batch
from simulator.contract import Contract
from simulator.publisher import start
from simulator.wire import Signer
from tests.helpers import DELETE, change, edit, load, other_hex, turn_file
from tests.sampled import CAP, publish

ROLLOUT = "batch.rollouts.1"
REPLY = f"{ROLLOUT}.turns.0"


class Run:
    """It publishes made-up rollouts, since no model is run on them."""

    def __init__(self, folder):
        self.publisher = start(folder, "llama", num_hidden_layers=1)
        self.site = self.publisher.site

    def publish(self, epoch=1, tasks=lambda tasks: tasks, **terms):
        contract = self.publisher.contract_of(epoch, CAP, **{"group_size": 4} | terms)
        publish(self.publisher, epoch, tasks(make_batch(self.publisher.tokenizer, 0, [4, 4], CAP)), contract)


@pytest.fixture
def run(tmp_path):
    return Run(tmp_path)


@pytest.fixture
def checked(cli):
    def check(source, name, *options):
        ran = cli("verify", "sampling", 1, "--source", source, "--sample", 1, "--json", *options)
        assert ran.code in (0, 3)
        found = ran.check(f"sampling.{name}")
        return found["status"], found["detail"]

    return check


def test_documents_in_order_pass(run, checked):
    run.publish()
    assert {checked(run.site, name)[0] for name in ("groups", "receipts", "binding")} == {"pass"}


@pytest.mark.parametrize(
    ("name", "path", "value"),
    [
        ("receipts", f"{ROLLOUT}.sampling.attempt", 9),
        ("receipts", f"{ROLLOUT}.sampling.version", "other"),
        ("receipts", f"{ROLLOUT}.sampling.binding_sha256", other_hex),
        ("receipts", f"{ROLLOUT}.sampling", 5),
        ("receipts", f"{ROLLOUT}.sampling.attempt", 10**400),
        ("receipts", f"{REPLY}.behavior_sampling.attempt", 0),
        ("receipts", f"{REPLY}.behavior_sampling.binding_sha256", other_hex),
        ("receipts", f"{REPLY}.behavior_sampling.output_sha256", other_hex),
        ("receipts", f"{REPLY}.behavior_sampling.prompt_sha256", DELETE),
        ("receipts", f"{REPLY}.behavior_sampling.behavior_selected_logprobs", lambda each: each[1:]),
        ("receipts", f"{REPLY}.behavior_sampling.behavior_selected_logprobs", lambda each: [0.1, *each[1:]]),
        ("receipts", f"{REPLY}.behavior_sampling", []),
        ("receipts", f"{REPLY}.proofs", lambda each: each[1:]),
        ("receipts", f"{REPLY}.proofs", lambda each: ["é", *each[1:]]),
        ("receipts", f"{REPLY}.proofs", lambda each: ["AAAA" + each[0][4:], *each[1:]]),
        ("binding", "batch.sampling_context_sha256", other_hex),
        ("binding", f"{REPLY}.behavior_sampling.binding_sha256", other_hex),
        ("binding", "scope_sha256", other_hex),
        ("binding", "group_id", other_hex),
    ],
)
def test_a_field_out_of_order_is_a_warning_that_names_it(run, checked, monkeypatch, name, path, value):
    stamp = Contract.stamp

    def stamp_badly(contract, document):
        stamp(contract, document)
        change(document, path, value)

    monkeypatch.setattr(Contract, "stamp", stamp_badly)
    run.publish()
    status, detail = checked(run.site, name)
    assert (status, path.rpartition(".")[2] in detail) == ("warn", True)


def with_replies(alter):
    return lambda tasks: [replace(tasks[0], replies=alter(tasks[0].replies)), *tasks[1:]]


def all_graded(outcome, score):
    def alter(replies):
        ended = next(each for each in replies if not each.capped)
        return [replace(ended, outcome=outcome, score=score)] * len(replies)

    return with_replies(alter)


def first_with_tokens(alter, **changes):
    return with_replies(lambda replies: [replace(replies[0], tokens=alter(replies[0].tokens), **changes), *replies[1:]])


@pytest.mark.parametrize(
    ("words", "how"),
    [
        ("nonces", {"tasks": with_replies(lambda replies: replies[:3])}),
        ("nonces", {"group_size": 2}),
        ("min_success", {"tasks": all_graded("wrong", 0.0)}),
        ("min_completed_failure", {"tasks": all_graded("correct", 1.0)}),
        ("has 2 groups", {"tasks": lambda tasks: [tasks[0], replace(tasks[1], index=tasks[0].index)]}),
        ("max_batches", {"max_groups": 1}),
        ("first end token", {"tasks": first_with_tokens(lambda tokens: [tokens[-1], *tokens])}),
        ("the cap is", {"tasks": first_with_tokens(lambda tokens: [5] * CAP + tokens)}),
    ],
)
def test_a_group_out_of_order_is_a_warning(run, checked, words, how):
    run.publish(**how)
    status, detail = checked(run.site, "groups")
    assert (status, words in detail) == ("warn", True)


@pytest.mark.parametrize(("policy", "status"), [("a-unresolved-failure-v2", "pass"), ("a-masked-v1", "warn")])
def test_the_policy_decides_whether_an_unresolved_answer_is_a_failure(run, checked, monkeypatch, policy, status):
    usual = Contract.group_contract.fget
    monkeypatch.setattr(Contract, "group_contract", property(lambda each: usual(each) | {"outcome_policy": policy}))
    run.publish(tasks=with_replies(lambda each: [each[0], *[replace(each[1], outcome="unresolved")] * 3]))
    assert checked(run.site, "groups")[0] == status


def test_a_binding_that_the_miner_picked_is_noticed(run, checked, monkeypatch):
    context = Contract.context
    monkeypatch.setattr(Contract, "context", lambda contract: context(contract) | {"lucky": 7})
    run.publish()
    assert (checked(run.site, "receipts")[0], checked(run.site, "binding")[0]) == ("pass", "warn")


@pytest.mark.parametrize("why", ["version", "dispatched"])
def test_a_binding_that_we_may_derive_wrongly_is_no_warning(run, checked, monkeypatch, why):
    context = Contract.context
    monkeypatch.setattr(Contract, "context", lambda contract: context(contract) | {"new": 7})
    if why == "version":
        monkeypatch.setattr("simulator.contract.VERSION", "another-v2")
    run.publish()
    if why == "dispatched":
        edit(turn_file(run.site, 1), "dispatch.header.manifest_sha256", "0" * 64)
    status, detail = checked(run.site, "binding")
    assert (status, why in detail) == ("skipped", True)


@pytest.mark.parametrize(
    ("path", "value"),
    [
        ("environments", [5]),
        ("environments.0.harness.top_k", "all"),
        ("group_transport_policy", []),
        ("group_transport_policy.vocab_size", 0),
        ("required_client_features", ["a", 1]),
        ("source_bundle", DELETE),
    ],
)
def test_a_malformed_opening_stops_only_what_needs_it(cli, run, checked, monkeypatch, path, value):
    run.publish()
    change(terms := run.publisher.contract.opening(), path, value)
    monkeypatch.setattr(Contract, "opening", lambda _: terms)
    run.publisher.sign_links(run.publisher.head)
    assert (checked(run.site, "receipts")[0], checked(run.site, "binding")[0] != "pass") == ("pass", True)
    assert cli("turn", 1, "--source", run.site, "--sample", 1).code == 0


def test_a_context_that_holds_a_credential_is_not_exported(cli, run, monkeypatch, tmp_path):
    opening = Contract.opening
    monkeypatch.setattr(Contract, "opening", lambda each: opening(each) | {"environment_revision": "/a?token=secret"})
    run.publish()
    cli("archive", "--source", run.site, "--export", tmp_path / "export")
    assert (tmp_path / "export/mining.json").exists() and not (tmp_path / "export/sampling").exists()


def test_an_opening_that_the_authority_did_not_sign_is_not_used(cli, run, checked):
    run.publish()
    honest, run.publisher.signer = run.publisher.signer, Signer("somebody else")
    run.publisher.sign_links(run.publisher.head)
    assert "signer expected" in checked(run.site, "binding")[1]
    cli("archive", "--source", run.site)
    run.publisher.signer = honest
    run.publish(2)
    assert checked(run.site, "binding")[0] == "skipped"


@pytest.fixture
def archived(cli, run, serve):
    """Epoch 1 was archived while it was current, with presigned links, and epoch 2 has replaced it."""
    server = serve(run.site)
    for epoch in (1, 2):
        run.publish(epoch)
        run.publisher.sign_links(run.publisher.head, query="?X-Amz-Signature=secret")
        edit(run.site / "mining.json", "current_url", lambda link: f"{link}?X-Amz-Signature=secret")
        assert cli("archive", "--source", server.url).code == 0
    return server.url


def test_an_archive_keeps_a_past_epochs_context(archived, run, checked):
    assert checked(run.site, "binding")[0] == "skipped"
    for options in ((), ("--offline",)):
        status, detail = checked(archived, "binding", *options)
        assert (status, "signed opening" in detail) == ("pass", True)


def test_an_export_keeps_the_context_without_any_credential(cli, archived, checked, serve, tmp_path, store_root):
    first, second = tmp_path / "first", tmp_path / "second"
    assert cli("archive", "--source", archived, "--export", first).code == 0
    assert not any(b"secret" in file.read_bytes() for file in first.rglob("*.json"))
    assert load(first / "sampling/1.json")["version"] == 1
    shutil.rmtree(store_root)
    for source in (first, serve(first).url):
        status, detail = checked(source, "binding")
        assert (status, "unsigned extract" in detail) == ("pass", True)
    cli("archive", "--source", first, "--export", second)
    assert checked(second, "binding")[0] == "pass"

    for path, value, words in (("payload.run_id", "other", "payload_sha256"), ("version", 2, "version")):
        edit(second / "sampling/1.json", path, value)
        shutil.rmtree(store_root)
        status, detail = checked(second, "binding")
        assert (status, words in detail) == ("skipped", True)
