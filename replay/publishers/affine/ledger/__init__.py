"""The whole history: lineage, verdicts, the queue and pay."""
