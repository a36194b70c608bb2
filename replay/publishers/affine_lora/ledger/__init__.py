"""`verify ledger` for rounds: the chain of heads, the confirmations, and who is paid."""
