"""Lists what the machines that share a model must have in common, as far as the engine can see."""

import torch

from ..api import Traits
from ..machine.computation import digest_computation
from ..model.loader import Setup


def traits_of(setup: Setup) -> Traits:
    """Takes every setting as it was settled, so that a new one enters unasked, and so does what `auto` chose."""
    config = setup.config
    draft = setup.spec.draft
    # Every rank routes for itself. On another kind of processor, one could round its way to other experts.
    processor = torch.cuda.get_device_name() if config.device == "cuda" else torch.backends.cpu.get_cpu_capability()
    settings = {f"--{name.replace('_', '-')}": str(value) for name, value in config.model_dump().items()}
    return settings | {
        "the version of torch": str(torch.__version__),
        "the kind of processor": processor,
        "the model's configuration": digest_computation(setup.folder, setup.spec, config),
        "the draft head": f"{draft.method} with {draft.counts} drafts" if draft else "none",
    }
