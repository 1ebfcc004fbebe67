"""Where credit goes, and numbers to log."""
