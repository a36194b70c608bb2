"""Regrading text-to-SQL runs as BIRD and FINER-SQL grade them.

A question has a database and a gold query, and a prediction is correct if it gives the gold's
rows. The two projects disagree on what "the same rows" means, so both rules are here: "official"
always means BIRD's evaluator, and "finer" means FINER-SQL's reward.

There are three audits:

- `audit` grades prediction files. `gold` and `predictions` read them, `running` shares the queries
  between workers, and `scoring` turns the grades into figures.
- `gold_cache` runs FINER-SQL's cached golds again. `cache_file` reads the cache.
- `bundle` compares FINER-SQL's archives with each other. `bundle_files` reads them.

SQL is untrusted, so it runs only in worker processes, each of which is a `judge` with a `sandbox`.
`metrics` and `finer` hold the grading rules, and do no I/O.
"""
