"""Mutation testing of the evaluators and the gate: `make mutants`.

A mutant's tests take about a millisecond each, and starting pytest takes a second. So the tests run once under pytest,
which records the lines that each reaches; then each mutant is a fork that swaps one function's code and calls those
tests directly, until one fails. Texts are not mutated.
"""
