"""`harness aiconfigurator`."""

from typing import Any

import click

from harness.cli.flags import HARDWARE, InSections, flags_of
from harness.cli.output import refuse_clashes
from harness.rule_sets import ENGINE_TYPES
from harness.util.files import write_json


@click.command("aiconfigurator", cls=InSections)
@flags_of(HARDWARE)
@click.option("--engine-type", type=click.Choice(ENGINE_TYPES), help="Whose kernels to price. Default: vllm.")
@click.option("--quantization", type=click.Choice(["fp8"]), help="Serve a 16-bit model with 8-bit weights.")
@click.option("--kv-cache-dtype", type=click.Choice(["fp8"]), help="Keep KV in 8 bits, and not in 16.")
@click.option("--python", metavar="PATH", help="An interpreter that has aiconfigurator-core. Default: this one.")
@click.option("-o", "--output", metavar="FILE", default="-", help="Where to write the table. Default: standard output.")
def command(output: str, **flags: Any) -> None:
    """Write a table of pass times from NVIDIA's AIConfigurator, which has measured kernels on data-centre GPUs.

    Needs the `aiconfigurator` extra. To replay with the table, give the same model and GPU, and the timing model
    {"type": "file", "path": FILE}.

    \b
    Example:
      harness aiconfigurator --model llama-3.1-70b --gpu h100 --tensor-parallel-size 4 -o timing.json
    """
    from harness.tools.aiconfigurator.table import make_table

    refuse_clashes([flags["model"]] if flags["model"] else [], [output])
    table = make_table(**flags)
    write_json(output, table.model_dump())
    click.echo(f"Wrote the table of {table.source}", err=True)
