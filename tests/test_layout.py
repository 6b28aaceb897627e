"""What import-linter cannot see: private names, since its contracts are about modules."""

import ast
from pathlib import Path

ROOT = Path(__file__).parents[1]


def test_no_package_imports_anothers_private_module_or_name():
    trespasses = []
    for path in (ROOT / "ckpd_fast").rglob("*.py"):
        package = path.relative_to(ROOT).parts[:-1]
        for node in ast.walk(ast.parse(path.read_text(encoding="utf-8"))):
            if isinstance(node, ast.ImportFrom) and node.module.startswith("ckpd_fast"):
                for parts in ((*node.module.split("."), alias.name) for alias in node.names):
                    owners = [parts[:depth] for depth, part in enumerate(parts) if part.startswith("_")]
                    trespasses += [(path.name, ".".join(parts)) for owner in owners if owner != package[: len(owner)]]
    assert trespasses == []
