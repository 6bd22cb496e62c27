"""`plugins`."""

from __future__ import annotations

import click

from dask_weights.cli import flags, output


@click.command()
@flags.as_json
@output.reporting_errors
def plugins(as_json: bool) -> None:
    """List the installed plugins, what each offers, and those that are broken or clash."""
    from dask_weights.plugins import report as plugin_report

    report = plugin_report()
    if as_json:
        return output.print_json(report.to_dict())
    rows = [
        (kind, plugin.name, plugin.distribution, ", ".join(names))
        for plugin in report.plugins
        for kind, names in plugin.offers.items()
        if names
    ]
    output.print_table(
        ("kind", "plugin", "package", "offers"), sorted(rows, key=lambda row: (row[0] != "strategies", row))
    )
    if report.problems:
        output.print_lines(["", *report.problems])
