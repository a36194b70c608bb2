"""One file for each optimizer. Each implements `replay.training.plan.Optimizer`."""
