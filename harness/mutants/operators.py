"""The mutants of a source file."""

import ast
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

_COMPARISONS: dict[type[ast.cmpop], tuple[type[ast.cmpop], ...]] = {
    ast.Eq: (ast.NotEq,),
    ast.NotEq: (ast.Eq,),
    ast.Lt: (ast.LtE, ast.GtE),
    ast.LtE: (ast.Lt, ast.Gt),
    ast.Gt: (ast.GtE, ast.LtE),
    ast.GtE: (ast.Gt, ast.Lt),
    ast.In: (ast.NotIn,),
    ast.NotIn: (ast.In,),
    ast.Is: (ast.IsNot,),
    ast.IsNot: (ast.Is,),
}
_ARITHMETIC = {ast.Add: ast.Sub, ast.Sub: ast.Add, ast.Mult: ast.Div, ast.Div: ast.Mult, ast.BitAnd: ast.BitOr}
_NAMES = {"any": "all", "all": "any", "min": "max", "max": "min"}
_UNSOUND = ("fail", "error", "indeterminate", "inconclusive")


@dataclass(frozen=True)
class Mutant:
    path: Path
    scope: str
    """The function, the method or the module's constant that it is in."""
    statement: ast.stmt
    """That whole definition."""
    parent: ast.AST
    field: str
    original: ast.expr | ast.stmt
    replacement: ast.AST

    @property
    def name(self) -> str:
        """It has no line number, so that it outlasts edits elsewhere."""
        before, after = (" ".join(ast.unparse(node).split()) for node in (self.original, self.replacement))
        return f"{self.path.parent.name}/{self.path.name} {self.scope}: {before[:150]} => {after[:150]}"

    def apply(self) -> ast.Module:
        """Changes the tree for good, so it is for a process that has been forked."""
        held = getattr(self.parent, self.field)
        if isinstance(held, list):
            held[held.index(self.original)] = self.replacement
        else:
            setattr(self.parent, self.field, self.replacement)
        return ast.fix_missing_locations(ast.Module([self.statement], []))


def mutants_of(path: Path) -> Iterator[Mutant]:
    for statement in ast.parse(path.read_text()).body:
        if isinstance(statement, ast.ClassDef):
            for method in statement.body:
                if isinstance(method, ast.FunctionDef):
                    yield from _within(path, f"{statement.name}.{method.name}", method, method, "body")
        elif isinstance(statement, ast.FunctionDef):
            yield from _within(path, statement.name, statement, statement, "body")
        elif isinstance(statement, ast.Assign | ast.AnnAssign):
            name = ast.unparse(statement.targets[0] if isinstance(statement, ast.Assign) else statement.target)
            if name.startswith("_") and name.isupper():  # another module may hold its own reference to a public one
                yield from _within(path, name, statement, statement, "value")


def _within(path: Path, scope: str, statement: ast.stmt, parent: ast.AST, field: str) -> Iterator[Mutant]:
    held = getattr(parent, field)
    for node in held if isinstance(held, list) else [held]:
        if not isinstance(node, ast.AST) or isinstance(node, ast.JoinedStr):
            continue
        if isinstance(node, ast.expr | ast.stmt):
            for replacement in _replacements(node, is_condition=field in ("test", "ifs")):
                yield Mutant(path, scope, statement, parent, field, node, replacement)
        for inner in node._fields:
            if inner not in ("annotation", "returns") and not isinstance(getattr(node, inner, None), ast.arguments):
                yield from _within(path, scope, statement, node, inner)


def _replacements(node: ast.AST, *, is_condition: bool) -> Iterator[ast.AST]:
    if is_condition:
        yield from (ast.Constant(True), ast.Constant(False))
    match node:
        case ast.Compare(left, ops, comparators):
            for index, op in enumerate(ops):
                for other in _COMPARISONS[type(op)]:
                    yield ast.Compare(left, [*ops[:index], other(), *ops[index + 1 :]], comparators)
        case ast.BoolOp(op, values):
            for index in range(len(values)):
                rest = values[:index] + values[index + 1 :]
                yield ast.BoolOp(op, rest) if rest[1:] else rest[0]
        case ast.UnaryOp(ast.Not(), operand):
            yield operand
        case ast.BinOp(left, op, right) if type(op) in _ARITHMETIC:
            yield ast.BinOp(left, _ARITHMETIC[type(op)](), right)
        case ast.Call(ast.Name(name), arguments, keywords) if name in _NAMES:
            yield ast.Call(ast.Name(_NAMES[name], ast.Load()), arguments, keywords)
        case ast.Constant(bool(value)):
            yield ast.Constant(not value)
        case ast.Constant(int(value) | float(value)):
            yield ast.Constant(value + 1)
        case ast.Constant(str(value)) if value in (*_UNSOUND, "pass"):
            yield ast.Constant("fail" if value == "pass" else "pass")
        case ast.Starred(ctx=ast.Load()):
            yield ast.Starred(ast.Tuple([], ast.Load()), ast.Load())
        case ast.Expr(ast.Yield() | ast.YieldFrom()):
            yield ast.Expr(ast.YieldFrom(ast.Tuple([], ast.Load())))
        case ast.Expr(ast.Call()) | ast.AugAssign() | ast.Raise():
            yield ast.Pass()
