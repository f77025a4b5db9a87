"""Telling what a bare loss is a mean or a sum over, from the torch calls that computed it."""
