"""Stands in for a trainer, which saves another checkpoint of the same model."""

import shutil

UNTRAINED = ("layer_scalar", "put_min", "put_max")  # These are buffers of Gemma 4.


def trained(source, folder, change=None):
    """Copies a model with noise on each of its weights. `change` then edits the main file's tensors in place."""
    import torch
    from safetensors.torch import load_file, save_file

    shutil.copytree(source, folder, dirs_exist_ok=True)
    generator = torch.Generator().manual_seed(1)
    for file in sorted(folder.rglob("*.safetensors")):
        weights = {name: tensor.clone() for name, tensor in load_file(file).items()}
        for name, tensor in weights.items():
            if tensor.is_floating_point() and tensor.itemsize > 1 and not name.endswith(UNTRAINED):
                tensor.mul_(1 + 0.2 * torch.rand(tensor.shape, generator=generator))
        if change and file == folder / "model.safetensors":
            change(weights)
        save_file(weights, file, metadata={"format": "pt"})
    return folder
