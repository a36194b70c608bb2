"""Regrading text-to-SQL runs as BIRD and FINER-SQL grade them.

A question has a database and a gold query, and a prediction is correct if it gives the gold's
rows. The two projects disagree on what "the same rows" means, so both rules are here: "official"
always means BIRD's evaluator, and "finer" means FINER-SQL's reward.

There are three audits:

- `audit` grades prediction files. `gold`, `predictions`, `query_lines` and `databases` read the
  input, `running` shares the queries between workers, `scoring` turns the grades into figures,
  and `claims` holds a claimed score to them.
- `gold_cache` runs FINER-SQL's cached golds again. `cache_file` reads the cache, through
  `plain_pickle`, and `cached_rows` judges one entry.
- `bundle` compares FINER-SQL's archives with each other. `bundle_files` reads them.

SQL is untrusted, so it runs only in a `worker` process, which has a `sandbox` and a `judge` for
its latest gold. `metrics` and `finer` hold the grading rules, and `query_text` and `versions` say
when a result may not repeat. These four do no I/O.
"""
