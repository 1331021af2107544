"""These are the kernels of latent attention. `records.LatentAttention` explains its two forms.

Decodes and short chunks attend in the absorbed form, which reads the least. Long chunks attend in the expanded form,
which computes the least.
"""
