"""One file for each loss. Each implements `replay.training.plan.Loss`."""
