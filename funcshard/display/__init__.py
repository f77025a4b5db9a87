"""Tables of a state, its metrics or a plan, as text and as HTML."""
