from pathlib import Path
from typing import Annotated

import typer


def command(
    file: Annotated[Path | None, typer.Argument(dir_okay=False, help="[default: the built-in matrix]")] = None,
    github: Annotated[bool, typer.Option("--github", help="Print the jobs of a GitHub workflow as JSON.")] = False,
) -> None:
    """Check a matrix file and its known failures, and list who must run each cell."""
    import json

    from trueup.bundled import bundled
    from trueup.running.known_failures import read_known_failures
    from trueup.running.matrix import check_layouts, read_matrix

    file = file or bundled("ci") / "matrix.toml"
    matrix, known = read_matrix(file), read_known_failures(file.parent / "known-failures")
    if github:
        jobs = [
            {"machine": name, "runner": machine.runner, "shard": index + 1, "shards": machine.shards}
            for name, machine in matrix.machines.items()
            for index in range(machine.shards)
        ]
        print(json.dumps({"include": jobs}))
        return
    check_layouts(matrix, file)  # a workflow plans its jobs without torch, which this needs
    for cell in matrix.cells:
        machines = [name for name in matrix.machines if cell in matrix.required([name])]
        duties = [f"required of {', '.join(machines)}"] * bool(machines) + ["emulated where absent"] * cell.emulated
        print(f"{cell.hardware:5}{cell.target:12} {cell.dtype:5}{cell.layout:12} {'; '.join(duties)}".rstrip())
    for entry in known:
        print(f"known failure of {entry.target}: {entry.item}, case {entry.case}: {entry.reason}")
