"""The GPU suite. `runner` sends each row of the `jobs` to a `worker` process, and prints the result with `table`."""
