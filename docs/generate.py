"""Fill in the tables of docs/reference/ from the code: `python docs/generate.py`.

A page marks each generated part with `<!-- generated: NAME -->` and `<!-- end -->`, where NAME is a function here.
To change such a part, edit the help text, field description or docstring that it comes from.
"""

import inspect
import json
import re
from collections.abc import Iterable, Iterator, Sequence
from importlib import import_module
from itertools import groupby
from pathlib import Path
from types import SimpleNamespace
from typing import Any

import click

import _replay_harness_plugin
from harness.checks.invariants import SECTIONS
from harness.cli import cli
from harness.events.kinds import EVENT_TYPES
from harness.events.quirks import QUIRKS, Quirks
from harness.rule_sets import RULE_SETS, find_rules
from harness.schemas import schema
from harness.spec.dynamo_args import EngineArgs
from harness.spec.features import FEATURES, MEANINGS
from harness.spec.trace_formats import FORMATS
from harness.targets.table import TARGETS

PAGES = sorted((Path(__file__).parent / "reference").glob("*.md"))
_PART = re.compile(r"(<!-- generated: (\w+) -->\n).*?(<!-- end -->)", re.DOTALL)
_ANY = "JsonValue"
_STATISTIC = re.compile(r"^(mean|min|max|median|p75|p90|p95|p99|std)_")

Schema = dict[str, Any]
Paragraphs = Iterator[str]


def render(page: Path) -> str:
    """Return the page with every generated part up to date."""
    text = page.read_text(encoding="utf-8")
    return _PART.sub(lambda part: "\n".join([part[1], *(f"{p}\n" for p in globals()[part[2]]() if p), part[3]]), text)


def _table(header: Sequence[str], rows: Iterable[Sequence[object]]) -> str:
    """Lay out a Markdown table, without the columns that no row fills."""
    cells = [[" ".join(str(cell or "").split()).replace("|", r"\|") for cell in row] for row in rows]
    used = [index for index in range(len(header)) if any(row[index] for row in cells)]
    lines = [header, ["---"] * len(header), *cells] if cells else []
    return "\n".join("| " + " | ".join(line[index] for index in used) + " |" for line in lines)


def _codes(names: Iterable[object]) -> str:
    return ", ".join(f"`{name}`" for name in names)


def commands() -> Paragraphs:
    shared: dict[str, dict[tuple[str, str], None]] = {}
    for name in cli.list_commands(click.Context(cli)):
        command = cli.get_command(click.Context(cli), name)
        context = click.Context(command, info_name=f"harness {name}")
        own, sections = [], {}
        for option in command.params:
            if isinstance(option, click.Option) and (record := option.get_help_record(context)):
                row = (f"`{record[0]}`", record[1])
                if section := getattr(option, "section", None):
                    sections[section] = shared.setdefault(section, {})
                    sections[section][row] = None
                else:
                    own.append(row)
        yield f"## harness {name}"
        yield f"`harness {name} {' '.join(command.collect_usage_pieces(context))}`"
        for paragraph in inspect.cleandoc(command.help).split("\n\n"):
            yield "```text" + paragraph[1:] + "\n```" if paragraph.startswith("\b") else paragraph
        yield _table(["option", "meaning"], own)
        if sections:
            yield f"It also takes [these flags](#flags-that-describe-a-run): {'; '.join(sections)}."
    yield "## Flags that describe a run"
    for section, rows in shared.items():
        yield f"### {section}"
        yield _table(["flag", "meaning"], rows)


def pytest_options() -> Paragraphs:
    rows = []

    def option(flag: str, **settings: Any) -> None:
        value = settings.get("metavar") or "|".join(settings.get("choices", ()))
        rows.append((f"`{flag}={value}`" if value else f"`{flag}`", settings["help"]))

    def setting(name: str, text: str, **_: Any) -> None:
        rows.append((f"`{name}`, in pytest's settings", text))

    group = SimpleNamespace(addoption=option)
    _replay_harness_plugin.pytest_addoption(SimpleNamespace(getgroup=lambda *_: group, addini=setting))
    yield _table(["option", "meaning"], rows)


def targets() -> Paragraphs:
    rows = (
        (
            f"`{info.name}`",
            info.summary,
            info.clock,
            info.setup and f"`{info.setup.name}`",
            info.rules and f"`{info.rules}`",
            _codes(can.engine_types),
            ", ".join(
                ["disaggregation"] * ("disaggregated" not in can.topologies)
                + [feature for feature in FEATURES if feature not in can.features]
            ),
            _codes(can.faults),
        )
        for info, can in ((info, info.capabilities) for info in TARGETS.values())
    )
    yield _table(["target", "is", "clock", "`harness setup`", "own rules", "engines", "refuses", "faults"], rows)


def rule_sets() -> Paragraphs:
    rows = (
        (
            f"`{rules.name}`" + " (default)" * (rules is find_rules(rules.engine_type)),
            f"`{rules.engine_type}`",
            f"{rules.block_size}, at least {rules.min_block_size}",
            (rules.handoff or "none").replace("_", " "),
            _codes(rules.ignores),
            _codes(rules.refuses),
        )
        for rules in RULE_SETS
    )
    yield _table(["rule set", "engine", "`block_size`", "handoff", "ignores", "must keep their defaults"], rows)


def _value(field: Schema) -> str:
    """Describe the values that a field takes, with a link for each kind of object."""
    if "$ref" in field:
        name = field["$ref"].rpartition("/")[2].lstrip("_")
        return "any" if name == _ANY else f"[{name}](#{name.lower()})"
    if options := field.get("anyOf") or field.get("oneOf"):
        return " or ".join(dict.fromkeys(map(_value, options)))
    if "enum" in field or "const" in field:
        return _codes(field.get("enum") or [field["const"]])
    if isinstance(field.get("items"), dict):
        return f"list of {_value(field['items'])}"
    types = field.get("type", "any")
    return types if isinstance(types, str) else " or ".join(types)


def _object(definition: Schema) -> Paragraphs:
    """Describe one object. Neighbouring keys that are alike in all but name share a row."""

    def facts(key: str) -> tuple[str, str, str]:
        field = definition["properties"][key]
        default = "" if field.get("default") is None else f"`{json.dumps(field['default'])}`"
        is_required = key in definition.get("required", ())
        return _value(field), "required" if is_required else default, field.get("description", "")

    yield definition.get("description", "")
    rows = [(_codes(keys), *alike) for alike, keys in groupby(definition.get("properties", ()), facts)]
    yield _table(["key", "value", "default", "meaning"], rows)


def _objects(whole: Schema, *roots: str, skip: Iterable[str] = ()) -> Paragraphs:
    """Describe the named definitions, or else the root, each followed by those that it refers to."""
    definitions = whole["$defs"] | ({whole["title"]: whole} if "properties" in whole else {})
    seen, stack = {_ANY, *skip}, list(reversed(roots or [whole["title"]]))
    while stack:
        if (name := stack.pop()) not in seen:
            seen.add(name)
            yield f"### {name.lstrip('_')}"
            yield from _object(definitions[name])
            stack += reversed(re.findall(r'"\$ref": "#/\$defs/(\w+)"', json.dumps(definitions[name].get("properties"))))


def spec() -> Paragraphs:
    return _objects(schema("spec"))


def case() -> Paragraphs:
    return _objects(schema("case"), skip=["ReplaySpec"])


def capabilities() -> Paragraphs:
    return _objects(schema("capabilities"))


def features() -> Paragraphs:
    yield _table(["feature", "means"], ((f"`{feature}`", MEANINGS[feature]) for feature in FEATURES))


def known_divergences() -> Paragraphs:
    return _objects(schema("known-divergences"))


def engine_arguments() -> Paragraphs:
    return _objects(EngineArgs.model_json_schema())


def header() -> Paragraphs:
    whole = schema("event-log")
    del whole["$defs"]["Observes"]["properties"]  # It has a key for each kind of event.
    return _objects(whole, "header")


def events() -> Paragraphs:
    definitions = schema("event-log")["$defs"]
    rows, kinds_by_field = [], {}
    for kind in EVENT_TYPES:
        fields = {name: field for name, field in definitions[kind]["properties"].items() if name != "kind"}
        rows.append((f"`{kind}`", _codes(name for name in fields if name != "t_ms"), definitions[kind]["description"]))
        for name, field in fields.items():
            kinds_by_field.setdefault((f"`{name}`", _value(field), field.get("description")), []).append(kind)
    yield _table(["kind", "fields", "meaning"], rows)
    uses = ((*field, _codes(kinds) if len(kinds) < 4 else "many") for field, kinds in kinds_by_field.items())
    yield _table(["field", "value", "meaning", "in"], uses)


def invariants() -> Paragraphs:
    for section in SECTIONS:
        yield f"## {section.title}"
        yield inspect.cleandoc(section.introduction)
        yield _table(["id", "rule"], [(f"`{rule.id}`", rule.sentence) for rule in section.invariants])


def quirks() -> Paragraphs:
    # Python keeps no docstring of an attribute.
    meanings = re.findall(r'(\w+): bool = False\n +"""(.*?)"""', inspect.getsource(Quirks), re.DOTALL)
    holders = {f"`{rules}` {engine}": row for (rules, engine), row in QUIRKS.items() if engine}
    rows = [(text, ", ".join(who for who, row in holders.items() if getattr(row, name))) for name, text in meanings]
    yield _table(["quirk", "holds for"], rows)


def trace_formats() -> Paragraphs:
    formats = FORMATS.values()
    rows = [
        (_codes([row.name, *row.aliases]), row.description, row.recognised_by, _codes(row.options)) for row in formats
    ]
    yield _table(["`--trace-format`", "holds", "recognised by", "further keys of `trace`"], rows)
    for module in dict.fromkeys(row.module for row in formats):
        yield f"### {_codes(row.name for row in formats if row.module == module)}"
        yield inspect.getdoc(import_module(module))


def reading_traces() -> Paragraphs:
    for title, module in (
        ("JSON files", "parsing.json_rows"),
        ("CSV files", "parsing.csv_table"),
        ("Numbers and dates in CSV", "parsing.csv_values"),
        ("The block size", "parsing.block_size"),
        ("The unit of time", "parsing.time_unit"),
        ("A time window", "window"),
        ("Recorded runs", "formats.recorded"),
    ):
        yield f"### {title}"
        # A docstring's first line only repeats the title.
        yield inspect.getdoc(import_module(f"harness.workload.{module}")).partition("\n\n")[2]


def report() -> Paragraphs:
    whole = schema("report")
    summary = whole["$defs"]["Summary"]
    summary["properties"] = {_STATISTIC.sub("STAT_", key): field for key, field in summary["properties"].items()}
    summary["required"] = [_STATISTIC.sub("STAT_", key) for key in summary["required"]]
    return _objects(whole, "Summary", "Row")


def sweep() -> Paragraphs:
    return _objects(schema("sweep"), "SweepReport")


def artifacts() -> Paragraphs:
    return _objects(schema("artifacts"), "Artifacts")


if __name__ == "__main__":
    for path in PAGES:
        path.write_text(render(path), encoding="utf-8")
