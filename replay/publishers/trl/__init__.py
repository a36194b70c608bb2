"""Steps of TRL's GRPOTrainer: recording them, and reading a record. The format is in docs/record-format.md."""
