"""Latent attention in its absorbed form, where all heads attend to the latents themselves. See `LatentAttention`."""
