"""The production loop and gateways on in-memory stores, with simulated edges. Only `trial` and `serving` use it.

Nothing here decides what a run does next, or whether a call may go on. It feeds the cores, breaks what a scenario
asks to have broken, and writes down what happens.
"""
