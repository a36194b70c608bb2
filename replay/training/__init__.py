"""The maths of training, as pure numpy functions: a plan of updates, its losses and its optimizers."""
