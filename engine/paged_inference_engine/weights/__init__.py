"""From tensors' names in a checkpoint to this rank's share of them, ready to multiply by."""
