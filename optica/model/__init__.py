"""The causal video transformer, its KV cache and its stored format.

Start with `transformer.py` and `block.py`. A position is one step of the time axis, which is a
group of latent frames. The free branch has no history, the conditioned branch has one, and the
clean branch is that history. Shapes use these letters:

    B: batch size, with one row for each sample and prompt
    P: slots, each of which holds one position of one branch (see `layout.py`)
    T: tokens in a position
    D: hidden size, which is H heads of d channels
    S: segments, each of which is one chunk of one branch
    L: text tokens
"""
