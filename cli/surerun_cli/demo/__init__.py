"""`surerun demo`: two apps on a throw-away stack, one of which survives a crash."""
