"""`lightning.Trainer(strategy=Strategy())` trains an unedited `LightningModule` on funcshard."""

from funcshard.integrations.lightning._strategy import Strategy

__all__ = ["Strategy"]
