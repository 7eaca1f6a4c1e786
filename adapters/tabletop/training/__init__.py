"""Training the built-in model from the simulator alone: `python -m worldsvc.adapters.tabletop.training`."""
