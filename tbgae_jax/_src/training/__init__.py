"""Rewards, whitening, losses and their weights."""
