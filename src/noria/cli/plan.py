"""`noria plan`."""

import math
from dataclasses import asdict, dataclass, replace
from typing import TYPE_CHECKING, Any

from noria.base.errors import NoriaError, warn
from noria.base.options import LoadOptions, Options, option
from noria.base.units import parse_size
from noria.cli.arguments import Json
from noria.cli.console import Bars, print_json, printable
from noria.planning.rates import CARDS, TYPICAL_CARD, Rates, known_card

if TYPE_CHECKING:
    from noria.engine.setup import Planner
    from noria.engine.sources import Source
    from noria.planning.plan import Plan


@dataclass(frozen=True, kw_only=True)
class Machine(Options):
    gpu: str | None = option(None, str, f"Plan for another card: {', '.join(CARDS)}.")
    link_rate: str | None = option(None, str, "Bytes a second over PCIe: 25GB.", metavar="RATE")
    disk_rate: str | None = option(None, str, "Bytes a second from disk: 3.5GB.", metavar="RATE")
    ram_rate: str | None = option(None, str, "Bytes a second from RAM: 50GB.", metavar="RATE")
    vram_rate: str | None = option(None, str, "Bytes a second in VRAM: 936GB.", metavar="RATE")
    tflops: float | None = option(None, float, "The rate of arithmetic.", within=(0.001, math.inf))

    def correct(self, rates: Rates) -> Rates:
        if not rates.link and (self.link_rate or self.vram_rate):
            raise NoriaError(
                "those rates are a GPU's, and this plan has none. Add --gpu or --vram."
            )
        memory = self.vram_rate if rates.link else self.ram_rate
        given = {
            "link": self.link_rate,
            "disk": self.disk_rate,
            "ram": self.ram_rate,
            "memory": memory,
        }
        changes = {name: _parse_rate(rate) for name, rate in given.items() if rate is not None}
        return replace(rates, **changes, flops=self.tflops * 1e12 if self.tflops else rates.flops)


def _parse_rate(text: str) -> float:
    rate = parse_size(text.removesuffix("/s"))
    if rate < 1e6:
        raise NoriaError(f"{text!r} is under 1 MB a second. Give the rate a unit, as in 25GB.")
    return rate


def plan(model: str, options: LoadOptions, machine: Machine, as_json: Json = False) -> None:
    """Show where each byte would go, and predict the speed. Only --skip-threshold loads weights."""
    from noria.cli import plan_view
    from noria.engine.sources import Source
    from noria.planning.costs import forecast, offloading_seconds, pass_seconds
    from noria.planning.storage import slow_place
    from noria.planning.trees import ROW_LADDER

    bars = Bars()
    source = Source(model, options.tokenizer_rule, bars)
    planner, rates, origin = _machine(source, options, machine)
    chosen, plain = planner.plan(bars, rates=rates), planner.with_draft(None)
    if reason := slow_place(source.file):
        warn(reason)
    speculating = planner.demanding(tree_rows=planner.demand.tree_rows or planner.device.tree_rows)
    plans = {_draft_name(p): p for p in (plain, *speculating.candidates(rates), chosen)}
    drafts = [{"draft": name, **_outlook(each, rates)} for name, each in plans.items()]
    offloading = 1 / offloading_seconds(plain, rates) if rates.link and plain.has_free_rows else 0
    speed = forecast(chosen, rates).tokens_per_s
    if as_json:
        passes = {rows: pass_seconds(chosen, rates, rows) for rows in ROW_LADDER}
        predicted = {"tokens_per_s": speed, "pass_s": passes, "drafts": drafts}
        print_json(plan_view.facts(chosen) | {"rates": asdict(rates), "predicted": predicted})
        return
    lines = [plan_view.picture(chosen, planner.budget), ""]
    lines += [f"rates ({origin}): {plan_view.describe_rates(rates)}", ""]
    lines.append("predicted tokens/s   tokens a pass   tree   draft")
    lines += [
        "{tokens_per_s:18.2f}{tokens_per_pass:16.1f}{nodes:7}   {draft}".format(**row)
        for row in drafts
    ]
    if len(drafts) > 1:
        lines.append("Tokens a pass are guessed from the draft's size, and depend on the text.")
    if not chosen.draft and offloading > 1.1 * speed:
        lines.append(
            f"Without a draft, multiplying the overflow on the CPU, as llama.cpp does, would be "
            f"faster: up to {offloading:.2f} tokens/s."
        )
    print(printable("\n".join(lines)))


def _draft_name(plan: "Plan") -> str:
    return plan.draft.checkpoint.name if plan.draft else "none"


def _outlook(plan: "Plan", rates: Rates) -> dict[str, Any]:
    from noria.planning.costs import forecast

    shape, tokens_per_pass, tokens_per_s = forecast(plan, rates)
    return {"nodes": shape.nodes, "tokens_per_pass": tokens_per_pass, "tokens_per_s": tokens_per_s}


def _machine(
    source: "Source", options: LoadOptions, machine: Machine
) -> tuple["Planner", Rates, str]:
    """Budgets are taken as given, whatever this machine has."""
    from noria.engine.setup import Planner
    from noria.kernels.devices import Gpu, choose_device
    from noria.planning.memory import default_budget
    from noria.planning.plan import Budget
    from noria.planning.probe import measure_rates

    vram, ram = options.vram_bytes, options.ram_bytes
    if machine.gpu and options.device == "cpu":
        raise NoriaError("--gpu describes a card, and --device cpu plans without one.")
    card = known_card(machine.gpu) if machine.gpu else None
    # A budget of VRAM on a machine without a GPU also describes one that is not here.
    is_described = options.device != "cpu" and (card is not None or vram is not None)
    name = "auto" if is_described and options.device == "cuda" else options.device
    device = choose_device("cpu" if card else name, options.threads)
    free = default_budget(device)
    if is_described and not isinstance(device, Gpu):
        card, device = card or TYPICAL_CARD, Gpu(device.threads)
        free, rates = Budget(card.vram, free.ram), card.rates
        origin = f"assumed, as for an {machine.gpu or 'rtx3090'}"
    else:
        rates, origin = measure_rates(device, source.file), "measured"
    budget = Budget(
        vram if is_described and vram is not None else free.vram, free.ram if ram is None else ram
    )
    corrected = machine.correct(rates)
    origin += "" if corrected == rates else ", or as given"
    return Planner.on(source, options, device, budget), corrected, origin
