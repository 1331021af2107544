"""These are the kernels of Mamba-2, a selective state space model. `records.Mamba` gives its recurrence.

Decodes use that recurrent form, and prefill uses the chunkwise form, which the paper calls state space duality (SSD).
Both leave their outputs to one last kernel, because the norm spans several heads. Only that kernel writes the kept
inputs, so all heads of a group can read one copy of B and C without a race.
"""
