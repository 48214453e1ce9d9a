"""Write a run's report, and keep it up to date."""

import contextlib
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path

from cmc.report.explore import Page
from cmc.results.comparison import Comparison
from cmc.results.folder import (
    CALIBRATION,
    CONTROL,
    EXPLANATION,
    EXPLORE,
    OUTDATED_PAGES,
    REPORT,
    TRANSFER,
    TUNING,
    VALIDATION,
    RunFolder,
)
from cmc.results.run import Run

_MADE_BY = {
    VALIDATION: "validate",
    CALIBRATION: "recalibrate",
    CONTROL: "recalibrate --components random",
    TRANSFER: "recalibrate --apply",
    TUNING: "tune",
    EXPLANATION: "explain",
    EXPLORE: "explain",
    REPORT: "report",
}
_COMPARISON_ANCHOR = b'<table id="table-runs">'  # only a report on several runs has this table


@contextlib.contextmanager
def keeping_up(folder: RunFolder, say: Callable[[str], object]) -> Iterator[None]:
    """Around a stage: a report or page that it outdates is written again, and any other result that goes is named."""
    previous_names = [name for name in _MADE_BY if folder.has(name) or _is_outdated(folder, name)]
    try:
        yield
        _rebuild_outdated_pages(folder, say)
    finally:
        for name in previous_names:
            if _is_outdated(folder, name):
                say(f"{folder.path / name} is out of date, and is now {OUTDATED_PAGES[name]}. Run the command again.")
            elif not folder.has(name):
                say(f"Removed {folder.path / name}, which was out of date. `{_MADE_BY[name]}` makes it again.")


def _is_outdated(folder: RunFolder, name: str) -> bool:
    """Return whether `name` is a page that this command or an interrupted one invalidated, and did not rebuild."""
    return name in OUTDATED_PAGES and folder.has(OUTDATED_PAGES[name]) and not folder.has(name)


def _rebuild_outdated_pages(folder: RunFolder, say: Callable[[str], object]) -> None:
    """A report on several runs is not rebuilt, because it does not record the paths of the other runs."""
    if _is_outdated(folder, EXPLORE) and folder.has(EXPLANATION):
        write_page(folder)
    if _is_outdated(folder, REPORT):
        outdated_page = (folder.path / OUTDATED_PAGES[REPORT]).read_bytes()
        if _COMPARISON_ANCHOR not in outdated_page:
            say(f"Report: {write_report([folder])}")
    for outdated_name in OUTDATED_PAGES.values():
        (folder.path / outdated_name).unlink(missing_ok=True)


def write_page(folder: RunFolder) -> None:
    """Write `explore.html`, for a caller that holds the folder's lock."""
    folder.write(EXPLORE, Page.of(Run.load(folder)).content)


def write_report(folders: Sequence[RunFolder]) -> Path:
    """Write the page, its figures and its tables into the first folder, whose lock the caller holds."""
    from cmc.report.page import render  # matplotlib is slow to import

    runs = [Run.load(folder, name) for name, folder in _name_runs(folders).items()]
    page, files = render(runs, _compared(runs))
    folders[0].write_report(page, files)
    return folders[0].path / REPORT


def _name_runs(folders: Sequence[RunFolder]) -> dict[str, RunFolder]:
    """Return each distinct run by the shortest suffix of its path that is unique, without their common ancestors."""
    folders_by_path: dict[Path, RunFolder] = {}
    for folder in folders:
        folders_by_path.setdefault(folder.path.resolve(), folder)
    ancestors = [set(path.parents) for path in folders_by_path]
    common_depth = len(set.intersection(*ancestors))
    relative_paths = [path.parts[common_depth:] for path in folders_by_path]
    folders_by_name = {}
    for parts, folder in zip(relative_paths, folders_by_path.values(), strict=True):
        depth = 1
        while sum(other[-depth:] == parts[-depth:] for other in relative_paths) > 1:
            depth += 1
        folders_by_name["/".join(parts[-depth:])] = folder
    return folders_by_name


def _compared(runs: Sequence[Run]) -> list[Comparison]:
    """A comparison for each group of runs that share a graph."""
    groups = defaultdict(list)
    for run in runs:
        if run.attribution:
            groups[run.attribution.graph].append((run.name, run.attribution))
    return [Comparison.of(group, min(each.size for _, each in group)) for group in groups.values() if len(group) > 1]
