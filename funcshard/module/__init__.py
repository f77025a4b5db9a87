"""A module as a pure function of its tensors: selectors, binding, precision and autodiff."""
