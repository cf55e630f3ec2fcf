"""Records the operators that a forward executes, and replays them."""
