"""Computes wide row-wise chains a few rows at a time: a loss head, an MLP, a norm in float32.

A call that widens its rows is deferred, and returns a `Lazy` tensor. So does each row-wise call on that.
When the rows are narrow again, the chain runs tile by tile. Any other use materializes the tensor, by
running the deferred calls unchanged, which gives the untiled program's results.
"""
