"""What puts Surerun to the test: clusters of real processes, scripted backends, and drills."""
