"""Regrading text-to-SQL runs as BIRD and FINER-SQL grade them.

A question has a database and a gold query, and a prediction is correct if it gives the gold's
rows. The two projects disagree on what "the same rows" means, so both rules are here: "official"
always means BIRD's evaluator, and "finer" means FINER-SQL's reward.

There are three audits:

- `audit` grades the prediction files of a `request`.
  - `inputs` reads them: `gold`, `databases`, and `predictions` in any of the `layouts`
    (`query_lines`, `records`, `parquet`, `completions`). `pairing` and `lookup` find their questions.
  - `running` shares the queries between workers.
  - `scoring`, `rollouts`, `comparison` and `cases` turn the grades into the report's sections,
    `summary` and `labels` give its words, and `claims` holds a claimed score to it.
- `gold_cache` runs FINER-SQL's cached golds again. `cache_file` reads the cache, through
  `plain_pickle`, and `cached_rows` judges one entry.
- `bundle` compares FINER-SQL's archives with each other. `bundle_files` reads them, and
  `bundle_tree` finds them, packed or not.

SQL is untrusted, so it runs only in a `worker` process, which has a `sandbox` and a `judge` for
its latest gold. `metrics` and `finer` hold the grading rules, `differences` says how two results
differ, and `query_text` and `versions` say when one may not repeat. These five do no I/O.
"""
