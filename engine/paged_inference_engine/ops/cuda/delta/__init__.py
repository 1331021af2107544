"""These are the kernels of the gated delta net (Gated DeltaNet), a linear attention with a recurrent state.

Each head's state S is a matrix from keys to values. For each token, the gated delta rule is:

    S = alpha * S                    alpha is the *decay*
    S = S + k (beta * (v - k S))     beta is the writing *strength*, and the bracket is the token's *correction*
    output = q S

Decodes use this recurrent form, and prefill uses the chunkwise parallel form.
"""
