"""`train_step` and its stages. Start reading at `train.py`."""
