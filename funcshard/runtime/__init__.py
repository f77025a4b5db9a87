"""What a rank's process needs: the device's queue, signals, and noticing lost ranks."""
