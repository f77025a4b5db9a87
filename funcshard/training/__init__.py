"""The state and the step. Start reading at `step.py`."""
