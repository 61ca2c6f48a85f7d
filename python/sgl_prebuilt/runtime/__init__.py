"""From a Python call to a launch: tensor contracts, launch plans, loading, torch.ops."""

# Importing torch imports the ops, which import this package's modules. So it has to happen here,
# before any of them is half done.
import torch  # noqa: F401
