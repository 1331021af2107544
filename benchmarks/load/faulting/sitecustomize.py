"""With this folder on PYTHONPATH, SIGUSR2 makes a worker write to memory that it may only read."""

import signal

regions = []  # Giving one up would report the fault from here, and not from the step that meets it.


def write_where_forbidden(*_):
    import torch

    from paged_inference_engine.machine.virtual_memory import Region

    region = Region(1, torch.device("cuda" if torch.cuda.is_initialized() else "cpu"))
    regions.append(region)
    region.allocate()
    region.protect(writable=False)
    region.as_tensor().fill_(1)


signal.signal(signal.SIGUSR2, write_where_forbidden)
