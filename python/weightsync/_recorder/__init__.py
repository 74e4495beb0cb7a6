"""Records an engine's `load_weights` once, and replays it. Importing its files needs PyTorch.

`dry_run` runs the loader on tensors that have no data, while `model_state` keeps the model as it
is. `recording` decides from that what can be copied straight into place, and `coverage` what
would be left unwritten. `recorder` takes an update through all of it.
"""
