"""Recover the source of a function from a script or a notebook. Unlike bytecode, it is the same in any Python."""

import ast
import inspect
import warnings
from collections.abc import Callable, Iterator
from functools import lru_cache
from types import CodeType


def find_function_source(code: CodeType, is_same_code: Callable[[CodeType], bool]) -> str | None:
    """Return the source of `code` without comments and formatting, or None if it is unavailable.

    The file may have been edited since it was executed, so its source must compile to code that `is_same_code` accepts.
    """
    try:
        lines, _ = inspect.findsource(code)
        statements, module_code = _parse_and_compile("".join(lines))
    except OSError, SyntaxError:
        return None
    for statement in statements:
        nodes = [node for node in ast.walk(statement) if _is_definition_of(node, code)]
        if len(nodes) != 1:
            continue
        statement_code = _compile_statements([statement])  # a notebook compiles each statement separately
        candidates = (*_iter_nested_code(module_code), *_iter_nested_code(statement_code))
        if any(is_same_code(other) for other in candidates if _has_same_position(other, code)):
            return ast.unparse(nodes[0])
    return None


@lru_cache(maxsize=8)
def _parse_and_compile(source: str) -> tuple[list[ast.stmt], CodeType]:
    with warnings.catch_warnings(action="ignore"):  # Python has already shown each SyntaxWarning
        statements = ast.parse(source).body
    return statements, _compile_statements(statements)


def _compile_statements(statements: list[ast.stmt]) -> CodeType:
    with warnings.catch_warnings(action="ignore"):
        code: CodeType = compile(ast.Module(statements, []), "<source>", "exec", ast.PyCF_ALLOW_TOP_LEVEL_AWAIT)
    return code


def _is_definition_of(node: ast.AST, code: CodeType) -> bool:
    if isinstance(node, ast.Lambda):
        return (code.co_name, code.co_firstlineno) == ("<lambda>", node.lineno)
    if isinstance(node, ast.FunctionDef | ast.AsyncFunctionDef):
        first_line = node.decorator_list[0].lineno if node.decorator_list else node.lineno
        return (code.co_name, code.co_firstlineno) == (node.name, first_line)
    return False


def _has_same_position(first: CodeType, second: CodeType) -> bool:
    return (first.co_name, first.co_firstlineno) == (second.co_name, second.co_firstlineno)


def _iter_nested_code(code: CodeType) -> Iterator[CodeType]:
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield constant
            yield from _iter_nested_code(constant)
