"""Fitting a budget: where weights live, what a pass takes, and the plan that follows."""
