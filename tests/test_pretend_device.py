"""The pretend GPU refuses and counts what it should, and whole audits on it agree with the CPU."""

import itertools
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import nullcontext
from unittest.mock import patch

import numpy as np
import pytest
import torch

import replay
from benchmarks import launches
from benchmarks.hollow import WEIGHTS, hollow_files, sparse_checkpoint
from benchmarks.synthetic import NINE_B
from replay.engine import gradient, limits, machine
from replay.engine.settings import Settings
from replay.engine.synthetic import narrowed
from replay.models.model import Model
from replay.store.store import Store
from simulator.device import Route, pretend_device
from tests.helpers import ROOT
from tests.pretend import TWO_MIXERS, clear_tensor_caches, forgotten_tensors, untrained_site  # noqa: F401
from tests.round_batches import one_round


@pytest.fixture(params=[False, True], ids=["values", "shapes"])
def usage(request):
    with pretend_device(capacity=2**20, shapes_only=request.param) as usage:
        yield usage


def ones(*shape, dtype=torch.float32):
    return torch.ones(shape, dtype=dtype, device="cuda")


def test_tensors_report_the_gpu_and_carry_their_values():
    with pretend_device():
        x = torch.arange(6.0).view(2, 3).to("cuda")
        assert (x.device, x.is_cuda, x.cpu().is_cuda) == (torch.device("cuda:0"), True, False)
        assert x.to(x.device) is x
        x[0, 1:] = 7
        x.T[0].mul_(2)
        assert x.tolist() == [[0, 7, 7], [6, 4, 5]]
        assert x[[1], np.array([2])].item() == 5
        assert x.take(torch.tensor([3], device="cuda")).tolist() == [6]
        assert x.index_select(1, x.new_tensor([0], dtype=torch.int64)).tolist() == [[0], [6]]
        assert torch.add(x, 1, out=x.new_empty(0))[1].tolist() == [7, 5, 6]


def test_narrow_products_are_summed_in_fp32_and_rounded_once():
    with pretend_device():
        row, column = ones(1, 257, dtype=torch.bfloat16), ones(257, 1, dtype=torch.bfloat16)
        assert (row @ column).item() == 256
        assert torch.mm(row, column, out_dtype=torch.float32).item() == 257
        assert ones(1, 1, dtype=torch.bfloat16).addmm_(row, column, beta=3).item() == 260


def test_torch_is_left_as_it_was():
    before = torch.cuda.is_available(), torch.empty, torch.Tensor.to, threading.Thread.start
    with pretend_device():
        assert (torch.cuda.is_available(), torch.cuda.device_count(), torch.cuda.is_bf16_supported()) == (True, 1, True)
        assert not torch.empty(1, device="meta").is_cuda
        kept = ones(1)
    assert (torch.cuda.is_available(), torch.empty, torch.Tensor.to, threading.Thread.start) == before
    with pytest.raises(RuntimeError, match="after its device"):
        kept + 1


REFUSALS = {
    "a host operand": (lambda: ones(2) + torch.ones(2), "same device"),
    "a host scalar as the result": (lambda: torch.tensor(1.0).add_(ones()), "same device"),
    "a host factor": (lambda: ones(2, 2) @ torch.ones(2, 2), "same device"),
    "a host out": (lambda: torch.mul(ones(2), 2, out=torch.empty(2)), "same device"),
    "a host part": (lambda: torch.cat([ones(2), torch.ones(2)]), "same device"),
    "a host mask": (lambda: ones(2).masked_fill(torch.ones(2, dtype=torch.bool), 0), "same device"),
    "host indices to index_select": (lambda: ones(2).index_select(0, torch.tensor([0])), "same device"),
    "host indices to take": (lambda: ones(2).take(torch.tensor([0])), "same device"),
    "device indices into the host": (lambda: torch.ones(2)[ones(1, dtype=torch.int64)], "same device"),
    "numpy": (lambda: ones(2).numpy(), "to numpy"),
    "asarray": (lambda: np.asarray(ones(2)), "to numpy"),
    "mixed factors": (lambda: ones(2, 2) @ ones(2, 2, dtype=torch.bfloat16), "same dtype"),
    "a wider sum": (lambda: ones(2, 2).addmm_(*[ones(2, 2, dtype=torch.bfloat16)] * 2), "same dtype"),
    "a wider out": (lambda: torch.mm(*[ones(2, 2, dtype=torch.bfloat16)] * 2, out=ones(2, 2)), "same dtype"),
    "integer factors": (lambda: torch.mm(*[ones(2, 2, dtype=torch.int64)] * 2), "not implemented"),
    "a copy of another shape": (lambda: ones(2).copy_(torch.ones(3)), "size"),
    "pinning on the device": (lambda: torch.empty(2, device="cuda", pin_memory=True), "pinned"),
    "a second GPU": (lambda: torch.ones(2).to("cuda:1"), "ordinal"),
}


@pytest.mark.parametrize("mistake", REFUSALS)
def test_what_cuda_refuses_is_refused(usage, mistake):
    make, words = REFUSALS[mistake]
    with pytest.raises((RuntimeError, TypeError), match=words):
        make()


def test_host_scalars_and_host_indices_are_allowed(usage):
    x = ones(3) * torch.tensor(2.0)
    x[torch.tensor([0, 1])] = x[torch.tensor([1, 2])]
    assert x.is_cuda
    assert usage.bytes_to_device == 4 * 8


def test_launches_are_counted_after_composites_are_decomposed(usage):
    x = torch.empty(4, 6, device="cuda")
    x.view(2, 12).T[1:].unsqueeze(0).split(2, dim=1)
    x.contiguous().float().detach().reshape(-1)
    x.new_empty(0).add_(1)
    assert not usage.launches
    x.T.reshape(-1)
    torch.nn.functional.pad(x, (0, 1))
    with torch.inference_mode():
        torch.nn.functional.linear(x, x)
    assert usage.launches == {"clone": 1, "fill": 1, "copy": 1, "mm": 1}


def test_flops_are_counted_by_the_type_of_the_factors(usage):
    ones(5, 2, 3) @ ones(5, 3, 4)
    ones(2, 3) @ ones(3)
    left, right, out = (ones(*shape, dtype=torch.bfloat16) for shape in ((2, 3), (3, 4), (2, 4)))
    assert torch.addmm(out, left, right, out=out) is out
    assert usage.flops == {torch.float32: 240 + 12, torch.bfloat16: 48}


def test_copies_are_counted_by_their_route(usage):
    pinned, stream = torch.empty(8, pin_memory=True), torch.cuda.Stream("cuda")

    def load():
        with torch.cuda.stream(stream):
            loaded = torch.from_numpy(pinned.numpy()[2:]).to("cuda", non_blocking=True)
            loaded.record_stream(torch.cuda.current_stream("cuda"))
        stream.synchronize()
        return loaded

    with ThreadPoolExecutor(1) as reader:
        loaded = reader.submit(load).result()
    torch.cuda.current_stream("cuda").wait_stream(stream)
    pinned[:6].copy_(loaded, non_blocking=True)
    torch.ones(3).cuda()[0].item()
    assert (pinned.is_pinned(), pinned.clone().is_pinned(), loaded.is_pinned()) == (True, False, False)
    assert not usage.launches
    assert usage.copied == {
        Route(to_device=True, pinned=True, non_blocking=True, stream=stream.stream_id): 24,
        Route(to_device=False, pinned=True, non_blocking=True, stream=0): 24,
        Route(to_device=True, pinned=False, non_blocking=False, stream=0): 12,
        Route(to_device=False, pinned=False, non_blocking=False, stream=0): 4,
    }


def test_memory_is_held_until_the_last_view_goes_and_can_run_out(usage):
    view = ones(2**17)[:1]
    assert torch.cuda.mem_get_info("cuda") == (2**19, 2**20)
    with pytest.raises(torch.OutOfMemoryError):
        ones(2**17 + 1)
    view = view.clone()
    assert (torch.cuda.memory_allocated("cuda"), usage.peak_bytes) == (512, 2**19 + 512)


def test_a_device_of_shapes_holds_any_size_and_gives_zeros():
    with pretend_device(shapes_only=True) as usage:
        large = ones(2**16, 2**16)
        assert not (large @ large)[0].cpu().any()
        assert not torch.ones(3).copy_(ones(3)).any()
    assert (usage.peak_bytes, usage.flops.total()) == (2**35, 2**49)


@pytest.mark.parametrize("max_memory", [None, 10**6], ids=["resident", "streamed"])
def test_shapes_alone_give_the_same_counts_as_values(tmp_path, max_memory):
    head, reference = (Model.of(sparse_checkpoint(tmp_path / role, TWO_MIXERS)) for role in ("head", "reference"))
    settings = Settings("bf16", "cuda", max_memory=max_memory)
    counts = []
    for shapes_only in (False, True):
        clear_tensor_caches()
        store = Store(tmp_path / f"store-{shapes_only}")
        files = hollow_files(tmp_path) if shapes_only else nullcontext()
        with files as traffic, pretend_device(shapes_only=shapes_only) as usage:
            launches.one_pass(head, reference, [600, 70], settings, store)
        counts.append((usage.launches, usage.flops, usage.bytes_to_device))
    assert counts[0] == counts[1]
    assert traffic.read[tmp_path / "head" / WEIGHTS] > 0
    assert usage.bytes_to_host > traffic.written.total()
    assert launches.figures(usage, traffic, {"head": head})[0] == f"Kernel launches: {counts[0][0].total():,}"


def test_the_counted_turn_has_the_real_size():
    lengths = launches.turn_lengths(launches.ROLLOUTS)
    assert (len(lengths), sum(lengths), max(lengths) > 10 * min(lengths)) == (72, 250_000, True)


@pytest.fixture(scope="module")
def long_site(tmp_path_factory):
    return untrained_site(tmp_path_factory.mktemp("long") / "site", [1100, 40, 300, 90])


@pytest.fixture
def audited(tmp_path, monkeypatch):
    """Each audit has a new store, so that none reads another's scores. Gives the report and the device's usage."""
    stores = (tmp_path / f"store-{number}" for number in itertools.count())

    def run(site, number=1, *, audit=replay.audit_turn, device="cuda", **options):
        monkeypatch.setenv("REPLAY_CACHE", str(next(stores)))
        with pretend_device() if device == "cuda" else nullcontext() as usage:
            report = audit(number, site, device=device, **options)
        assert usage is None or usage.flops.total() > 0
        return report, usage

    return run


def figures(report):
    return [report.sections["replay"][key] for key in ("checkpoint", "objective_loss", "preclip_gradient_norm")]


def gradient_norms(report):
    return report.sections["replay"]["tensor_gradient_norms"]


@pytest.mark.parametrize(("precision", "tolerance"), [("fp32", 1e-3), ("bf16", 0.1)])
def test_a_replay_agrees_with_the_cpu_and_spilling_changes_no_byte(audited, long_site, precision, tolerance):
    on_cpu, _ = audited(long_site, precision=precision, device="cpu")
    resident, roomy = audited(long_site, precision=precision)
    spilled, cramped = audited(long_site, precision=precision, max_memory=10**6)
    assert resident.sections["environment"]["device"] == "Pretend GPU"
    assert gradient_norms(resident) == pytest.approx(gradient_norms(on_cpu), rel=tolerance)
    assert figures(spilled) == figures(resident)
    assert cramped.bytes_to_device > roomy.bytes_to_device
    assert cramped.peak_bytes < roomy.peak_bytes


def test_probes_name_a_dropped_rollout_as_on_the_cpu(audited):
    site = ROOT / "fixtures/rollout-dropped/site"
    on_cpu, _ = audited(site, seed=0, device="cpu")
    report, _ = audited(site, seed=0)
    assert report.verdict == on_cpu.verdict == "mismatch"
    named, expected = ([each["row"] for each in one.sections["suspects"]] for one in (report, on_cpu))
    assert named == expected != []


def test_a_free_file_with_a_top_k_support_gives_the_cpus_checkpoint_in_fp64(audited):
    site = ROOT / "fixtures/free-file/site"
    on_cpu, _ = audited(site, 3, precision="fp64", device="cpu")
    report, usage = audited(site, 3, precision="fp64")
    assert usage.launches["topk"] > 0
    assert (report.verdict, figures(report)[0]) == (on_cpu.verdict, figures(on_cpu)[0])


def test_a_rounds_training_is_replayed(audited, tmp_path):
    run = one_round(tmp_path / "run", options={"family": "llama"})
    report, _ = audited(run.site, audit=replay.audit_round)
    assert (report.verdict, report.sections["weights"]["update_cosine"] > 0.999) == ("consistent", True)


def counted_pass(folder, max_memory=None, host_bytes=10**11, precision="bf16"):
    """With shapes alone, on three packs. No resume point is saved."""
    head, reference = (Model.of(sparse_checkpoint(folder / role, TWO_MIXERS)) for role in ("head", "reference"))
    settings = Settings(precision, "cuda", max_memory=max_memory)
    with (
        patch.object(limits, "free_memory", lambda: host_bytes),
        patch.object(gradient, "SAVE_OVERHEAD", 0),
        hollow_files(folder) as traffic,
        pretend_device(shapes_only=True) as usage,
    ):
        launches.one_pass(head, reference, [9000, 300, 70], settings, Store(folder / "store"))
    weights = sum(tensor.nbytes for tensor in head.tensors.values())
    return usage, traffic, [traffic.read[folder / role / WEIGHTS] / weights for role in ("head", "reference")]


@pytest.mark.parametrize("precision", ["fp32", "bf16"])
def test_with_room_each_weight_is_read_once_and_goes_up_pinned_on_its_own_stream(tmp_path, precision):
    usage, traffic, times_read = counted_pass(tmp_path, precision=precision)
    assert (times_read, traffic.written.total()) == ([1, 1], 0)
    loaded = [copied for route, copied in usage.copied.items() if route.pinned and route.non_blocking and route.stream]
    assert sum(loaded) == traffic.read.total()
    assert (usage.flops[torch.bfloat16] > 0) == (precision == "bf16")


def test_a_gpu_spills_to_the_host_before_the_disk(tmp_path):
    usage, traffic, times_read = counted_pass(tmp_path / "large host", max_memory=10**6)
    assert (usage.bytes_to_host > 10**6, traffic.written.total(), times_read[0] > 1) == (True, 0, True)
    clear_tensor_caches()
    assert counted_pass(tmp_path / "small host", max_memory=10**6, host_bytes=0)[1].written.total() > 10**6


def test_spilling_to_the_host_or_the_disk_gives_the_same_bytes(audited, long_site, monkeypatch):
    to_host, _ = audited(long_site, max_memory=10**6)
    monkeypatch.setattr(machine, "HOST_SPILL_SHARE", 0)
    assert figures(audited(long_site, max_memory=10**6)[0]) == figures(to_host)


def test_only_a_gpus_bf16_replay_allows_tf32_and_every_switch_is_put_back():
    def switches():
        matmul = torch.backends.cuda.matmul
        return matmul.allow_tf32, matmul.allow_bf16_reduced_precision_reduction

    before = switches()
    for precision, device in itertools.product(("fp32", "bf16"), ("cpu", "cuda")):
        with machine.repeatable(Settings(precision, device)):
            assert switches() == ((precision, device) == ("bf16", "cuda"), False)
        assert switches() == before


def test_short_rollouts_keep_to_the_budget_though_the_delta_rule_pads_them(tmp_path):
    wide = narrowed(NINE_B, 4096, 2, 600)
    head, reference = (Model.of(sparse_checkpoint(tmp_path / role, wide)) for role in ("head", "reference"))
    settings = Settings("bf16", "cuda", max_memory=20 * 10**9)
    with hollow_files(tmp_path), pretend_device(shapes_only=True) as usage:
        launches.one_pass(head, reference, [50] * 105, settings, Store(tmp_path / "store"))
    assert settings.max_memory / 5 < usage.peak_bytes < settings.max_memory
