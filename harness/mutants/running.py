"""Finds out which tests reach which lines, and runs those tests against a mutant."""

import ast
import gc
import os
import signal
import sys
import time
from collections import defaultdict
from collections.abc import Callable, Collection, Generator, Sequence
from dataclasses import dataclass, field
from functools import partial
from types import CodeType, FrameType, FunctionType
from typing import Any

import pytest
from harness.mutants.operators import Mutant

_CPU_SECONDS = 10
"""A mutant that takes longer has begun to loop, and counts as killed."""
_SURVIVED, _BROKEN = 0, 2


@dataclass(eq=False)
class Test:
    name: str
    call: Callable[[], object]
    lines: set[tuple[str, int]] = field(default_factory=set)
    seconds: float = 0


class Bench:
    """A pytest plugin. Once the session has ended, it can judge mutants."""

    def __init__(self, files: Collection[str]) -> None:
        self.tests: list[Test] = []
        self._files = files
        self._killers: defaultdict[tuple[str, str], list[Test]] = defaultdict(list)
        self._functions: dict[tuple[str, str], FunctionType] = {}
        self._modules: dict[str, dict[str, Any]] = {}

    @pytest.hookimpl(wrapper=True)
    def pytest_pyfunc_call(self, pyfuncitem: pytest.Function) -> Generator[None, object, object]:
        """The second call is the one that counts: it shows that the test can be repeated, with its caches warm."""
        result = yield
        code = pyfuncitem.function.__code__
        arguments = {name: pyfuncitem.funcargs[name] for name in code.co_varnames[: code.co_argcount]}
        self.tests.append(test := Test(pyfuncitem.nodeid, partial(pyfuncitem.function, **arguments)))

        def trace(frame: FrameType, event: str, argument: object) -> Any:
            if frame.f_code.co_filename not in self._files:
                return None
            test.lines.add((frame.f_code.co_filename, frame.f_lineno))
            return trace

        began = time.process_time()
        sys.settrace(trace)
        try:
            test.call()
        except (Exception, pytest.fail.Exception):
            print(f"\n{test.name} cannot be repeated, and is left out.")
            self.tests.pop()
        finally:
            sys.settrace(None)
        test.seconds = time.process_time() - began
        return result

    def prepare(self) -> None:
        self.tests.sort(key=lambda test: test.seconds)
        for found in gc.get_objects():
            if type(found) is FunctionType and found.__code__.co_filename in self._files:
                self._functions[found.__code__.co_filename, found.__code__.co_qualname] = found
                self._modules[found.__code__.co_filename] = found.__globals__
        gc.freeze()
        self.check_unmutated()

    def check_unmutated(self) -> None:
        """A test that fails by itself would seem to kill every mutant."""
        if failed := _first_failure(self.tests, lambda: None):
            sys.exit(f"{failed.name} fails without any mutant.")

    def kills(self, mutant: Mutant) -> bool:
        """What has killed a mutant of the same function is tried first."""
        path = str(mutant.path)
        if not isinstance(mutant.statement, ast.FunctionDef):
            reaching = [test for test in self.tests if any(file == path for file, _ in test.lines)]
            return (
                _first_failure([Test("import", partial(_assign, self._modules[path], mutant)), *reaching], lambda: None)
                is not None
            )
        lines = {(path, line) for line in range(mutant.original.lineno, (mutant.original.end_lineno or 0) + 1)}
        lines = lines if any(lines & test.lines for test in self.tests) else {(path, _line_of(mutant))}
        reaching = [test for test in self.tests if not lines.isdisjoint(test.lines)]
        killers = self._killers[path, mutant.scope]
        swap = partial(_swap, self._functions[path, mutant.scope], mutant)
        if killer := _first_failure([*dict.fromkeys(killers[::-1] + reaching)], swap):
            killers.append(killer)
        return killer is not None


def _swap(function: FunctionType, mutant: Mutant) -> None:
    constants = compile(mutant.apply(), mutant.path, "exec").co_consts
    [function.__code__] = [c for c in constants if isinstance(c, CodeType) and c.co_name == function.__name__]


def _assign(namespace: dict[str, Any], mutant: Mutant) -> None:
    exec(compile(mutant.apply(), mutant.path, "exec"), namespace)


def _line_of(mutant: Mutant) -> int:
    """The compiler folds constants, which then have no line of their own."""
    return int(getattr(mutant.parent, "lineno", mutant.original.lineno))


def _first_failure(tests: Sequence[Test], install: Callable[[], None]) -> Test | None:
    """The fork writes a byte before each test, so their number says where it ended."""
    reading, writing = os.pipe()
    if not (child := os.fork()):
        status = _BROKEN
        try:
            signal.setitimer(signal.ITIMER_VIRTUAL, _CPU_SECONDS)
            install()
            status = 1
            for test in tests:
                os.write(writing, b".")
                test.call()
            status = _SURVIVED
        finally:
            os._exit(status)
    os.close(writing)
    with os.fdopen(reading, "rb") as progress:
        begun = len(progress.read())
    status = os.waitstatus_to_exitcode(os.waitpid(child, 0)[1])
    if status == _BROKEN:
        raise RuntimeError("A mutant could not be installed.")
    return None if status == _SURVIVED else tests[begun - 1]
