"""Tables of completions as TRL and its own libraries write them."""

import datasets
import pyarrow.parquet

from replay.sql.gold import Question
from replay.sql.layouts import read_system
from replay.sql.pairing import align
from simulator import grpo


def aligned(file, texts):
    gold = [Question("pets", "SELECT 1", id=n, text=text) for n, text in enumerate(texts)]
    system = read_system(file.read_bytes(), file.name, gold)
    align(system, gold, "gold")
    return system


def test_the_table_that_grpotrainer_logs_is_read(tmp_path):
    settings = {"log_completions": True, "logging_strategy": "steps", "logging_steps": 1, "max_steps": 1}
    run = grpo.GrpoRun(settings | {"bf16": False, "max_completion_length": 4})
    grpo.make_trainer(grpo.make_model(tmp_path / "model"), tmp_path / "output", run).train()
    file = tmp_path / "output/completions/completions_00001.parquet"

    system = aligned(file, grpo.PROMPTS)
    found = [
        (grpo.PROMPTS[position], completion, logged.step)
        for position, each in zip(system.positions, system.predictions, strict=True)
        for completion, logged in zip(each.completions, each.logged, strict=True)
    ]
    rows = pyarrow.parquet.read_table(file).to_pylist()
    assert sorted(found) == sorted((row["prompt"], row["completion"], 1) for row in rows)
    assert [len(each.candidates) for each in system.predictions] == [4, 4]


def test_messages_of_mixed_shapes_are_read_through_their_json(tmp_path):
    question = 'Who is "Zoë"?'
    prompt = [{"role": "system", "content": "SQL."}, {"role": "user", "content": [{"type": "text", "text": question}]}]
    replies = [{"content": "SELECT 'ë'"}, {"content": "SELECT 2", "reasoning_content": "Hm."}]
    table = {
        "prompt": [prompt] * 2,
        "completion": [[{"role": "assistant"} | reply] for reply in replies],
        "reward_fn": [float("nan"), 3.0],
        "advantage": [0.0, 0.0],
    }
    file = tmp_path / "table"
    pyarrow.parquet.write_table(datasets.Dataset.from_dict(table, on_mixed_types="use_json").data.table, file)
    (prediction,) = aligned(file, ["Why?", question]).predictions
    assert prediction.candidates == ("SELECT 'ë'", "SELECT 2")
    assert [each.reward for each in prediction.logged] == [None, 3.0]
