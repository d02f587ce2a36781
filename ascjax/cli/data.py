"""The commands about data. None of them imports JAX."""

from pathlib import Path

from ascjax.cli.flags import Invocation
from ascjax.datasets.audit import audit
from ascjax.datasets.layouts import load_dataset
from ascjax.downloads import fetch as downloads
from ascjax.errors import UserError
from ascjax.evaluation.tables import Table
from ascjax.store.cache import clear_cache, describe_cache
from ascjax.system import files, outputs
from ascjax.system.progress import say

_WARNINGS_SHOWN = 20


def check(call: Invocation) -> None:
    if call.flags.output:
        outputs.claim_file(call.flags.output, "check")
    report = audit(load_dataset(call.flags.data), call.flags.holdout)
    for column, groups in report["by"].items():
        name = column.replace("_", " ")
        rows = [[key, f"{x['clips']:,}", f"{x['hours']:.3f}"] for key, x in groups.items()]
        Table(f"By {name}", [name.capitalize(), "Clips", "Hours"], rows).print()
    print(f"{report['clips']:,} readable clips, {report['hours']:.3f} hours.")
    for kind, limit in (("warning", _WARNINGS_SHOWN), ("error", None)):
        for name, items in report[f"{kind}s"].items():
            if items:
                more = ["... (--output=F.json lists all)"] * (items[:limit] != items)
                print(f"\n{kind}: {name} ({len(items):,})", *items[:limit], *more, sep="\n  ")
    if call.flags.output:
        files.write_json(Path(call.flags.output), report)
    if any(report["errors"].values()):
        raise UserError("The data has the errors listed above. Fix them before you train.")


def fetch(call: Invocation) -> None:
    if len(call.operands) > 1:
        raise UserError("`ascjax fetch` takes one data set at a time.")
    if not call.operands:
        sets = downloads.catalogue().items()
        rows = [[name, files.size_text(sum(x.size for x in archives))] for name, archives in sets]
        Table("Data sets for `ascjax fetch NAME`", ["Name", "Download"], rows).print()
        return
    folder = Path(call.flags.output or Path("data", call.operands[0]))
    downloads.fetch(downloads.archives_of(call.operands[0]), folder)
    say(f"Done. Use it with --data={folder}")


def cache(call: Invocation) -> None:
    root = files.cache_root(call.flags.cache_dir)
    entries = describe_cache(root)
    size = sum(size for _, size in entries)
    if call.flags.clear:
        clear_cache(root)
        size -= sum(size for _, size in describe_cache(root))
    total = files.size_text(size)
    note = f"Removed {total}." if call.flags.clear else f"{total} in all; --clear removes it."
    rows = [[title, files.size_text(size)] for title, size in entries]
    Table(f"Cache in {root}", ["Contents", "Size"], rows, note).print()
