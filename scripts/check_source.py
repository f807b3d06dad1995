#!/usr/bin/env python3
"""Checks two rules that the compiler does not know.

1. No two modules of a crate import each other, directly or through others. That holds for folders as for files.
2. A result is dropped with `let _ =` only under a comment that says why.
"""

import re
import sys
from collections import defaultdict
from collections.abc import Iterator
from graphlib import CycleError, TopologicalSorter
from pathlib import Path

Module = tuple[str, ...]
USE = re.compile(r"^\s*(pub(?:\(\w+\))? )?use ([^;]*);", re.MULTILINE)
PATH_IN_CODE = re.compile(r"\b(?:crate|super)(?:::\w+)+")


def without_tests(file: Path) -> str:
    return file.read_text().split("#[cfg(test)]\nmod tests {")[0]


def paths_in(tree: str, prefix: str = "") -> Iterator[str]:
    """`a::{b, c::{d}}` has the paths `a::b` and `a::c::d`."""
    head, brace, inside = tree.strip().partition("{")
    if not brace:
        yield from [prefix + head.split(" as ")[0]] if head else []
        return
    depth, part = 0, ""
    for character in inside.removesuffix("}") + ",":
        if character == "," and depth == 0:
            yield from paths_in(part, prefix + head)
            part = ""
        else:
            depth += (character == "{") - (character == "}")
            part += character


class Crate:
    def __init__(self, source: Path) -> None:
        self.code: dict[Module, str] = {}
        for file in source.rglob("*.rs"):
            parts = file.relative_to(source).with_suffix("").parts
            module = parts[:-1] if parts[-1] in ("mod", "lib", "main") else parts
            self.code[module] = re.sub(r"//.*", "", without_tests(file))

    def absolute(self, module: Module, path: str) -> Module | None:
        """`None` for a path into another crate."""
        parts = tuple(part for part in path.split("::") if part != "self")
        if parts[:1] == ("crate",):
            return parts[1:]
        if parts[:1] == ("super",):
            return self.absolute(module[:-1], "::".join(parts[1:])) or module[:-1]
        return module + parts if module + parts[:1] in self.code else None

    def owner(self, path: Module) -> Module:
        """The module that defines an item, whichever passes it on with `pub use`."""
        module = next(path[:length] for length in range(len(path), -1, -1) if path[:length] in self.code)
        for public, tree in USE.findall(self.code[module]) if module != path else []:
            for passed_on in paths_in(tree) if public else []:
                target = self.absolute(module, passed_on)
                if target and target[-1] == path[len(module)]:
                    return self.owner(target)
        return module

    def imports(self, module: Module) -> set[Module]:
        code = self.code[module]
        paths = [path for public, tree in USE.findall(code) if not public for path in paths_in(tree)]
        code = USE.sub("", code)
        paths += PATH_IN_CODE.findall(code) + re.findall(r"(?<![:\w])[a-z_]+(?:::\w+)+", code)
        return {self.owner(target) for path in paths if (target := self.absolute(module, path)) is not None}

    def cycle(self) -> list[str]:
        """An import counts as one between the two neighbours, files or folders, that hold its ends."""
        graph: defaultdict[str, set[str]] = defaultdict(set)
        for module in self.code:
            for imported in self.imports(module) - {module}:
                depth = next(n for n in range(1, 99) if module[:n] != imported[:n])
                ends = [end[:depth] + (("mod",) if len(end) < depth else ()) for end in (module, imported)]
                graph["::".join(ends[0])].add("::".join(ends[1]))
        try:
            TopologicalSorter(graph).prepare()
        except CycleError as error:
            return list(reversed(error.args[1]))
        return []


def unexplained_drops(file: Path) -> Iterator[int]:
    lines = without_tests(file).splitlines()
    for number, (before, line) in enumerate(zip(["", *lines], lines, strict=False), start=1):
        if "let _ =" in line and not before.lstrip().startswith("//"):
            yield number


def main() -> int:
    root = Path(__file__).resolve().parent.parent
    faults = []
    for source in [root / "src", *sorted(root.glob("*/src"))]:
        if cycle := Crate(source).cycle():
            faults.append(f"{source.relative_to(root)}: these modules import each other: {' -> '.join(cycle)}")
        for file in sorted(source.rglob("*.rs")):
            name = file.relative_to(root)
            faults += [f"{name}:{line}: no comment says why this is dropped" for line in unexplained_drops(file)]
    sys.stderr.writelines(f"{fault}\n" for fault in faults)
    return 1 if faults else 0


if __name__ == "__main__":
    sys.exit(main())
