"""The user's module: as a live view of a state, and as a pure function of bound tensors."""
