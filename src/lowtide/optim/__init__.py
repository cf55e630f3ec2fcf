"""Extends the budget to `optimizer.step()`: updates in chunks, and state that waits in host memory."""
