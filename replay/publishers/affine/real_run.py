"""What we know of the real run from outside its turns: its key, its reference and its dated rules.

The table is our own reading, so differing from it never accuses.
"""

from dataclasses import dataclass
from datetime import UTC, datetime
from typing import Any

RUN_ID = "affine-mimo9b-grpo-20261013"
AUTHORITY = "3301134b38401196d006a621ac4a772bb4b0e6afa15a7d34a0d1ae5f2c630bcd"
TABLE = "our table of the real run, as of 2026-11-14"
"""How reports name this module as the origin of a value."""
FIRST_TURN_EPOCH = 196
"""Earlier epochs were judged, but have no turn.json."""
LAST_KNOWN_EPOCH = 1311
TASKS_SHA256 = "77a4524abc279d0e6e95ec87d0e5604f501c8e409ac5ab656ecabf060ab50fe3"
"""The hash of the file of tasks that the run draws from."""

REFERENCE_ID = "87de8304e9d33dde39b81a41fdbbf306426ea6fd993b7d85332e6a48e8a4bbae"
"""The checkpoint that the KL term is measured from."""
REFERENCE_REPOSITORY = "hf://XiaomiMiMo/MiMo-V2.6-Distill-Qwen-9B@2367e865d009c13ac81713a2878291d33ab28177"

TOKENIZER_SIZE = 248_077
"""The output matrix has more rows, which are never sampled."""
SAMPLING_TERMS: dict[str, Any] = {
    "sampling_contract": {
        "calibration": {"harness_sha256": "9245ecb73e860e09fc3b6d0579ff5d03da51f370919fe5050f1bb350740de059"}
    },
    "group_contract": {
        "version": "complete-canonical-group-v1",
        "group_size": 8,
        "min_success": 1,
        "min_completed_failure": 1,
        "outcome_policy": "completed-eos-math-unresolved-failure-v2",
    },
    "training": {"sampling": {"temperature": 1.0, "top_k": 20, "top_p": 0.95}},
}
"""What epoch 214 announced, under a manifest's names. It stands in for an epoch whose own manifest is gone."""

# The versions of the optimizer step, oldest first.
SIGN_STEP = "v833-fresh-adam-v1"
MASTER_STEP = "v833f-fresh-adam-fp32-master-v1"
DIRECTION_STEP = "v833i-normgrad-fp32-master-v1"

KL_REMOVED_AT = datetime(2026, 11, 5, tzinfo=UTC).timestamp()
"""When the KL term was taken out of the loss. Only the day is known."""
SCALED_SHARES = (
    datetime(2026, 11, 2, tzinfo=UTC).timestamp(),
    datetime(2026, 11, 4, 6, tzinfo=UTC).timestamp(),
)
"""From epoch 581 until 3 November, shares were scaled by private factors."""
RELAXED_BAR_EPOCHS = range(513, 553)
"""The gate's bar fell with the time since the last GREEN, so no one value can be expected."""
ROUNDS_FROM_EPOCH = 271
"""From here on, turns are judged in rounds, and the summaries keep showing the earlier gate's thresholds."""
BATCH_KEPT_FROM_EPOCH = 296
"""From here on, a batch's tasks are no longer taken out of the gate's sample."""
CAP_BY_ROLLOUTS_FROM_EPOCH = 507
"""From here on, a cap rate can be recomputed only if the gate says that its rule is task-level."""
EARLIER_CAP = 8192
"""For a while after the cap first rose, an output of exactly this length still counted as capped."""


@dataclass(frozen=True)
class Change:
    """Values that hold from an epoch on. None withdraws one."""

    epoch: int
    values: dict[str, Any]


_CHANGES = (
    Change(152, {"z_min": -1.0, "z_inclusive": False}),
    Change(154, {"z_min": -1.5, "z_inclusive": True}),
    Change(168, {"z_min": 0.0, "z_inclusive": False}),
    Change(
        196,
        {
            "version": SIGN_STEP,
            "lr": 5e-7,
            "adam_eps": 1e-8,
            "weight_decay": 0.01,
            "tensor_cap": 2e-5,
            "norm_cap": 1.0,
            "max_gradient_norm": 1.0,
            "freeze": [],
            "loss_scale": 0.5635,
            "kl": 0.02,
            "reference": REFERENCE_ID,
            "overlong_start": 6000,
            "overlong_end": 8192,
            "overlong_penalty": 0.5,
            "derail_mask": True,
            "derail_window": 32,
            "derail_threshold": -3.0,
            "derail_tail": 64,
            "cap_max": 0.2,
            "min_tasks": 200,
            "pool": 7496,
            "sample_size": 1000,
        },
    ),
    Change(271, {"z_min": 1.0, "min_tasks": 100, "sample_size": None, "sigma_floor": 0.022}),
    Change(274, {"version": MASTER_STEP}),
    Change(354, {"version": DIRECTION_STEP, "temperature": 1.0, "top_k": 20, "top_p": 0.95, "sigma_floor": 0.0}),
    Change(497, {"pool": None}),
    Change(507, {"cap_max": 0.33}),
    Change(590, {"overlong_start": 10096, "overlong_end": 12288}),
    Change(821, {"overlong_start": 26923, "overlong_end": 32768}),
)
UNSTATED_FROM_EPOCH = 590
UNSTATED = ("overlong_start", "overlong_end")
"""From that epoch on, turns still show the old values of these."""


def values_at(epoch: int) -> dict[str, Any]:
    """The recipe and the gate's thresholds at an epoch, as far as the table knows them."""
    values: dict[str, Any] = {}
    for change in _CHANGES:
        if change.epoch <= epoch:
            values |= change.values
    if epoch in RELAXED_BAR_EPOCHS:
        del values["z_min"]
    return {name: value for name, value in values.items() if value is not None}
